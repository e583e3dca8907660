"""The Hugging Face GPT-2 that `model.init_from` names: its shape and its weights."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_optim.training.architecture import Architecture
from nemo_optim.training.config.schema import Config, ModelConfig
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn

if TYPE_CHECKING:
    from torch import Tensor

SHAPE = {"num_layers": "n_layer", "hidden_size": "n_embd", "num_attention_heads": "n_head"}
"""Our names, and Transformers'."""


def settle_pretrained(config: Config, chosen: Collection[str], default: dict[str, Any]) -> None:
    """Take the shape and the tokenizer of `model.init_from`.

    `chosen` are the keys that the user has set, and `default` is the model that nobody asked for.
    """
    model, name = config.model, config.model.init_from
    if name is None:
        return
    source = _read_config(name)
    before = [getattr(model, key) for key in SHAPE]
    for ours, theirs in SHAPE.items():
        asked, actual = getattr(model, ours), getattr(source, theirs)
        if asked != actual and f"model.{ours}" in chosen:
            raise ConfigError(f"model.{ours}={asked}, but model.init_from={name} has {actual}. Leave it out.")
        setattr(model, ours, actual)
    if before not in ([getattr(model, key) for key in SHAPE], [default[key] for key in SHAPE]):
        warn(f"the layers, width and heads of model.init_from={name} replace this config's {before}.")
    if model.seq_length > source.n_positions:
        excess = f"model.init_from={name} has only {source.n_positions} positions"
        if "model.seq_length" in chosen:
            raise ConfigError(f"model.seq_length={model.seq_length}, but {excess}. Lower it.")
        warn(f"using model.seq_length={source.n_positions} instead of {model.seq_length}, as {excess}.")
        model.seq_length = source.n_positions
    if config.data.tokenizer == "bytes" and "data.tokenizer" not in chosen:
        config.data.tokenizer = name


def find_architecture(model: ModelConfig, tokens: int) -> Architecture:
    """That of `model.init_from`, or else plain GPT-2's, for a tokenizer with so many tokens."""
    if model.init_from is None:
        return Architecture(tokens, model.seq_length)
    source = _read_config(model.init_from)
    if tokens > source.vocab_size:
        raise ConfigError(
            f"data.tokenizer has {tokens:,} tokens, and model.init_from={model.init_from} embeds only "
            f"{source.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    return Architecture(**{field.name: getattr(source, field.name) for field in fields(Architecture)})


def read_weights(name: str) -> dict[str, "Tensor"]:
    """In fp32, under Transformers' names."""
    import torch
    from transformers import GPT2LMHeadModel

    with _reading(name):
        model, report = GPT2LMHeadModel.from_pretrained(
            _locate(name), dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    # Transformers draws these at random and goes on.
    if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ConfigError(
            f"model.init_from={name} has no {absent[0]} of the shape in its config.json"
            f"{f', and lacks {len(absent) - 1} more' if absent[1:] else ''}. Save or download it again."
        )
    if unused := sorted(key for key in report["unexpected_keys"] if not key.endswith(".masked_bias")):
        warn(f"model.init_from={name} has {len(unused)} weights that are not used, such as {unused[0]}.")
    return model.state_dict()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its bars and reports, which every rank would print."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _read_config(name: str) -> Any:
    from transformers import GPT2Config
    from transformers.activations import ACT2FN

    with _reading(name):
        values, _ = GPT2Config.get_config_dict(_locate(name))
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


def _locate(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "checkpoints").is_dir() or (path / "checkpoint.json").exists():
        raise ConfigError(f"model.init_from={name} is a run of this trainer. Use nemo-optim export first.")
    if path.is_file():
        raise ConfigError(f"model.init_from={name} is a file. Give the folder that holds config.json.")
    if not path.exists() and (not name or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ConfigError(f"model.init_from={name} does not exist. Give a folder or a Hugging Face name.")
    return str(path) if path.exists() else name


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except ConfigError:
        raise
    except Exception as error:  # the hub, JSON, safetensors and Transformers each have their own classes
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        what = "" if Path(name).expanduser().is_dir() else " is not a folder, and"
        raise ConfigError(f"model.init_from={name}{what} cannot be loaded: {cause}.") from None
