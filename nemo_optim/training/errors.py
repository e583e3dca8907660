"""Failures that the user can fix. The command line prints them without a traceback."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from nemo_optim.errors import ConfigError as ConfigError

SPREAD_MODEL = (
    "spread the model over more GPUs or nodes with optim=distributed_fused_adam, "
    "model.tensor_model_parallel_size or model.pipeline_model_parallel_size"
)
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory")
_COMPILER_ERRORS = ("InductorError", "BackendCompilerFailed", "TritonMissing", "GPUTooOldForTriton")
_PACKAGES = {"hydra": "hydra-core", "yaml": "pyyaml", "nemo": "nemo_toolkit", "megatron": "megatron-core"} | {
    name: name for name in ("torch", "numpy", "omegaconf", "psutil", "tqdm", "transformers", "matplotlib")
}
"""The trainer's dependencies, by the name that imports each."""


class TrainingError(RuntimeError):
    """A run cannot make progress. The message gives the cause and what to try."""


class DivergenceError(TrainingError):
    """The gradients stay non-finite. Every rank raises this at the same step."""


def refuse_all(problems: list[str]) -> None:
    """Raise one `ConfigError` that lists all the problems, if there are any."""
    if len(problems) > 1:
        raise ConfigError("\n  ".join([f"the settings have {len(problems)} problems:", *problems]))
    if problems:
        raise ConfigError(problems[0])


def suggest(word: str, choices: Iterable[str]) -> str:
    """Write a sentence that names the choices that `word` is a typo of, or else lists them all."""
    names = sorted(choices)
    close = typos_of(word, names)
    return f"Did you mean {' or '.join(close)}?" if close else f"Choose from {', '.join(names)}."


def typos_of(word: str, choices: Iterable[str]) -> list[str]:
    """List the choices whose last dotted part is within one typo of the word's.

    A looser match misleads: `val_path` resembles `path`, and `min_steps` resembles `max_steps`.
    """
    return [choice for choice in choices if _without_a_letter(word) & _without_a_letter(choice)]


def _without_a_letter(word: str) -> set[str]:
    letters = re.sub(r"[-_]", "", word.rpartition(".")[2].lower())
    if len(letters) < 3:  # Any two such words would match.
        return {letters}
    return {letters[:index] + letters[index + 1 :] for index in range(len(letters) + 1)}


@contextmanager
def file_errors(message: str, path: object = None, kind: type[Exception] = ConfigError) -> Iterator[None]:
    """Turn an `OSError` into `message`, which may use {path}, {reason} and the {file} that failed."""
    try:
        yield
    except Exception as error:
        if (cause := _os_error(error)) is None:
            raise
        reason = cause.strerror or cause
        raise kind(message.format(path=path, file=cause.filename or path, reason=reason)) from None


@contextmanager
def memory_errors(what: str, advice: str) -> Iterator[None]:
    """Turn a failed allocation into a message of `what`, the cause and `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if (reason := out_of_memory(error)) is None:
            raise
        raise ConfigError(f"{what}: {reason}. {advice}") from None


def user_message(error: Exception) -> str | None:
    """Give the cause and the fix of an error that the user can fix. None for any other, such as a bug."""
    if isinstance(error, ConfigError | TrainingError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name in _PACKAGES:
        return _missing_packages()
    if reason := out_of_memory(error):
        return (
            f"{reason}. Lower model.micro_batch_size or model.seq_length, set "
            f"model.activations_checkpoint_granularity=full, or {SPREAD_MODEL}."
        )
    if type(error).__name__ in _COMPILER_ERRORS:
        # Dynamo's own first line names only the backend.
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0].rstrip(".")
        return (
            f"torch.compile failed: {reason or type(error).__name__}. It needs a C++ "
            "compiler, and Triton for a GPU. To train without it, set model.compile=false, and on a GPU also "
            "model.bias_activation_fusion=false model.bias_dropout_add_fusion=false "
            "model.cross_entropy_loss_fusion=false."
        )
    cause = _os_error(error)
    if cause and (cause.errno in (errno.ENOSPC, errno.EDQUOT) or "No usable temporary" in str(cause)):
        return (
            f"cannot write {cause.filename or 'a file'}: {cause.strerror}. Free some space, or choose "
            "another disk for exp_manager.explicit_log_dir, data.cache_dir, $TMPDIR or $NUMBA_CACHE_DIR."
        )
    return None


def out_of_memory(error: Exception) -> str | None:
    """Describe a failed allocation in a line. None for any other error."""
    text = str(error)
    if not isinstance(error, MemoryError) and not (
        isinstance(error, RuntimeError) and _NO_MEMORY.search(text)
    ):
        return None
    size = re.search(r"allocate ([\d.]+ \w+)", text)
    where = "the GPU is" if re.search("CUDA|HIP", text) else "this machine is"
    return f"{where} out of memory" + (f" (an allocation of {size[1]} failed)" if size else "")


def require_packages(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ConfigError(_missing_packages())


def _missing_packages() -> str:
    """Name the dependencies that are absent, as after `pip install --no-deps`."""
    missing = [name for module, name in _PACKAGES.items() if find_spec(module) is None]
    return (
        f"this command needs packages that are not installed. Missing here: {', '.join(missing)}. Install "
        "nemo-optim again, without --no-deps. The optimizers and `nemo-optim doctor` work without them."
    )


def _os_error(error: Exception) -> OSError | None:
    """Find the system's error. safetensors and tokenizers, written in Rust, give it only as text."""
    if isinstance(error, OSError):
        return error
    found = (
        None
        if isinstance(error, ConfigError | TrainingError)
        else re.search(r"\(os error (\d+)\)", str(error))
    )
    return OSError(int(found[1]), os.strerror(int(found[1]))) if found else None
