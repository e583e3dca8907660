"""Sorts the keys of NeMo's Megatron GPT config into three kinds: honored, without effect, and refused.

A row covers the keys below its own too, unless they have a row. To honor a refused key, add it to the schema
and replace its rule with `Honored()`. `python -m scripts.nemo_table` then rewrites the tables in the manual.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from nemo_optim.training.config.architecture import ROTARY_KEYS
from nemo_optim.training.config.nemo import conversions
from nemo_optim.training.config.overrides import as_text
from nemo_optim.training.config.schema import ACTIVATIONS, POSITION_EMBEDDINGS


@dataclass(frozen=True)
class Refused:
    """A key that would change the result, unless it has one of the `allowed` values."""

    feature: str
    allowed: tuple[Any, ...]
    """The first of these turns the feature off. `${key}` stands for that key's value."""
    override: str = ""
    """The override to suggest, if setting the first value is not enough."""

    def override_for(self, key: str) -> str:
        return self.override or f"{key}={as_text(self.allowed[0])}"


@dataclass(frozen=True)
class Honored:
    """A key that sets a setting of ours, which by default has the same name."""

    ours: str = ""
    """Our name for it. With `convert`, the names of all the settings that it may set, between spaces."""
    note: str = ""
    convert: Callable[[conversions.Values], dict[str, Any]] | None = None
    only: Refused | None = None
    """Set if some of its values are refused."""
    needs: tuple[str, tuple[Any, ...]] = ("", ())
    """A setting of ours and its values. With any other value, this key has no effect in a file."""


@dataclass(frozen=True)
class NoEffect:
    why: str


Rule = Honored | NoEffect | Refused


def _rows(block: str, names: str, rule: Rule) -> dict[str, Rule]:
    return {f"{block}.{name}".lstrip("."): rule for name in names.split()}


_CALLBACK = "exp_manager.checkpoint_callback_params"
_RUN_NAME = Honored(note="See [Checkpoints](checkpoints.md)", needs=("exp_manager.explicit_log_dir", (None,)))
_FP16 = ("trainer.precision", (16, "16-mixed"))
_TOKENIZER = "`GPT2BPETokenizer` is GPT-2's BPE, from the two files if they are given. For `huggingface`, "
_TOKENIZER += "`type` is the name or the folder"
_SAVES = Honored(
    "checkpoint.every_n_steps",
    "Saves at each validation, or at the given interval. Without the callback, a run saves only as it stops",
    conversions.checkpoint_interval,
)

_HONORED: dict[str, Rule] = {
    **_rows(
        "trainer",
        "accelerator devices num_nodes precision max_steps max_time log_every_n_steps val_check_interval "
        "limit_val_batches gradient_clip_val",
        Honored(),
    ),
    **_rows(
        "model",
        "micro_batch_size global_batch_size tensor_model_parallel_size pipeline_model_parallel_size "
        "sequence_parallel num_layers hidden_size ffn_hidden_size num_attention_heads init_method_std "
        "use_scaled_init_method max_position_embeddings hidden_dropout attention_dropout layernorm_epsilon "
        "normalize_attention_scores share_embeddings_and_output_weights seed bias qkv_bias qk_layernorm "
        "num_query_groups kv_channels activations_checkpoint_granularity",
        Honored(),
    ),
    **_rows("model", " ".join(ROTARY_KEYS), Honored(note="For `rope`")),
    **_rows(
        "model",
        "bias_activation_fusion bias_dropout_add_fusion cross_entropy_loss_fusion",
        Honored(note="On a GPU. See [Speed](models.md#speed)"),
    ),
    "model.activation": Honored(only=Refused("GeGLU and other activations", (*ACTIVATIONS, None))),
    "model.normalization": Honored(
        only=Refused("other norms", ("layernorm", "rmsnorm", "LayerNorm", "RMSNorm", None))
    ),
    "model.position_embedding_type": Honored(
        only=Refused("ALiBi and other kinds of positions", (*POSITION_EMBEDDINGS, None))
    ),
    "model.openai_gelu": Honored("model.activation", "True means `gelu`", conversions.openai_gelu),
    **_rows("model", "encoder_seq_length data.seq_length", Honored("model.seq_length")),
    "model.optim": Honored("optim", "See [Optimizers](#optimizers)"),
    "model.native_amp_init_scale": Honored("scaler.init_scale", needs=_FP16),
    "model.native_amp_growth_interval": Honored("scaler.growth_interval", needs=_FP16),
    "model.hysteresis": Honored(
        "scaler.hysteresis scaler.consecutive_hysteresis",
        "Only consecutive overflows count, as in NeMo",
        conversions.hysteresis,
        needs=_FP16,
    ),
    "model.tokenizer.library": Honored(
        "data.tokenizer",
        convert=conversions.tokenizer,
        only=Refused(
            "SentencePiece and other tokenizer libraries",
            ("megatron", "huggingface", None),
            f"data.tokenizer={conversions.GPT2_TOKENIZER}",
        ),
    ),
    **_rows(
        "model.tokenizer",
        "type vocab_file merge_file",
        Honored("data.tokenizer", _TOKENIZER, conversions.tokenizer),
    ),
    **_rows("model.data", "data_prefix data_prefix.train", Honored("data.path")),
    "model.data.data_prefix.validation": Honored("data.val_path"),
    "model.data.splits_string": Honored(
        "data.val_fraction data.test_fraction",
        "Splits each source by tokens, where NeMo splits by documents",
        conversions.splits,
        needs=("data.val_path", (None,)),
    ),
    "model.data.index_mapping_dir": Honored("data.cache_dir"),
    "model.data.reset_attention_mask": Honored("data.reset_attention_mask"),
    "model.data.reset_position_ids": Honored("data.reset_position_ids"),
    "model.data.eod_mask_loss": Honored("data.eod_mask_loss"),
    **_rows(
        "exp_manager",
        "explicit_log_dir resume_if_exists resume_from_checkpoint create_wandb_logger",
        Honored(),
    ),
    "exp_manager.wandb_logger_kwargs": Honored(needs=("exp_manager.create_wandb_logger", (True,))),
    **_rows("exp_manager", "exp_dir name", _RUN_NAME),
    "model.resume_from_checkpoint": Honored("exp_manager.resume_from_checkpoint"),
    "trainer.resume_from_checkpoint": Honored("exp_manager.resume_from_checkpoint"),
    "exp_manager.max_time_per_run": Honored("trainer.max_time"),
    "exp_manager.create_checkpoint_callback": _SAVES,
    f"{_CALLBACK}.every_n_train_steps": _SAVES,
    f"{_CALLBACK}.save_top_k": Honored(
        "checkpoint.keep", "Keeps the newest, not the best. -1 keeps all", conversions.checkpoints_to_keep
    ),
}

