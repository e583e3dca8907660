"""Converts the NeMo settings whose values have another form than ours.

Each function takes a job's resolved settings, ours and NeMo's, by dotted name. It returns values for ours.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from nemo_optim.training.errors import ConfigError

Values = Mapping[str, Any]
GPT2_TOKENIZER = "openai-community/gpt2"
_MEGATRON_GPT2 = ("GPT2BPETokenizer", "megatron-gpt-345m")
_CALLBACK = "exp_manager.checkpoint_callback_params"
_KEEP_ALL = 10**9


def tokenizer(values: Values) -> dict[str, Any]:
    library, name, vocab, merges = (
        values.get(f"model.tokenizer.{key}") for key in ("library", "type", "vocab_file", "merge_file")
    )
    if library == "megatron" and name not in (None, *_MEGATRON_GPT2):
        raise ConfigError(
            f"model.tokenizer.type={name} is not supported: of model.tokenizer.library=megatron, the trainer "
            "has GPT2BPETokenizer. For a Hugging Face tokenizer, add model.tokenizer.library=huggingface."
        )
    if vocab and merges:
        if name not in (None, "gpt2", GPT2_TOKENIZER, *_MEGATRON_GPT2):
            raise ConfigError(
                f"model.tokenizer.type={name} and model.tokenizer.vocab_file={vocab} name two tokenizers. "
                "For the first, add model.tokenizer.vocab_file=null model.tokenizer.merge_file=null. For "
                "GPT-2's BPE from the files, add model.tokenizer.type=GPT2BPETokenizer."
            )
        return {"data.tokenizer": f"{vocab},{merges}"}
    if vocab or merges:
        raise ConfigError("model.tokenizer.vocab_file and model.tokenizer.merge_file go together. Set both.")
    if name in _MEGATRON_GPT2:
        return {"data.tokenizer": GPT2_TOKENIZER}
    if name is None and library is not None:
        raise ConfigError(f"model.tokenizer.library={library} needs a name in model.tokenizer.type.")
    return {} if name is None else {"data.tokenizer": name}


def splits(values: Values) -> dict[str, Any]:
    if (text := values["model.data.splits_string"]) is None:
        return {}
    try:
        weights = [float(part) for part in re.split("[,/]", str(text).strip("[]"))]
    except ValueError:
        weights = []
    if not 0 < len(weights) <= 3 or not all(0 <= weight < math.inf for weight in weights) or not weights[0]:
        raise ConfigError(
            f"model.data.splits_string={text} must give the shares of training, validation and test data, as "
            "in 98,1,1. The first must be above 0."
        )
    _, val, test = (weight / sum(weights) for weight in [*weights, 0, 0][:3])
    # Rounded, so that 0.8,0.1,0.1 and 8,1,1 give the same numbers.
    return {"data.val_fraction": round(val, 12), "data.test_fraction": round(test, 12)}


def openai_gelu(values: Values) -> dict[str, Any]:
    return {"model.activation": "gelu"} if values["model.openai_gelu"] else {}


def hysteresis(values: Values) -> dict[str, Any]:
    return {"scaler.hysteresis": values["model.hysteresis"], "scaler.consecutive_hysteresis": True}


def checkpoint_interval(values: Values) -> dict[str, Any]:
    if not values.get("exp_manager.create_checkpoint_callback", True):
        return {"checkpoint.every_n_steps": 0}
    interval = values.get("trainer.val_check_interval", "${trainer.val_check_interval}")
    return {"checkpoint.every_n_steps": values.get(f"{_CALLBACK}.every_n_train_steps") or interval}


def checkpoints_to_keep(values: Values) -> dict[str, Any]:
    count = values[f"{_CALLBACK}.save_top_k"]
    return {"checkpoint.keep": _KEEP_ALL if count == -1 else count or 1}  # With 0, NeMo keeps the last one.
