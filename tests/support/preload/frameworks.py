"""Loads NeMo and megatron-core, which bring Lightning and Transformers with them."""

from nemo_optim.training.launch.log_filters import import_quietly

import_quietly()
