"""Model FLOPs, against torch's own count, and the devices' peaks."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nemo_optim.training.reporting.utilization import peak_tflops


def test_tflops_count_the_steps_matrix_products(open_small_trainer):
    with (
        open_small_trainer("model=llama_tiny", "model.kv_channels=6", "model.num_layers=2") as trainer,
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        step = trainer.step()
    counts = counter.get_flop_counts()["Global"]
    attention = counts.pop(torch.ops.aten.bmm)  # torch computes the masked half too.
    expected = (sum(counts.values()) + attention / 2) / (4 * 16)
    assert step.tflops * 1e12 / step.tokens_per_second == pytest.approx(expected)
    assert step.mfu is None
    assert 0.1 < step.peak_memory_gib < 100


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA A10G", None),
        ("NVIDIA GB200", 2500),
        ("NVIDIA L40S", 362),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_card_is_known_by_its_name(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert peak_tflops(torch.device("cuda"), torch.bfloat16) == peak
    assert peak_tflops(torch.device("cuda"), torch.float32) is None
