"""Muon's step on one rank, against torch's Muon and against float64."""

import math
import signal
from unittest.mock import patch

import pytest
import torch

from nemo_optim import AccumulatingGradScaler, DistributedMuon, GradScaler
from nemo_optim.optimizers import distributed_muon
from nemo_optim.optimizers.muon import newton_schulz, rule
from tests.support.muon import Job, MuonOracle, by_shape, mixed_params, muon
from tests.support.oracle import close, master_of
from tests.support.replicas import backward
from tests.support.targets import CPU, FLOATS, assert_same, clones, fill_grads, snapshot


def test_every_backend_follows_float64_through_a_clip_and_a_skip(target):
    params = [param for dtype in FLOATS for param in target.params((6, 20), (9, 4), 7, dtype=dtype)]
    job = Job(params, backend=target.backend, max_norm=1.0).run([0])
    before = snapshot(job.optimizer)
    job.step(backward(params, 1, scale=math.inf) | {params[0]: torch.full((6, 20), math.inf)})
    assert_same(snapshot(job.optimizer), before)
    job.run([2])
    assert job.optimizer.last_step.grad_norm > 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "weight_decay": 0.0},
        {"momentum": 0.0, "adjust_lr_fn": "original", "lr": torch.tensor(0.2)},
        {"adjust_lr_fn": None, "ns_steps": 2, "ns_coefficients": [1.5, -0.5, 0.0]},
        {"ns_steps": 0, "eps": 50.0, "adam_eps": 0.1, "betas": (0.5, 0.6)},
        {"store_param_remainders": False},
        {"grad_sync_dtype": "bf16"},
    ],
    ids=str,
)
def test_each_option_follows_float64(options):
    job = Job(mixed_params(torch.bfloat16), **options).run(range(3))
    matrices, others = job.optimizer.param_groups
    assert others["eps"] == options.get("adam_eps", 1e-8)
    for key in options.keys() & matrices.keys() - {"ns_coefficients"}:
        assert matrices[key] == options[key]


@pytest.mark.parametrize("shape", [(128, 512), (384, 96), (128, 128)])
def test_gradients_whose_singular_values_span_five_decades(shape):
    """As real ones do. The iteration multiplies the smallest, and their rounding errors, by up to 484."""
    job, rank = Job(CPU.params(shape), lr=1.0), min(shape)
    left, right = (torch.linalg.qr(torch.randn(side, rank)).Q for side in shape)
    job.params[0].grad = (left * torch.logspace(0, -5, rank)) @ right.T
    job.step_on_grads()


@pytest.mark.parametrize(
    ("shape", "sizes", "dim"),
    [((24, 10), [8, 8, 8], 0), ((24, 10), (4, 2, 2), 0), ((10, 24), [12, 12], 1), ((10, 24), (5, 1), 1)],
    ids=["stacked", "interleaved", "columns", "interleaved columns"],
)
def test_fused_matrices_are_orthogonalized_apart(shape, sizes, dim):
    params = CPU.params(shape, shape)
    Job(params, by_shape(params, split_sizes=sizes, split_dim=dim), adjust_lr_fn="original").run(range(2))


