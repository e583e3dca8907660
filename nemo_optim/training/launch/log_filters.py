"""Filters the irrelevant notices of NeMo, megatron-core and Transformers out of the output."""

import importlib
import logging
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nemo_optim.training.launch.console import warn

# The trainer uses neither apex's nor Transformer Engine's layers, nor CUDA graphs. It builds no
# extension and sends no telemetry.
_NOISE = (
    r"Transformer Engine and Apex are not installed"
    r"|Apex is not installed"
    r"|full scope is deprecated. Use empty cuda_graph_"
    r"|GPTModel IS DEPRECATED"
    r"|OneLogger: Setting error_handling_strategy"
    r"|No CUDA runtime is found"
    r"|No exporters were provided"
)
# megatron-core calls these by their old names, which a user can do nothing about.
_RENAMED = r"`torch.distributed.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated"


def turn_telemetry_off() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def import_quietly(modules: Iterable[str] = ("nemo.core.optim", "megatron.core.models.gpt")) -> None:
    """Import NeMo and megatron-core, or a part, with telemetry off and without the notices above."""
    turn_telemetry_off()
    warnings.filterwarnings("ignore", message=f"{_NOISE}|{_RENAMED}")
    # OneLogger's many loggers have no handlers, so their records end up at the handler of last resort.
    if logging.lastResort is not None:
        logging.lastResort.addFilter(_is_relevant)
    logging.getLogger("torch.utils.cpp_extension").addFilter(_is_relevant)
    for module in modules:
        importlib.import_module(module)


def _is_relevant(record: logging.LogRecord) -> bool:
    return re.match(_NOISE, record.getMessage()) is None


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show a warning as one line. NeMo reroutes them to its logger, with a source path and a line of code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        yield


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turn off Transformers' progress bars and reports, which every rank would print."""
    from transformers.utils import logging as hf_logging

    level, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        hf_logging.set_verbosity(level)
        if bars:
            hf_logging.enable_progress_bar()
