"""Finds this machine's GPUs, or the reason that torch cannot use them."""

import os
from pathlib import Path

import torch

_ROOT = Path("/")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor, and the first digits of a PCI class
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def count_gpus() -> int:
    """Count the GPUs that torch can use. This starts the CUDA driver."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def machine_has_gpus() -> bool:
    """Look for GPUs without torch. An NVIDIA card is found even if it has no driver or no device file."""
    if any(_ROOT.glob("dev/nvidia[0-9]*")) or (_ROOT / "dev/kfd").exists():  # the latter is ROCm's
        return True
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CONTROLLER)
        for vendor in _ROOT.glob("sys/bus/pci/devices/*/vendor")
    )


def why_no_gpu() -> str:
    """Explain why `count_gpus` finds none, as a clause to put in a message."""
    for name in _VISIBILITY:
        if os.environ.get(name) in ("", "-1", "NoDevFiles"):  # SLURM's value for a job with no GPU
            return f"{name}='{os.environ[name]}' hides every GPU"
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} was built without GPU support, so install a CUDA or ROCm build"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        chosen = "".join(f" and {name}={os.environ[name]}" for name in _VISIBILITY if name in os.environ)
        return f'CUDA does not start ("{reason}"), so check nvidia-smi{chosen}, and in Docker pass --gpus all'
    return "the driver reports none"
