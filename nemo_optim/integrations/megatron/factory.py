"""Builds our optimizer with megatron-core's own factory, which forms the groups and the loss scaler."""

import copy
import inspect
from functools import wraps
from typing import Any
from unittest.mock import patch

import megatron.core
import torch

from nemo_optim.integrations.megatron.releases import check_release

check_release(megatron.core.__version__)  # before the imports that another release may break

import megatron.core.optimizer as stock  # noqa: E402

from nemo_optim.integrations.megatron.chain import FusedChainedOptimizer  # noqa: E402
from nemo_optim.integrations.megatron.distributed import DistributedPart  # noqa: E402
from nemo_optim.integrations.megatron.options import check_config, check_model  # noqa: E402
from nemo_optim.integrations.megatron.parts import Float16Part, FP32Part  # noqa: E402

_build = inspect.unwrap(stock.get_megatron_optimizer)  # The launcher may have wrapped it.
_PARTS: dict[str, Any] = {
    "DistributedOptimizer": DistributedPart,
    "Float16OptimizerWithFloat16Params": Float16Part,
    "FP32Optimizer": FP32Part,
}


@wraps(_build, assigned=())
def get_megatron_optimizer(config: Any, model_chunks: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Build our fused Adam as a `MegatronOptimizer`. The arguments are those of megatron-core's function.

    Raises:
        ValueError: If a setting cannot be honored. The message names its flag.
    """
    check_config(config)
    check_model(config, model_chunks)
    # The Adam that Megatron builds never steps, so it need not be the one that these flags ask for.
    plain = copy.copy(config)
    plain.exp_avg_dtype = plain.exp_avg_sq_dtype = torch.float32
    if config.use_precision_aware_optimizer:
        plain.use_precision_aware_optimizer, plain.main_grads_dtype = False, plain.main_params_dtype
    with patch.multiple(stock, **_PARTS):
        parts = _build(plain, model_chunks, *args, **kwargs).chained_optimizers
    for part in parts:
        part.take_over(config, model_chunks)
    return FusedChainedOptimizer(parts, model_chunks)