_SPEED = NoEffect("Chooses a kernel, or tunes speed or memory")
_REPORTS = NoEffect("Other loggers, timers and profilers. See [Reports](reports.md) for ours")
_LIGHTNING = NoEffect("Sets up Lightning or NeMo's own code, which the trainer does not use")
_LOADER = NoEffect("Tunes NeMo's data loader. See [Data](data.md) for ours")
_WITH_A_FEATURE = NoEffect("Matters only with a feature that is refused")
_TEST = NoEffect("The trainer has no test phase")
_FILES = NoEffect("Checkpoints have [our format and names](checkpoints.md)")

_NO_EFFECT: dict[str, Rule] = {
    **_rows(
        "",
        "name run data_dir base_results_dir",
        NoEffect("A value for other settings to refer to. The trainer submits no job"),
    ),
    **_rows(
        "model",
        "*_fusion mcore_gpt transformer_engine use_flash_attention use_emha persist_layer_norm onnx_safe "
        "use_cpu_initialization gradient_as_bucket_view grad_allreduce_chunk_size_mb async_grad_allreduce "
        "overlap_p2p_comm batch_p2p_comm sync_batch_comm sharp ub_tp_comm_overlap ub_tp_comm_overlap_cfg "
        "tp_comm_* nccl_communicator_config_path virtual_pipeline_model_parallel_size fsdp fsdp_* "
        "cpu_offloading cpu_offloading_* gc_interval deterministic_mode defer_embedding_wgrad_compute "
        "wgrad_deferral_limit use_tp_pp_dp_mapping optim.ddp_bucket_size optim.average_in_collective",
        _SPEED,
    ),
    "trainer.benchmark": _SPEED,
    **_rows(
        "model",
        "activations_checkpoint_* num_micro_batches_with_partial_activation_checkpoints",
        NoEffect("`model.activations_checkpoint_granularity` applies to every layer and micro-batch"),
    ),
    "model.megatron_amp_O2": NoEffect("A 16-bit run always has 16-bit weights and fp32 master weights"),
    "model.apply_query_key_layer_scaling": NoEffect(
        "NeMo divides the attention scores by the layer's number and multiplies them back, for fp16's sake"
    ),
    "model.make_vocab_size_divisible_by": NoEffect("The vocabulary's padding is never predicted"),
    "trainer.max_epochs": NoEffect("NeMo's GPT makes one epoch of `trainer.max_steps` steps"),
    **_rows(
        "trainer",
        "logger enable_checkpointing enable_model_summary enable_progress_bar use_distributed_sampler "
        "replace_sampler_ddp num_sanity_val_steps",
        _LIGHTNING,
    ),
    **_rows("model", "pre_process post_process apex_transformer_log_level optim.sched.monitor", _LIGHTNING),
    **_rows("exp_manager", "seconds_to_sleep create_preemption_callback files_to_copy", _LIGHTNING),
    **_rows(
        "exp_manager",
        "create_tensorboard_logger summary_writer_kwargs create_mlflow_logger mlflow_logger_kwargs "
        "create_dllogger_logger dllogger_logger_kwargs create_clearml_logger clearml_logger_kwargs "
        "create_neptune_logger neptune_logger_kwargs log_step_timing log_delta_step_timing "
        "step_timing_kwargs log_tflops_per_sec_per_gpu log_local_rank_0_only log_global_rank_0_only",
        _REPORTS,
    ),
    **_rows("model", "nsys_profile memory_profile enable_megatron_timers megatron_timer_kwargs", _REPORTS),
    **_rows(
        "model.data",
        "skip_warmup num_workers num_dataset_builder_threads mmap_bin_files exchange_indices_distributed "
        "validation_drop_last pad_samples_to_global_batch_size",
        _LOADER,
    ),
    "model.tokenizer.use_fast": _LOADER,
    **_rows("", "trainer.limit_test_batches model.data.data_prefix.test", _TEST),
    **_rows(
        _CALLBACK,
        "monitor mode filename prefix postfix verbose save_last save_best_model always_save_nemo "
        "save_nemo_on_train_end save_on_train_epoch_end every_n_epochs model_parallel_size async_save",
        _FILES,
    ),
    "model.dist_ckpt_*": _FILES,
    **_rows(
        "exp_manager",
        "resume_ignore_no_checkpoint resume_past_end use_datetime_version disable_validation_on_resume",
        NoEffect("A run resumes if its folder has a checkpoint, and otherwise starts"),
    ),
    **_rows(
        "model",
        "fp8_* reduce_amax moe_* tokenizer.model tokenizer.delimiter tokenizer.sentencepiece_legacy",
        _WITH_A_FEATURE,
    ),
    **_rows("exp_manager", "ema early_stopping_callback_params", _WITH_A_FEATURE),
}

