"""Sets up megatron-core's process groups and dropout seeds."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel

from nemo_optim.training.config.schema import Config
from nemo_optim.training.models.compat import megatron_on_cpu


@contextmanager
def model_parallel(config: Config, device: torch.device) -> Iterator[None]:
    """Initialize megatron-core's groups for the length of a block. The default process group must exist."""
    with megatron_on_cpu() if device.type == "cpu" else nullcontext():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=config.model.tensor_model_parallel_size,
            pipeline_model_parallel_size=config.model.pipeline_model_parallel_size,
            distributed_timeout_minutes=config.trainer.distributed_timeout_minutes,
            create_gloo_process_groups=False,
        )
        try:
            seed_dropout(config.model.seed)
            yield
        finally:
            parallel_state.destroy_model_parallel()


def seed_dropout(seed: int, *extra: int) -> None:
    """Seed dropout differently on each pipeline stage and data-parallel rank, and for each `extra`.

    Tensor-parallel ranks share the seed, as they must agree on the masks of replicated activations.
    megatron-core derives from it a second generator, different on each of them, for sharded activations.
    """
    ranks = parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_data_parallel_rank()
    if extra or any(ranks):
        seed = int(np.random.SeedSequence([seed, *ranks, *extra]).generate_state(1)[0])
    tensor_parallel.model_parallel_cuda_manual_seed(seed, force_reset_rng=True)
