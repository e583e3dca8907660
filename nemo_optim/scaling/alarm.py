"""Keeps the name under which released pickles of optimizers and scalers refer to `DeferredWarning`."""

from nemo_optim.diagnostics import DeferredWarning

Alarm = DeferredWarning
