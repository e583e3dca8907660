"""The bit tricks, on every 16-bit pattern, through each backend's real update."""

import pytest
import torch

from tests.kernels.variants import VARIANTS, apply, everything, in_dtypes, name, one_row
from tests.support.targets import assert_same

PATTERNS = torch.arange(-(2**15), 2**15, dtype=torch.int32)
HALVES = [torch.float16, torch.bfloat16]


def every(dtype):
    return PATTERNS.short().view(dtype)


def step_to(target, values, dtype, master_dtype):
    """Make an update land exactly on `values`: from zero, with m = -value, v = 1 and both betas 1."""
    weight = torch.zeros(values.shape, dtype=dtype)
    master = None if master_dtype == dtype else weight.to(master_dtype)
    batch = one_row(
        target.device, weight, exp_avg=-values, exp_avg_sq=torch.ones(values.shape), master=master
    )
    hyperparams = torch.tensor([[1, 0, 0, -torch.inf, -torch.inf, 0, 0, 0]], dtype=torch.float64)
    apply(target.backend, batch, hyperparams=hyperparams)
    return batch.weights[0].cpu(), batch.masters[0].cpu()


def around_every_tie(dtype):
    """Each finite value, the point halfway to the next, and the fp32 numbers on either side of that."""
    values = every(dtype).double().nan_to_num(0, 0, 0).unique()
    beyond = 2 * values[-1] - values[-2]
    values = torch.cat([-beyond[None], values, beyond[None]])
    ties = ((values[1:] + values[:-1]) / 2).float()
    points = torch.cat([values[1:-1].float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    return points[points.abs() >= torch.finfo(torch.float32).tiny]  # a subnormal moment is flushed


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_weight_is_read_and_written_exactly(target, dtype):
    batch = apply(
        target.backend, one_row(target.device, every(dtype), master=torch.full((2**16,), 1e-3)), lr=0
    )
    assert_same(batch.weights[0], every(dtype))
    stale = every(dtype) != torch.tensor(1e-3).to(dtype)
    assert_same(batch.masters[0].cpu()[stale], every(dtype).float()[stale])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_gradient_is_read_exactly(target, dtype):
    batch = apply(
        target.backend, one_row(target.device, torch.zeros(2**16), every(dtype)), lr=0, betas=(0, 0)
    )
    wide = every(dtype).float()
    assert_same(batch.exp_avgs[0], torch.where(wide.abs() < torch.finfo(torch.float32).tiny, 0, wide))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_weights_round_as_torch_does(target, dtype):
    values = around_every_tie(dtype)
    weight, master = step_to(target, values, dtype, torch.float32)
    assert_same(master, values)
    assert_same(weight, values.to(dtype))


def test_the_remainder_split_is_exact_and_rounds_ties_away(target):
    every_low_half = (PATTERNS + 0x3FC08000).view(torch.float32)
    values = torch.cat([around_every_tie(torch.bfloat16), every_low_half, -every_low_half])
    weight, remainder = step_to(target, values, torch.bfloat16, torch.int16)
    assert_same(weight.view(torch.int16).int() * 65536 + remainder, values.view(torch.int32))
    is_tie = values.view(torch.int32) % 65536 == 32768
    assert_same(weight, torch.where(is_tie, values.nextafter(values * 2), values).bfloat16())


@pytest.mark.parametrize("remainder", [-32768, -1, 1, 32767])
def test_no_stale_remainder_moves_any_weight(target, remainder):
    weights = every(torch.bfloat16)
    batch = one_row(target.device, weights, master=torch.full((2**16,), remainder, dtype=torch.int16))
    assert_same(apply(target.backend, batch, lr=0).weights[0], weights)


def test_every_remainder_is_read_back(target):
    batch = one_row(
        target.device, torch.full((2**16,), -1.5, dtype=torch.bfloat16), master=every(torch.int16)
    )
    assert_same(apply(target.backend, batch, lr=0).masters[0], every(torch.int16))


@pytest.mark.parametrize("master_dtype", [torch.bfloat16, torch.float32, torch.int16], ids=str)
def test_no_nan_rounds_to_a_number(target, master_dtype):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000], dtype=torch.int32).view(torch.float32)
    assert step_to(target, nans, torch.bfloat16, master_dtype)[0].isnan().all()


@pytest.mark.parametrize("variant", VARIANTS, ids=name)
def test_every_variant_has_the_bits_of_the_reference(compiled, variant):
    weight_dtype, master_dtype, grad_dtype, *moment_dtypes = variant
    size = 2048 + 77
    exact = torch.randn(size) * 10.0 ** torch.randint(-6, 3, (size,))
    masters = {weight_dtype: None, torch.int16: torch.randint(-32768, 32768, (size,)).short()}
    tensors = (
        exact.to(weight_dtype),
        torch.randn(size).to(grad_dtype),
        torch.randn(size),
        torch.rand(size),
        masters.get(master_dtype, exact),
    )
    ours, reference = (
        in_dtypes(one_row(device, *tensors, offset=2**32 - 100), *moment_dtypes)
        for device in (compiled.device, "cpu")
    )
    for _ in range(2):
        apply(compiled.backend, ours, lr=0.01, weight_decay=0.1, factor=0.3)
        apply("torch", reference, lr=0.01, weight_decay=0.1, factor=0.3)
    assert_same(everything(ours), everything(reference))


def test_bf16_moments_decay_on_average_at_a_beta_of_0_999(target):
    ones = torch.ones(2048, dtype=torch.bfloat16)
    batch = one_row(target.device, torch.zeros(2048), exp_avg=-ones, exp_avg_sq=ones)
    for _ in range(50):
        apply(target.backend, batch, lr=0, betas=(0.999, 0.999))
    assert float(batch.exp_avg_sqs[0].float().mean()) == pytest.approx(0.999**50, abs=1e-3)
    assert float(batch.exp_avgs[0].float().mean()) == pytest.approx(-(0.999**50), abs=1e-3)
