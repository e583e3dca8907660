"""Summarizes runs in a few lines, and implements `nemo-optim report`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nemo_optim.training.checkpoints.ownership import plot_file
from nemo_optim.training.launch.console import table
from nemo_optim.training.reporting.history import (
    History,
    add_differences,
    find_runs,
    format_loss,
    read_history,
)
from nemo_optim.training.reporting.metrics import format_tflops
from nemo_optim.training.reporting.plot import check_output, draw


def report(paths: list[Path], output: Path | None) -> str:
    """Plot runs together, and return their summaries."""
    runs = find_runs(paths)
    output = (output or (next(iter(runs)) if len(runs) == 1 else Path())).expanduser()
    output = check_output(plot_file(output) if output.is_dir() else output)
    histories = [read_history(folder, name) for folder, name in runs.items()]
    add_differences(histories)
    draw(histories, output)
    tables = [table([("run", run.name), ("steps", _steps(run)), *summarize(run)]) for run in histories]
    return ("\n" if len(runs) == 1 else "\n\n").join([*tables, table([("plot", str(output))])])


def summarize(run: History) -> list[tuple[str, str]]:
    parts = {
        "loss": _loss(run),
        "validation": _validation(run),
        "gradients": _norm(run),
        "speed": _speed(run),
    }
    return [(label, text) for label, words in parts.items() if (text := ", ".join(words))]


def _steps(run: History) -> str:
    if not len(run.step):
        return "none logged yet"
    resumes = {0: "", 1: ", resumed once"}.get(len(run.resumes), f", resumed {len(run.resumes)} times")
    return f"{run.step[-1]:,.0f} ({run.skipped.sum():,} skipped){resumes}"


def _loss(run: History) -> Iterator[str]:
    steps, losses = run.step[run.step > 0], run.loss[run.step > 0]
    if len(steps):
        yield _at(losses[-1], steps[-1])
    if len(steps) > 1:
        yield f"from {_at(losses[0], steps[0])}"


def _validation(run: History) -> Iterator[str]:
    steps, losses = run.step[run.validated], run.val_loss[run.validated]
    if len(steps):
        yield _at(losses[-1], steps[-1])
    if np.isfinite(losses).any() and losses[best := np.nanargmin(losses)] != losses[-1]:
        yield f"best {_at(losses[best], steps[best])}"


def _norm(run: History) -> Iterator[str]:
    known = np.isfinite(run.grad_norm)
    steps, norms = run.step[known], run.grad_norm[known]
    if len(steps):
        yield f"median norm {np.median(norms):.3g}"
        yield f"highest {norms.max():.3g} at step {steps[norms.argmax()]:,.0f}"
    limits = run.limit_at(steps)
    if (limits > 0).any():
        yield f"clipped in {((limits > 0) & (norms > limits)).sum():,} of {len(steps):,} logged steps"


def _speed(run: History) -> Iterator[str]:
    if np.isfinite(run.tokens_per_second).any():
        yield f"median {np.nanmedian(run.tokens_per_second):,.0f} tokens/s"
    if np.isfinite(run.tflops).any():
        yield f"{format_tflops(np.nanmedian(run.tflops))} per rank"
    if np.isfinite(run.mfu).any():
        yield f"MFU {np.nanmedian(run.mfu):.1%}"
    if np.isfinite(run.peak_memory_gib).any():
        yield f"peak memory {np.nanmax(run.peak_memory_gib):.1f} GiB"


def _at(loss: float, step: float) -> str:
    return f"{format_loss(loss)} at step {step:,.0f}"
