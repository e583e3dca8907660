"""Defines the settings of a run, with their types and defaults."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

# Maps Lightning's and NeMo's spellings to ours. 16-bit runs have 16-bit weights and fp32 master weights.
PRECISIONS = {
    "auto": "auto",
    "32": "32",
    "32-true": "32",
    "16": "16",
    "16-mixed": "16",
    "bf16": "bf16",
    "bf16-mixed": "bf16",
}
# Maps NeMo's names to Transformers'. NeMo's `gelu` is the tanh form too, in the fused kernel that it uses.
ACTIVATIONS = {"gelu": "gelu_new", "approx-gelu": "gelu_new", "squared-relu": "relu2"}
ACTIVATIONS |= {"swiglu": "swiglu", "fast-swiglu": "swiglu"}
NORMALIZATIONS = ("layernorm", "rmsnorm")
POSITION_EMBEDDINGS = ("learned_absolute", "rope")


@dataclass
class TrainerConfig:
    max_steps: int = 300
    max_time: str | None = None
    precision: str = "auto"
    accelerator: str = "auto"
    devices: int | None = None  # Ranks on each node. A launcher decides, or else None is 1 and -1 every GPU.
    num_nodes: int | None = None
    distributed_timeout_minutes: float = 10.0
    gradient_clip_val: float | None = 1.0
    reduce_grads: str = "auto"
    log_every_n_steps: int = 10
    val_check_interval: int = 100
    limit_val_batches: Any = 10  # An int counts global batches. A float is a fraction of the validation set.

    def __post_init__(self) -> None:
        if isinstance(self.limit_val_batches, str):  # quoted, or from an environment variable
            with suppress(ValueError):
                text = self.limit_val_batches
                self.limit_val_batches = float(text) if "." in text else int(text)


@dataclass
class ModelConfig:
    num_layers: int = MISSING
    hidden_size: int = MISSING
    num_attention_heads: int = MISSING
    seq_length: int = MISSING
    # From here to `old_context_len`, None is the value in `init_from`, or else `Architecture`'s default.
    ffn_hidden_size: int | None = None
    max_position_embeddings: int | None = None
    activation: str | None = None
    layernorm_epsilon: float | None = None
    normalize_attention_scores: bool | None = None
    share_embeddings_and_output_weights: bool | None = None
    normalization: str | None = None
    bias: bool | None = None
    qkv_bias: bool | None = None
    qk_layernorm: bool | None = None
    num_query_groups: int | None = None
    kv_channels: int | None = None
    position_embedding_type: str | None = None
    rotary_base: float | None = None
    rotary_percentage: float | None = None
    seq_len_interpolation_factor: float | None = None
    scale_positional_embedding: bool | None = None
    scale_factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    old_context_len: int | None = None
    init_method_std: float = 0.02
    use_scaled_init_method: bool = True
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    micro_batch_size: int = MISSING
    global_batch_size: int = MISSING
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    sequence_parallel: bool = False
    activations_checkpoint_granularity: str | None = None
    compile: bool = False
    # These three compile small kernels for a GPU. A CPU runs the same math without them.
    bias_activation_fusion: bool = True
    bias_dropout_add_fusion: bool = True
    cross_entropy_loss_fusion: bool = True
    seed: int = 1234
    init_from: str | None = None

    def __post_init__(self) -> None:
        self.normalization = (
            self.normalization and self.normalization.lower()
        )  # NeMo's files also say RMSNorm.


@dataclass
class DataConfig:
    path: Any = None  # A path, a list of them, or a blend. The data package checks it.
    val_path: Any = None
    text_key: str | None = "text"
    tokenizer: str = "bytes"
    val_fraction: float = MISSING
    test_fraction: float = 0.0
    reset_attention_mask: bool = False
    reset_position_ids: bool = False
    eod_mask_loss: bool = False
    cache_dir: str | None = None


@dataclass
class ScalerConfig:
    """`GradScaler`'s arguments, which it checks itself."""

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    min_scale: float | None = None
    max_scale: float | None = None


@dataclass
class ExpManagerConfig:
    explicit_log_dir: str | None = None
    exp_dir: str | None = None
    name: str | None = None
    resume_if_exists: bool = True
    resume_from_checkpoint: str | None = None
    create_wandb_logger: bool = False
    wandb_logger_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class CheckpointConfig:
    every_n_steps: int = 500
    keep: int = 2


@dataclass
class Config:
    # A NeMo `optim:` block. Its keys depend on the optimizer, so they are checked against its constructor.
    optim: dict[str, Any] = field(default_factory=dict)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    scaler: ScalerConfig = field(default_factory=ScalerConfig)
    exp_manager: ExpManagerConfig = field(default_factory=ExpManagerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
