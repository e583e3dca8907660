"""8-bit moments: their codes, their rounding, and the kernels' paths for unusual blocks."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nemo_optim.kernels import bits, blocks
from nemo_optim.kernels.blocks import Root, Signed, dequantize, quantize
from nemo_optim.kernels.checks import TensorError
from tests.kernels.variants import BF16, FP32, INT16, UINT8, apply, everything, in_dtypes, one_row
from tests.support.targets import assert_same


def decoded(batch):
    """Both moments in float64, by the formulas that the manual gives for the saved format."""
    (m, v), size = (batch.exp_avgs[0].cpu(), batch.exp_avg_sqs[0].cpu()), batch.weights[0].numel()
    if m.dtype != UINT8:
        return m.double(), v.double()
    m_scale, v_scale = (s[0].cpu().double().repeat_interleave(32)[:size] for _, s in batch.moments())
    code = m.view(torch.int8).double()
    return code / (254 - code.abs()) * m_scale, ((v.double() + 1) / 256 * v_scale) ** 2


def spread_out(size):
    """Numbers of many sizes, within each block and from block to block."""
    return (
        torch.randn(size) ** 3
        * (10.0 ** torch.randint(-15, 12, (size // 32 + 1,))).repeat_interleave(32)[:size]
    )


@pytest.mark.parametrize("code", [Signed, Root])
def test_encoding_what_was_decoded_gives_the_same_bits(code):
    values = spread_out(200_003) if code is Signed else spread_out(200_003).square()
    values[:40] = 0
    for noise in (0, 0xFFFF, torch.randint(1 << 16, values.shape)):
        stored = quantize(code, values, noise)
        assert_same(quantize(code, dequantize(code, *stored)), stored)


def test_a_step_lands_within_one_code_of_the_exact_moments(target):
    grad = spread_out(4099)
    m, v = decoded(apply(target.backend, in_dtypes(one_row(target.device, 0 * grad, grad), UINT8, UINT8)))
    largest = blocks.spread(blocks.block_max(grad.abs()), len(grad)).double()
    assert ((m - 0.1 * grad.double()).abs() <= 0.1 * largest / 64).all()
    assert ((v.sqrt() - 0.001**0.5 * grad.double().abs()).abs() <= 0.001**0.5 * largest / 255.9).all()
    assert v.all()
    assert (m == 0).any()


def decay(backend, device, dtype, steps):
    """Let moments decay beside a neighbor that stays large. Returns the share of each that is left."""
    large = torch.arange(4096) % 32 == 0
    start = torch.where(large, 1.0, 0.25)
    batch = in_dtypes(one_row(device, 0 * start, large.float(), -start, start.square()), dtype, dtype)
    batch.grads[0].neg_()
    before = decoded(batch)
    for _ in range(steps):
        apply(backend, batch, betas=(0.999, 0.999))
    return [float((new / old)[~large].mean()) for new, old in zip(decoded(batch), before, strict=True)]


@pytest.mark.parametrize("dtype", [BF16, UINT8], ids=str)
def test_moments_decay_at_a_beta_of_0_999(target, dtype):
    steps = 25 if target == ("triton", "cpu") else 200
    lost = [1 - share for share in decay(target.backend, target.device, dtype, steps)]
    assert lost == pytest.approx([1 - 0.999**steps] * 2, rel=0.05)


@pytest.mark.parametrize("dtype", [BF16, UINT8], ids=str)
def test_rounding_to_nearest_would_stall(monkeypatch, dtype):
    monkeypatch.setattr(bits, "rounding_noise", lambda index, step: torch.full_like(index, 0x80008000))
    assert decay("torch", "cpu", dtype, 200) == [1, 1]


def test_a_block_of_subnormal_moments_becomes_zero(target):
    grad = torch.tensor([5e-38, 1e-18, 1e-17]).repeat_interleave(32)
    batch = apply(target.backend, in_dtypes(one_row(target.device, 0 * grad, grad), UINT8, UINT8))
    assert [(scales[0] > 0).tolist() for _, scales in batch.moments()] == [[0, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize("dtypes", [(FP32, FP32), (BF16, BF16), (UINT8, UINT8)], ids=str)
def test_infinities_and_nans_anywhere_have_the_bits_of_the_reference(compiled, dtypes):
    size = 32 * 12 + 5
    weight, grad, exp_avg = torch.randn(size).bfloat16(), torch.randn(size).bfloat16(), torch.randn(size)
    remainder = torch.randint(-32768, 32768, (size,)).short()
    weight[[0, 40, 130, 383, 388]] = torch.tensor(
        [torch.inf, torch.nan, -torch.inf, torch.inf, torch.inf]
    ).bfloat16()
    weight[200], remainder[200], exp_avg[300] = 0, -5, torch.nan
    results = []
    for backend, device in (compiled, ("torch", "cpu")):
        batch = in_dtypes(one_row(device, weight, grad, exp_avg, torch.ones(size), remainder), *dtypes)
        apply(backend, batch, lr=0.01, weight_decay=0.1)
        results.append([batch.weights, batch.masters, decoded(batch)])
    assert_same(*results)
    assert int(results[0][0][0].isnan().sum()) == 1 + (32 if UINT8 in dtypes else 1)


@pytest.mark.parametrize("size", [0, 1, 31, 32, 33, 64, 95, 96, 97, 513, 2**16 + 33])
def test_a_tensor_of_any_length_is_stepped_and_nothing_beside_it(compiled, size):
    tensors = [
        torch.randn(size).bfloat16(),
        torch.randn(size).bfloat16(),
        torch.randn(size),
        torch.rand(size),
    ]
    ours, reference = (
        in_dtypes(one_row(device, *tensors, torch.zeros(size, dtype=INT16)), UINT8, UINT8)
        for device in (compiled.device, "cpu")
    )
    margin, buffers = 16 if size > 1000 else 3, []
    for column in everything(ours):
        buffers.append(torch.nn.functional.pad(column[0], (margin, margin), value=7))
        column[0] = buffers[-1][margin:-margin]
    apply(compiled.backend, ours, lr=0.01)
    assert_same(everything(ours), everything(apply("torch", reference, lr=0.01)))
    assert all((buffer[:margin] == 7).all() and (buffer[-margin:] == 7).all() for buffer in buffers)


@pytest.mark.parametrize(
    "scales", [[], [torch.ones(1)], [torch.ones(2).double()], [torch.ones(4)[::2]]], ids=str
)
def test_scales_that_do_not_fit_are_refused(target, scales):
    batch = in_dtypes(one_row(target.device, torch.ones(40), torch.ones(40)), UINT8, UINT8)
    batch.exp_avg_sq_scales = [tensor.to(target.device) for tensor in scales]
    if scales and not scales[0].is_contiguous():
        batch.exp_avg_sq_scales = [torch.ones(4, device=target.device)[::2]]
    with pytest.raises(TensorError, match="exp_avg_sq"):
        apply(target.backend, batch, lr=1.0)
    assert batch.steps[0] == 0
    assert (batch.weights[0] == 1).all()


_PRINT_ASSEMBLY = """
import numba, torch
from nemo_optim.kernels.cpu import intrinsics, kernels
dtypes = torch.bfloat16, torch.int16, torch.bfloat16, torch.bfloat16, torch.uint8
tags = [numba.typeof(intrinsics.TAGS[dtype]) for dtype in dtypes]
head = numba.int64[:, ::1], numba.int64[::1], numba.int64, numba.int64, numba.float32[:, ::1], numba.float64
kernel = numba.njit((*head, *tags), error_model="numpy")(kernels.update.py_func)
print(kernel.inspect_asm(kernel.signatures[0]))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for another x86 CPU")
def test_the_cpu_kernel_uses_avx_512_where_there_is_any():
    """The kernel is only compiled, so this CPU need not have those instructions."""
    target = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": ""}
    command, root = [sys.executable, "-c", _PRINT_ASSEMBLY], Path(__file__).parents[2]
    assembly = subprocess.check_output(command, cwd=root, env=os.environ | target, text=True)
    assert set(re.findall(r"v(?:sqrtps|divps|cvttps2dq)\s.*%([xyz])mm", assembly)) == {"z"}
