"""Measures how much of a device a run uses: its model FLOPs, and its peak memory."""

import re
import resource
import sys

import torch

from nemo_optim.training.config.architecture import Architecture

PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "GB200": 2500,
    "A100": 312,
    "A10": 125,
    "A40": 150,
    "L4": 121,
    "L40S": 362,
    "V100-SXM2": 125,
    "T4": 65,
    "MI300X": 1307,
    "MI325X": 1307,
}
"""The makers' figures for dense 16-bit matrix products. The first name that a device's contains counts."""


def flops_per_token(model: Architecture, seq_length: int) -> float:
    """Count the matrix products of a forward and a backward pass, as Megatron-LM does.

    Each multiplication and addition is 2 operations, and the backward pass has twice the forward's. Attention
    has two products, of which a causal mask leaves half. Recomputation and padding are not counted.
    """
    attention = seq_length * model.num_attention_heads * model.kv_channels
    return 6.0 * (model.num_layers * (model.layer_weights + attention) + model.vocab_size * model.hidden_size)


def peak_tflops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Return the device's peak for this dtype, or None if it is not known."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    name = torch.cuda.get_device_name(device)
    if "MIG" in name:  # only a part of the card
        return None
    return next((peak for card, peak in PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", name)), None)


def peak_memory(device: torch.device) -> int:
    """Return the most bytes so far: of torch's tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
