"""Describes the GPT-2 to build: from the settings, or from the model that `model.init_from` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from nemo_optim.training.config.lfs import refuse_lfs_stubs
from nemo_optim.training.config.schema import ACTIVATIONS, ModelConfig
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.log_filters import quiet_transformers

HF_SHAPE_KEYS = {"num_layers": "n_layer", "hidden_size": "n_embd", "num_attention_heads": "n_head"}
"""Maps our keys under `model` to those of `GPT2Config`."""
HF_OPTION_KEYS = {
    "ffn_hidden_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "activation": "activation_function",
    "layernorm_epsilon": "layer_norm_epsilon",
    "normalize_attention_scores": "scale_attn_weights",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
}
"""The same for the keys that may be null."""


@dataclass(frozen=True)
class Architecture:
    """The options in which GPT-2 models differ, under the names of Transformers' `GPT2Config`."""

    vocab_size: int
    n_positions: int
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        if "architecture" in manifest:
            return cls(**manifest["architecture"])
        return cls(256, manifest["config"]["model"]["seq_length"])  # format 1 had no other architecture


def resolve_architecture(model: ModelConfig, tokens: int) -> Architecture:
    """Return the architecture of `model.init_from`, or else the settings' with a vocabulary of `tokens`."""
    if model.init_from is None:
        options = {theirs: getattr(model, ours) for ours, theirs in HF_OPTION_KEYS.items()}
        options["n_positions"] = model.max_position_embeddings or model.seq_length
        options["activation_function"] = ACTIVATIONS.get(options["activation_function"])
        if model.ffn_hidden_size == 4 * model.hidden_size:
            options["n_inner"] = None  # so that equal models compare equal
        return Architecture(tokens, **{key: value for key, value in options.items() if value is not None})
    source = read_hf_config(model.init_from)
    if tokens > source.vocab_size:
        raise ConfigError(
            f"data.tokenizer has {tokens:,} tokens, and model.init_from={model.init_from} embeds only "
            f"{source.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    return Architecture(**{field.name: getattr(source, field.name) for field in fields(Architecture)})


def model_options(source: Any, hidden_size: int) -> dict[str, Any]:
    """Describe an `Architecture` or a `GPT2Config` as values for the keys of `HF_OPTION_KEYS`."""
    options = {ours: getattr(source, theirs) for ours, theirs in HF_OPTION_KEYS.items()}
    names = (ours for ours, theirs in ACTIVATIONS.items() if theirs == source.activation_function)
    return options | {
        "ffn_hidden_size": source.n_inner or 4 * hidden_size,
        "activation": next(names, source.activation_function),
    }


def read_hf_config(name: str) -> Any:
    from transformers import GPT2Config
    from transformers.activations import ACT2FN

    with loading_pretrained(name):
        values, _ = GPT2Config.get_config_dict(locate_pretrained(name))
        kind = values.get("model_type")
        source = GPT2Config.from_dict(values) if kind == "gpt2" else None
    if source is None:
        problem = f"is a model of type {kind}" if kind else "has no config.json that gives a model_type"
    elif source.add_cross_attention:
        problem = "has cross-attention"
    elif source.activation_function not in ACT2FN or ACT2FN[source.activation_function].state_dict():
        problem = f"has the activation {source.activation_function}, which the trainer lacks"
    else:
        return source
    raise ConfigError(f"model.init_from={name} {problem}. Give a plain GPT-2, such as distilbert/distilgpt2.")


def locate_pretrained(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "checkpoints").is_dir() or (path / "checkpoint.json").exists():
        raise ConfigError(f"model.init_from={name} is a run of this trainer. Use nemo-optim export first.")
    if path.is_file():
        raise ConfigError(f"model.init_from={name} is a file. Give the folder that holds config.json.")
    if not path.exists() and (not name or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ConfigError(f"model.init_from={name} does not exist. Give a folder or a Hugging Face name.")
    return str(path) if path.exists() else name


@contextmanager
def loading_pretrained(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except ConfigError:
        raise
    except Exception as error:  # the hub, JSON, safetensors and Transformers each have their own classes
        files = sorted(Path(name).expanduser().glob("*"))
        refuse_lfs_stubs(
            "model.init_from", [f for f in files if f.suffix in (".safetensors", ".bin", ".json")]
        )
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        what = "" if Path(name).expanduser().is_dir() else " is not a folder, and"
        raise ConfigError(f"model.init_from={name}{what} cannot be loaded: {cause}.") from None
