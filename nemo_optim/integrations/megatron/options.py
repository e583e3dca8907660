"""Says what becomes of each of Megatron's optimizer settings, and refuses those that we cannot honor."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import OptimizerConfig

HONORED = {
    *("lr", "min_lr", "decoupled_lr", "decoupled_min_lr", "adam_beta1", "adam_beta2", "adam_eps"),
    *("weight_decay", "decoupled_weight_decay", "apply_wd_to_qk_layernorm", "rmsnorm_weight_decay_mult"),
    *("fp16", "bf16", "use_precision_aware_optimizer", "fp8_recipe", "store_param_remainders"),
    *("exp_avg_dtype", "exp_avg_sq_dtype"),
    *("loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis"),
    *("use_distributed_optimizer", "overlap_param_gather", "overlap_param_gather_with_optimizer_step"),
    *("clip_grad", "grad_norm_skip_threshold", "log_num_zeros_in_grad"),
    *("timers", "barrier_with_L1_time", "config_logger_dir"),
}
NO_EFFECT = (
    *("params_dtype", "main_grads_dtype"),  # Each tensor is taken in the dtype that it has.
    *("sgd_", "muon_", "adaptive_muon_", "lion_", "soap_", "layer_wise_param_layout"),  # of other optimizers
    *("optimizer_offload_fraction", "use_torch_optimizer_for_cpu_offload", "overlap_cpu_optimizer_d2h_h2d"),
    "pin_cpu_",  # These and the line above tune CPU offload, which is refused.
)
"""The starts of the names of fields that have no effect on Megatron's own Adam either."""
REFUSED = {
    "optimizer": "it is Adam or AdamW only",
    "use_layer_wise_distributed_optimizer": "it is Adam or AdamW only",
    "main_params_dtype": "its master weights are fp32",
    "reuse_grad_buf_for_mxfp8_param_ag": "it cannot write fp8 weights",
    "optimizer_cpu_offload": "it keeps its state beside Megatron's buffers",
    "optimizer_cuda_graph": "it tells the host whether each step was skipped, which a graph cannot do",
    "embedding_min_norm": "it does not rescale embeddings",
    "dsa_indexer_clip_grad": "it clips all gradients by one norm",
}
"""The fields that must keep their defaults, with the reason. So must any field that is not listed here."""
_REFUSED_IN_DDP = {
    "use_megatron_fsdp": "it steps the buffers of Megatron's DistributedDataParallel",
    "fp8_param_gather": "it cannot write fp8 weights",
    "fp4_param_gather": "it cannot write fp4 weights",
}
_REFUSED_IN_MODEL = {"mtp_detach_heads": "it clips all gradients by one norm"}


def check_config(config: OptimizerConfig) -> None:
    """Refuse each setting that we cannot honor. A subclass's own fields are left to that subclass."""
    for field in fields(OptimizerConfig):
        value = getattr(config, field.name)
        is_default = value == field.default or (field.name.endswith("_dtype") and value == "fp32")
        if not (is_default or field.name in HONORED or field.name.startswith(NO_EFFECT)):
            raise refusal(field.name, value, REFUSED.get(field.name, "it does not know this setting"))


def check_model(config: OptimizerConfig, model_chunks: Sequence[Any]) -> None:
    for chunk in model_chunks:
        ddp_config, model_config = getattr(chunk, "ddp_config", None), getattr(chunk, "config", None)
        for owner, refused in ((ddp_config, _REFUSED_IN_DDP), (model_config, _REFUSED_IN_MODEL)):
            for name, reason in refused.items():
                if getattr(owner, name, False):
                    raise refusal(name, True, reason)
        for kind in ("", "expert_"):
            if getattr(model_config, f"{kind}gtp_weight_remat_size", 1) > 1:
                name = f"{kind}tensor_parallel_num_weight_shards"
                raise refusal(name, getattr(model_config, name), "its norm does not cover those shards")
        if not isinstance(chunk, DistributedDataParallel):
            raise ValueError(
                "nemo-optim needs each model chunk wrapped in megatron-core's DistributedDataParallel, but "
                f"one is a {type(chunk).__name__}. Wrap it, and leave out --use-torch-fsdp2"
            )
        if chunk.ddp_config.use_distributed_optimizer != config.use_distributed_optimizer:
            raise ValueError(
                f"use_distributed_optimizer is {config.use_distributed_optimizer} in the OptimizerConfig but "
                f"{chunk.ddp_config.use_distributed_optimizer} in the DDP config. Set it the same in both"
            )


def refusal(name: str, value: object, reason: str) -> ValueError:
    flag = f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
    return ValueError(
        f"nemo-optim cannot honor {flag}, because {reason}. Leave it out, or use Megatron's own optimizer"
    )
