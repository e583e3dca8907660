"""Clocks and memory gauges for the benchmarks."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def describe(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def time_once(step: Callable[[], object], device: str) -> tuple[float, float]:
    """Seconds on the device, and seconds until the call returned."""
    if device != "cuda":
        start = time.perf_counter()
        step()
        return (time.perf_counter() - start,) * 2
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 25)  # the host gets ahead, as it would behind a backward pass
    begin.record()
    start = time.perf_counter()
    step()
    host = time.perf_counter() - start
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3, host


def interleave(
    steps: dict[str, Callable[[], object]], device: str, rounds: int, warmup: int = 3
) -> dict[str, tuple[float, ...]]:
    """The median times of each step, after some rounds of warm-up."""
    times = [{name: time_once(step, device) for name, step in steps.items()} for _ in range(warmup + rounds)]
    times = times[warmup:]
    return {
        name: tuple(map(statistics.median, zip(*(t[name] for t in times), strict=True))) for name in steps
    }


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def resident() -> int:
    """This process's bytes in memory. Linux only, as are the next two."""
    return _status("VmRSS:")


def peak_resident() -> int:
    return _status("VmHWM:")


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def return_freed_memory() -> None:
    """So that the resident set shows what is in use."""
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # glibc's M_MMAP_THRESHOLD
