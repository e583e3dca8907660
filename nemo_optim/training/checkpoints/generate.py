"""Implements `nemo-optim generate`, which continues a prompt with a checkpoint, through Transformers."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from nemo_optim.training.checkpoints.transformers_model import SavedModel
from nemo_optim.training.errors import ConfigError, memory_errors
from nemo_optim.training.launch.log_filters import quiet_transformers

_NEW_TOKENS = 100
_COLDEST = 1e-6
"""A lower temperature counts as 0, since dividing the logits by it may overflow."""
_DROPPED = ("max_new_tokens", "num_return_sequences", "return_dict_in_generate", "cache_implementation")
"""The pretrained model's settings that do not suit one sample on a CPU."""


def generate(run: Path, prompt: str, max_new_tokens: int | None, temperature: float, seed: int) -> str:
    """Return the prompt and a sample that continues it. A temperature of 0 takes the likeliest tokens."""
    if not 0 <= temperature < math.inf:
        raise ConfigError(f"--temperature {temperature} must be a number, 0 or more.")
    if not 0 <= seed < 2**32:
        raise ConfigError(f"--seed {seed} must be from 0 to {2**32 - 1}.")
    saved = SavedModel(run)
    tokens = _encode(saved.tokenizer, prompt)
    count = _count_new_tokens(max_new_tokens, len(tokens), saved.architecture.max_position_embeddings)
    settings = {key: value for key, value in saved.generation_settings.items() if key not in _DROPPED}
    sampling = (
        {"do_sample": True, "temperature": temperature} if temperature >= _COLDEST else {"do_sample": False}
    )
    with (
        memory_errors(f"cannot generate from {run}", "It takes over 4 bytes per parameter."),
        quiet_transformers(),
    ):
        model = saved.load(torch.float32)
        if not all(param.isfinite().all() for param in model.parameters()):
            raise ConfigError(
                f"cannot generate from {run}: its weights are not finite. Give an earlier checkpoint."
            )
        torch.manual_seed(seed)
        inputs = torch.tensor([tokens])
        options = {"attention_mask": torch.ones_like(inputs), "tokenizer": saved.tokenizer, **sampling}
        try:
            model.generation_config = GenerationConfig.from_dict(settings)
            (output,) = model.generate(inputs, max_new_tokens=count, **options)
        except ValueError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise ConfigError(
                f"cannot generate from {run} with the pretrained model's generation settings: {cause}. "
                "Export the run, and correct its generation_config.json."
            ) from None
    return saved.tokenizer.decode(output, skip_special_tokens=True)


def _encode(tokenizer: Any, prompt: str) -> list[int]:
    """Tokenize a prompt. An empty one starts a document, which follows an end token in training."""
    if prompt.encode(errors="replace").decode() != prompt:
        raise ConfigError("the prompt is not valid UTF-8. Check the terminal's encoding.")
    tokens = tokenizer.encode(prompt) or [tokenizer.eos_token_id]
    if tokens == [None]:
        raise ConfigError(
            "the prompt is empty, and the tokenizer has no token to start from. Give some text."
        )
    return tokens


def _count_new_tokens(asked: int | None, prompt: int, positions: int) -> int:
    room = positions - prompt
    if room < 1:
        raise ConfigError(
            f"the prompt has {prompt:,} tokens, and the model only {positions:,} positions. Shorten it."
        )
    if asked is not None and not 1 <= asked <= room:
        raise ConfigError(
            f"--max-new-tokens {asked} must be from 1 to {room:,}: the model has {positions:,} positions, "
            f"and the prompt takes {prompt:,}."
        )
    return asked or min(_NEW_TOKENS, room)
