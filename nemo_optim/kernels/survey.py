"""Keeps the name under which released pickles of `MegatronFusedAdam` refer to `TensorLayout`."""

from nemo_optim.kernels.metadata import TensorLayout

Layout = TensorLayout