@pytest.mark.parametrize("ns_dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "original"}], ids=str)
def test_it_matches_torchs_muon_with_adamw_under_one_clip(ns_dtype, options):
    """The bound is the error of torch's bf16 iteration against float64. Ours in bf16 adds as much again."""
    params = CPU.params((16, 48), (16, 48), (48, 16), (24, 24), 30)
    start, copies = clones(params), clones(params)
    ours = DistributedMuon(by_shape(params), lr=0.02, max_norm=1.0, ns_dtype=ns_dtype, **options)
    theirs = torch.optim.Muon(copies[:4], lr=0.02, **{"adjust_lr_fn": "match_rms_adamw"} | options)
    adamw, oracle = torch.optim.AdamW(copies[4:], lr=0.02, weight_decay=0.1), MuonOracle(ours, 1.0)
    for seed in range(10):
        fill_grads(params, seed=seed), fill_grads(copies, seed=seed)
        norm = torch.nn.utils.clip_grad_norm_(copies, 1.0)
        oracle.step(), ours.step(), ours.zero_grad(), theirs.step(), adamw.step()
        close(ours.last_step.grad_norm, norm)
    for param, copy, first in zip(params[:4], copies, start, strict=False):
        close(ours.state[param]["momentum_buffer"], theirs.state[copy]["momentum_buffer"])
        with torch.no_grad():
            exact, moved = oracle.copies[param], (copy - first).norm()
            gap, allowed = (param - copy).norm() / moved, (copy - exact).norm() / moved
            print(f"{gap:.1e} from torch, which is {allowed:.1e} from float64")
            assert gap <= (1.01 if ns_dtype == "fp32" else 2) * allowed < 0.03
    close(params[4].detach(), copies[4].detach())


@pytest.mark.parametrize("native", [False, True])
def test_the_iteration_takes_the_dtype_that_is_fast_and_batches_equal_shapes(native):
    params = mixed_params()
    optimizer = muon(by_shape(params), ns_dtype=None)
    fill_grads(params)
    with (
        patch.object(distributed_muon, "has_native_bf16", lambda device: native),
        patch.object(rule, "orthogonalize", wraps=rule.orthogonalize) as spy,
    ):
        optimizer.step()
    batches = [call.args[0] for call in spy.call_args_list]
    assert sorted(batch.shape for batch in batches) == [(1, 8, 8), (1, 24, 5), (2, 6, 20)]
    assert {batch.dtype for batch in batches} == {torch.bfloat16 if native else torch.float32}


@pytest.mark.parametrize(("precision", "steps"), [("none", [3, 2]), ("bf16", [1] * 5)])
def test_steps_share_a_gram_matrix_only_in_full_fp32(precision, steps):
    torch.backends.mkldnn.matmul.fp32_precision = precision
    try:
        with patch.object(newton_schulz, "_iterate", wraps=newton_schulz._iterate) as spy:
            newton_schulz.orthogonalize(torch.randn(1, 4, 16), (1.5, -0.5, 0.0), 5, 1e-7)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert [call.args[2] for call in spy.call_args_list] == steps


def test_neither_a_full_batch_nor_autocast_changes_the_result(monkeypatch):
    monkeypatch.setattr(rule, "_HOST_BATCH", 250)
    job = Job(CPU.params(*[(6, 20)] * 5))
    job.step(backward(job.params, 0), torch.autocast("cpu")(job.optimizer.step))


def test_a_bf16_weight_keeps_updates_that_are_below_its_precision():
    param = torch.nn.Parameter(torch.ones(4, 4, dtype=torch.bfloat16))
    job = Job([param], lr=1e-4, weight_decay=0.0)
    for _ in range(100):
        param.grad = torch.eye(4, dtype=torch.bfloat16)
        job.optimizer.step(), job.optimizer.zero_grad()
    expected = 1 - 100 * 1e-4 * 0.4 * 0.7654  # five steps take a singular value of 0.5 there
    assert master_of(param, job.optimizer.state[param]).diag().tolist() == pytest.approx(
        [expected] * 4, abs=1e-5
    )
    assert param[0, 0] < 1


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_step_starts_from_edited_weights(dtype):
    job = Job(mixed_params(dtype), store_param_remainders=False).run([0])
    for param in job.params:
        param.data.copy_(param.data * 2 + 7)
    job.oracle.adopt_weights(job.params)
    job.run([1])


def test_frozen_unused_tiny_odd_and_late_parameters():
    params = [*CPU.params((5, 3), (5, 3), (1, 1), (1, 9), (0, 4)), torch.nn.Parameter(torch.randn(4, 7).T)]
    params[0].requires_grad_(False)
    job = Job(params, max_norm=1.0)
    job.step({})
    job.run([0], uses=lambda rank, index: index != 1)
    params[0].requires_grad_()
    params += (late := CPU.params((5, 3), (5, 3)))
    job.optimizer.add_param_group({"params": late[0], "use_muon": True, "momentum": 0.5})
    job.optimizer.add_param_group({"params": late[1], "use_muon": False})
    job.run([1, 2])


@pytest.mark.parametrize(("value", "options"), [(0.0, {"eps": 0.0}), (300.0, {})])
def test_zero_and_large_fp16_gradients_stay_finite(value, options):
    job = Job(CPU.params((8, 300), dtype=torch.float16), **options)
    job.params[0].grad = torch.full_like(job.params[0], value)
    job.optimizer.step()
    close(job.optimizer.last_step.grad_norm, torch.tensor(value * math.sqrt(2400)))
    assert job.params[0].isfinite().all()


def step_on_a_faded_momentum(value, **options):
    (param,) = CPU.params((8, 8))
    optimizer = Job([param], **options).run([0]).optimizer
    optimizer.state[param]["momentum_buffer"], param.grad = torch.full((8, 8), value), torch.zeros(8, 8)
    optimizer.step()
    return param, optimizer.state[param]["momentum_buffer"]


def test_a_momentum_whose_squares_underflow_does_not_diverge_without_eps():
    param, _ = step_on_a_faded_momentum(1e-24, eps=0.0)
    assert param.isfinite().all()


@pytest.mark.parametrize(("value", "kept"), [(-2e-38, True), (1.2e-38, False), (-1e-44, False)])
def test_a_subnormal_momentum_is_flushed_to_zero(value, kept):
    _, momentum = step_on_a_faded_momentum(value)
    assert bool(momentum.any()) == kept


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("max_norm", [1.0, 100.0])
def test_the_loss_scale_is_removed_once(unscale, max_norm):
    job, scaler = Job(mixed_params(torch.float16), max_norm=max_norm), GradScaler("cpu", 1024.0, hysteresis=1)

    def step():
        if unscale:
            scaler.unscale_(job.optimizer)
        scaler.step(job.optimizer)
        scaler.update()

    for seed, factor in enumerate([1, math.inf, 1]):
        grads = backward(job.params, seed, scale=scaler.scale(torch.tensor(float(factor))))
        job.step({param: grad * factor for param, grad in grads.items()}, step)
    assert scaler.get_scale() == 512


def test_the_accumulating_scaler_steps_once_on_what_follows_an_overflow():
    job, scaler = Job(mixed_params(torch.float16), max_norm=1.0), AccumulatingGradScaler("cpu", 1024.0)
    for seed, factor in enumerate([1, math.inf, 1]):
        grads = backward(job.params, seed, scale=scaler.scale(torch.tensor(float(factor))))
        assert not scaler.step(job.optimizer)
        scaler.update()
    last = backward(job.params, 3, scale=scaler.scale(torch.tensor(1.0)))
    with scaler.running_global_step():
        job.step({param: grads[param] + last[param] for param in last}, lambda: scaler.step(job.optimizer))


def test_four_backward_passes_equal_their_sum():
    job = Job(mixed_params(torch.bfloat16), max_norm=1.0)
    with job.optimizer.no_sync(greedy_grad_copy=True):
        passes = [backward(job.params, seed) for seed in range(3)]
    passes.append(backward(job.params, 3))
    job.step({param: sum(grads[param] for grads in passes) for param in job.params})


def test_ctrl_c_waits_for_all_matrices():
    job, real = Job(mixed_params()), rule.orthogonalize
    job.oracle.step(gradient=backward(job.params, 0).get)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            patch.object(rule, "orthogonalize", lambda *args: (signal.raise_signal(2), real(*args))[1]),
            pytest.raises(KeyboardInterrupt),
        ):
            job.optimizer.step()
    finally:
        signal.signal(signal.SIGINT, before)
    job.oracle.check()


def test_a_step_that_ran_out_of_memory_is_not_repeated():
    job = Job(mixed_params())
    backward(job.params, 0)
    with patch.object(rule, "orthogonalize", side_effect=MemoryError), pytest.raises(MemoryError):
        job.optimizer.step()
    with pytest.raises(RuntimeError, match="zero_grad"):
        job.optimizer.step()
