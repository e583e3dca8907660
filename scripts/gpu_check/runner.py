"""Runs each stage in a process of its own, so that a crash or a hang costs only that stage."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from scripts.gpu_check import worker
from scripts.gpu_check.context import ROOT, Context
from scripts.gpu_check.report import Report
from scripts.gpu_check.stages import Stage

_LOG_LINES = 30
"""How much of a failed stage's log the report repeats."""


def run_stages(stages: Sequence[Stage], report: Report, device: str, rehearsal: bool, model: str) -> bool:
    """Run the stages in order, and write the report around each. Returns whether all passed."""
    all_passed = True
    for stage in stages:
        log = report.path.with_name(f"{stage.name}.log")
        caption = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, on {device}. The full output is in {log.name}."
        report.record(stage.name, "did not finish", caption)  # stays if this process is killed
        print(f"{stage.name}: {stage.summary} (at most {stage.limit:g} s)", flush=True)
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
            context, start = Context(Path(scratch), rehearsal, model), time.monotonic()
            context.notes.touch()
            problem = _run_process(stage, context, log)
            status = f"{problem or 'passed'} ({time.monotonic() - start:.0f} s)"
            notes = context.notes.read_text()
        if problem:
            all_passed = False
            tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            notes += "\n".join(["", "The log ends with:", *tail, ""])
        report.record(stage.name, status, caption, notes)
        print(f"{notes}{stage.name}: {status}\n", flush=True)
    return all_passed


def _run_process(stage: Stage, context: Context, log: Path) -> str | None:
    """Run one stage to its end or its limit. Returns what went wrong, if anything."""
    job = {"function": stage.function, "parent": os.getpid(), "scratch": str(context.scratch)}
    job |= {"rehearsal": context.rehearsal, "model": context.model}
    variables = {"PYTHONUNBUFFERED": "1"}
    if context.rehearsal:
        variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", worker.__name__, json.dumps(job)],
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        code = process.wait(stage.limit)
    except subprocess.TimeoutExpired:
        process.send_signal(worker.DUMP_STACKS)  # so that the log shows where it hangs
        time.sleep(1)
        return "FAILED, timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its children too, which may hold the GPU's memory
        process.wait()
    if code < 0:
        return f"FAILED, killed by {signal.Signals(-code).name}"
    return "FAILED" if code else None