_REFUSED: dict[str, Rule] = {
    "model.rotary_interleaved": Refused("rotating neighboring channels together", (False,)),
    "model.attention_type": Refused("other kinds of attention", ("multihead",)),
    "model.window_size": Refused("sliding-window attention", (None,)),
    "model.headscale": Refused("a learned scale for each head", (False,)),
    "model.transformer_block_type": Refused("other orders of norm and layer", ("pre_ln",)),
    "model.ffn_dropout": Refused("dropout inside the MLP", (0.0,)),
    "model.num_moe_experts": Refused("mixtures of experts", (None,)),
    "model.expert_model_parallel_size": Refused("expert parallelism", (1,)),
    "model.context_parallel_size": Refused("context parallelism", (1,)),
    "model.fp8": Refused("FP8", (False,)),
    "model.fp32_residual_connection": Refused("a residual stream in fp32", (False,)),
    "model.fp16_lm_cross_entropy": Refused("an fp16 loss", (False,)),
    "model.do_layer_norm_weight_decay": Refused("weight decay on biases and norms", (False,)),
    "model.rampup_batch_size": Refused("a growing batch size", (None,)),
    "model.override_vocab_size": Refused("a vocabulary other than the tokenizer's", (None,)),
    "model.optim.sched.reduce_on_plateau": Refused("schedules that follow the loss", (False,)),
    "model.data.data_impl": Refused("other kinds of indexed dataset", ("mmap", "infer")),
    "model.data.mock_dataset": Refused("mock data", (False,)),
    "model.data.dataloader_type": Refused("the cyclic sampler", ("single",)),
    "model.data.shuffle_documents": Refused("a switch for shuffling", (True,)),
    "model.data.no_seqlen_plus_one_input_tokens": Refused("samples without a last label", (False,)),
    "trainer.accumulate_grad_batches": Refused("a second setting for accumulation", (1,)),
    **_rows("", "restore_from_path model.restore_from_path", Refused("reading .nemo files", (None,))),
    "exp_manager.version": Refused("version folders", (None,)),
    f"{_CALLBACK}.dirpath": Refused("checkpoints outside the run folder", (None,)),
    "exp_manager.ema.enable": Refused("a moving average of the weights", (False,)),
    "exp_manager.create_early_stopping_callback": Refused("early stopping", (False,)),
}

RULES = _HONORED | _NO_EFFECT | _REFUSED

OPTIMIZERS = {"fused_adam": "megatron_fused_adam", "mcore_distributed_optim": "distributed_fused_adam"}
"""NeMo's optimizers that mean one of ours. `fused_adam` does so only where apex is missing."""
DEFAULTS = {
    "model.hidden_dropout": "0.1",
    "model.attention_dropout": "0.1",
    "trainer.gradient_clip_val": "null",
    "optim.sched": "null",
}
"""NeMo's values for a key that a file leaves out, where ours differ."""


def find_rule(key: str) -> tuple[str, Rule | None]:
    """Find a key's rule, and the key or enclosing block that it is for. Exact rows come before patterns."""
    parts = key.split(".")
    names = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    for name in reversed(names):
        if name in RULES:
            return name, RULES[name]
    matches = ((name, RULES[row]) for name in names for row in RULES if "*" in row and fnmatchcase(name, row))
    return next(matches, (key, None))
