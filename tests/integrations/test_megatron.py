"""Steps under megatron-core's real DDP, against its own optimizer and against a float64 oracle."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer.grad_scaler import DynamicGradScaler
from megatron.core.timers import Timers

from nemo_optim.integrations.megatron import get_megatron_optimizer
from tests.integrations.megatron_support import Case, Job, Oracle, assert_same, on_cpu, stock, values
from tests.support.oracle import master_of

BOTH = pytest.mark.parametrize("sharded", [False, True], ids=["unsharded", "sharded"])
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 100}
EXPERTS = ("tied", "norm", "column", "router", "expert")


@on_cpu
def compare_with_stock(case):
    runs = []
    for job in (lambda: Job(case), lambda: Job(case, stock)):
        job = job()
        results = [job.step(step) for step in range(4)]
        runs.append((job.weights(), [(taken, float(norm), int(zeros)) for taken, norm, zeros in results]))
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-7)
    assert all(norm > case.config.get("clip_grad", 1) for _, norm, _ in runs[0][1])


@BOTH
@pytest.mark.parametrize("layout", [{}, {"tensor": 2}, {"experts": 2, "kinds": EXPERTS}], ids=str)
def test_fp32_weights_norms_and_zeros_match_stock(ranks, sharded, layout):
    config = {"log_num_zeros_in_grad": True, "clip_grad": 0.5}
    ranks.run(2, compare_with_stock, Case("fp32", sharded, config=config, **layout))


@on_cpu
def use_different_layers(sharded):
    """Each rank leaves out a layer that the other uses, and neither uses the router."""
    weights = []
    for build in (get_megatron_optimizer, stock):
        job = Job(Case("fp32", sharded, kinds=("norm", "column", "router")), build)
        for name in ("router_0_0_0", ("norm_0_0_0", "column_0_0_0")[job.rank]):
            job.layers[name].forward = lambda gradient: 0
        assert all(job.step(step)[0] for step in range(2))
        weights.append(job.weights())
    torch.testing.assert_close(*weights, rtol=1e-5, atol=1e-7)


@BOTH
def test_layers_that_some_or_all_ranks_leave_unused_match_stock(ranks, sharded):
    ranks.run(2, use_different_layers, sharded)


@on_cpu
def follow_oracle(case, overflowing):
    """Five steps, of which the second and the third have an inf on the last rank only."""
    case.config |= {"log_num_zeros_in_grad": True}
    job, scales = Job(case), []
    oracle = Oracle(job)
    for step in range(5):
        overflows = step in (1, 2)
        job.backward(step, (dist.get_world_size() - 1, overflowing) if overflows else None)
        oracle.check_forward()
        if overflows:
            assert job.optimizer.step() == (False, None, None)
        else:
            norm, zeros = oracle.step(step)
            assert job.optimizer.get_grad_norm() == pytest.approx(norm, rel=2e-6)
            assert job.optimizer.step() == (True, pytest.approx(norm, rel=2e-6), zeros)
        oracle.check_state()
        scales.append(job.optimizer.get_loss_scale().item())
    assert all(group["step"] == 3 for group in job.optimizer.param_groups)
    constant = case.config.get("loss_scale", 1)
    assert scales == ([1024, 1024, 512, 512, 512] if case.dtype == "fp16" else [constant] * 5)


@BOTH
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_masters_moments_and_norms_match_the_oracle_through_an_overflow_on_one_rank(ranks, dtype, sharded):
    ranks.run(2, follow_oracle, Case(dtype, sharded), "column")


@BOTH
@pytest.mark.parametrize(
    ("size", "layout", "overflowing"),
    [
        (2, {"tensor": 2}, "norm"),  # a replica that this rank does not count
        (2, {"pipeline": 2, "chunks": 2}, "tied"),
        (2, {"pipeline": 2, "frozen_stage": 0, "kinds": ("norm", "column")}, "norm"),
        (2, {"experts": 2, "kinds": EXPERTS}, "expert"),
        (2, {"experts": 2, "kinds": ("expert",)}, "expert"),
        (2, {"tensor": 2, "experts": 2, "expert_tensor": 1, "kinds": EXPERTS}, "expert"),
        (2, {"kinds": ("norm",)}, "norm"),  # Rank 1's slice is only padding.
        (4, {"tensor": 2}, "column"),
        (4, {"pipeline": 2, "experts": 2, "kinds": EXPERTS}, "expert"),
    ],
    ids=str,
)
def test_every_parallel_axis_has_one_norm_and_one_skip(ranks, size, layout, overflowing, sharded):
    ranks.run(size, follow_oracle, Case("fp16", sharded, **layout), overflowing)


@pytest.mark.parametrize(
    "case",
    [
        Case(ddp=OVERLAP),
        Case(sharded=False, ddp={"overlap_grad_reduce": True, "bucket_size": 100}),
        Case(ddp={"grad_reduce_in_fp32": False}, config={"use_precision_aware_optimizer": True}),
        Case(config={"loss_scale": 64.0, "store_param_remainders": False}),
        Case(config={"decoupled_weight_decay": False, "adam_beta1": 0.5, "adam_eps": 1e-3, "clip_grad": 0.0}),
        Case(
            "fp16", config={"clip_grad": 2.0}
        ),  # The scaled norm is above the limit, but the true one is not.
        *(
            Case(
                chunks=2,
                ddp=OVERLAP,
                config={"overlap_param_gather": True, "overlap_param_gather_with_optimizer_step": True},
                **layout,
            )
            for layout in ({}, {"kinds": EXPERTS})
        ),
    ],
    ids=str,
)
def test_settings_and_overlapped_communication(ranks, case):
    ranks.run(2, follow_oracle, case, "column")


@on_cpu
def skip_the_first_steps():
    """Megatron's loop turns on the hooks that wait for a gather only after a step has been taken."""
    config = {"overlap_param_gather": True, "overlap_param_gather_with_optimizer_step": True}
    job = Job(Case("fp16", chunks=2, ddp=OVERLAP, config=config))
    oracle = Oracle(job)
    for chunk in job.chunks:
        chunk.disable_forward_pre_hook(param_sync=False)
    assert [job.step(0, overflow)[0] for overflow in ((0, "norm"), (1, "norm"), None)] == [False, False, True]
    oracle.step(0)
    for chunk in job.chunks:
        chunk.enable_forward_pre_hook()
    job.backward(1)
    oracle.check_forward()


def test_a_skipped_step_starts_no_overlapped_gather(ranks):
    ranks.run(2, skip_the_first_steps)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "case", [Case("fp16", pipeline=2, frozen_stage=0, kinds=("norm",)), Case(kinds=("tied",))], ids=str
)
def test_on_the_simulated_device(ranks, case):
    ranks.run_on_simulated_cuda(2, follow_oracle, case, case.kinds[0])


@on_cpu
def scale_like_megatron(sharded):
    config = {"hysteresis": 3, "loss_scale_window": 2, "min_loss_scale": 256, "initial_loss_scale": 512}
    job = Job(Case("fp16", sharded, kinds=("norm", "expert"), experts=2, config=config))
    expected, scales = DynamicGradScaler(512, 256, 2.0, 0.5, 2, 3), set()
    for step, overflows in enumerate([1, 0, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1]):
        assert job.step(step, (1, "expert") if overflows else None)[0] == (not overflows)
        expected.update(overflows)
        assert all(part.get_loss_scale() == expected.scale for part in job.optimizer.chained_optimizers)
        scales.add(expected.scale.item())
    assert scales == {256, 512, 1024}


@BOTH
def test_the_loss_scale_follows_megatrons_settings_in_every_part(ranks, sharded):
    ranks.run(2, scale_like_megatron, sharded)


@on_cpu
def keep_overflowing():
    job = Job(Case())
    with pytest.warns(RuntimeWarning, match="10 steps in a row were skipped"):
        assert not any(job.step(step, (0, "norm"))[0] for step in range(10))


def test_a_run_of_skipped_steps_warns(ranks):
    ranks.run(1, keep_overflowing)


@on_cpu
def take_extreme_gradients():
    job = Job(Case("fp16", config={"loss_scale": 1.0}))
    job.gradient = lambda name, step: torch.full_like(values(name), 300.0 * step)
    assert job.step(0) == (True, 0, None)
    count = sum(layer.weight.numel() for layer in job.layers.values())
    assert job.step(1) == (True, pytest.approx(300 * math.sqrt(count)), None)
    assert all(weight.isfinite().all() for weight in job.weights().values())


def test_gradients_of_zero_and_of_300_in_fp16(ranks):
    ranks.run(2, take_extreme_gradients)


@on_cpu
def accumulate_small_steps(sharded):
    job = Job(Case(sharded=sharded, kinds=("norm",), config={"lr": 1e-4}))
    job.set_weights({"norm_0_0_0": torch.ones(7)})
    job.gradient = lambda name, step: torch.full((7,), 0.125)
    for step in range(100):
        job.step(step)
    ((_, _, weight, state),) = job.slices()
    torch.testing.assert_close(master_of(weight, state), torch.full((7,), 0.99), rtol=0, atol=1e-5)
    assert (weight < 1).all()


@BOTH
def test_steps_below_bf16s_resolution_add_up(ranks, sharded):
    ranks.run(1, accumulate_small_steps, sharded)


@on_cpu
def edit_weights(case, reloads):
    job = Job(case)
    job.step(0)
    edited = {name: values(name, "edited") + 1 for name in job.layers}
    job.set_weights(edited)
    edited = job.weights()
    if reloads:
        job.optimizer.reload_model_params()
        for _, _, weight, state in job.slices():
            assert_same(master_of(weight, state), weight.detach().float())
    for group in job.optimizer.param_groups:
        group["lr"] = 0.0
    job.step(1)
    assert_same(job.weights(), edited)


@BOTH
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("reloads", [False, True])
def test_the_next_step_starts_from_edited_weights(ranks, dtype, sharded, reloads):
    ranks.run(2, edit_weights, Case(dtype, sharded), reloads)


@on_cpu
def load_masters_from_fp32_weights():
    job = Job(Case())
    precise = {name: values(name) + 1e-4 for name in job.layers}
    job.set_weights(precise)
    job.optimizer.reload_model_params({"model": {f"{name}.weight": w for name, w in precise.items()}})
    for group in job.optimizer.param_groups:
        group["lr"] = 0.0
    job.step(0)
    for name, span, weight, state in job.slices():
        assert_same(master_of(weight, state), precise[name].view(-1)[span])
    with pytest.raises(ValueError, match="--load-main-params-from-ckpt"):
        Job(Case(sharded=False)).optimizer.reload_model_params({"model": {}})


def test_masters_load_from_a_more_precise_model_checkpoint(ranks):
    ranks.run(2, load_masters_from_fp32_weights)


@on_cpu
def clip_from_outside():
    job = Job(Case(config={"clip_grad": 0.0}))
    oracle = Oracle(job)
    job.backward(0)
    norms = [job.optimizer.clip_grad_norm(0.25) for _ in range(2)]
    job.optimizer.step()
    job.config.clip_grad = 0.25
    assert norms == [pytest.approx(oracle.step(0)[0])] * 2
    oracle.check_state()
    job.optimizer.clip_grad_norm(0.25)
    with pytest.raises(ValueError, match=r"0\.5.*0\.25"):
        job.optimizer.clip_grad_norm(0.5)


def test_a_requested_clip_is_applied_once_and_two_limits_are_refused(ranks):
    ranks.run(2, clip_from_outside)


@on_cpu
def skip_large_norms():
    job = Job(Case("fp16", config={"grad_norm_skip_threshold": 10.0, "hysteresis": 1}))
    assert job.step(0)[0]
    before = job.snapshot()
    job.config.grad_norm_skip_threshold = 0.1
    taken, norm, _ = job.step(1)
    assert not taken
    assert 0.1 < norm < 10
    assert_same(job.snapshot(), before)
    assert job.optimizer.param_groups[0]["step"] == 1


def test_a_norm_above_the_threshold_skips_the_step_and_keeps_the_scale(ranks):
    ranks.run(2, skip_large_norms)


@on_cpu
def measure_memory(case):
    job = Job(case)
    job.step(0)
    buffers = {
        t.untyped_storage().data_ptr() for c in job.chunks for p in c.parameters() for t in (p, p.main_grad)
    }
    for part in job.optimizer.chained_optimizers:
        found = part.optimizer.grads.collect()
        assert {tensor.untyped_storage().data_ptr() for tensor in found.params + found.tensors} <= buffers
        assert all(param.grad is None for param in found.params)
    held = sum(t.nbytes for *_, state in job.slices() for key, t in state.items() if key != "step")
    return held, sum(layer.weight.numel() for layer in job.layers.values())


@BOTH
def test_weights_and_gradients_are_stepped_in_place_with_10_bytes_of_state(ranks, sharded):
    (first, count), (second, _) = ranks.run(2, measure_memory, Case(sharded=sharded))
    assert first + second == 10 * count * (1 if sharded else 2)


@on_cpu
def measure_main_params():
    job = Job(Case(ddp=OVERLAP))
    job.step(0)
    shards = [p.main_param for c in job.chunks for p in c.parameters() if p.main_param is not None]
    total = sum(torch.norm(shard).square() for shard in shards)  # as --log-params-norm does
    dist.all_reduce(total)
    assert total.item() == pytest.approx(
        sum(w.double().square().sum().item() for w in job.weights().values())
    )
    job.chunks[0].config.qk_clip = True  # which would clip both the weight and a `main_param` that views it
    get_megatron_optimizer(job.config, job.chunks)
    assert not any(hasattr(param, "main_param") for param in job.chunks[0].parameters())


def test_the_slices_that_megatron_measures_add_up_to_the_models_norm(ranks):
    ranks.run(2, measure_main_params)


@on_cpu
def offload_and_restore():
    job = Job(Case(kinds=("norm",)))
    oracle = Oracle(job)
    for step in range(2):
        job.optimizer.offload_to_cpu()
        assert all(w.is_cuda and not any(t.is_cuda for t in state.values()) for *_, w, state in job.slices())
        job.optimizer.restore_from_cpu()
        job.backward(step)
        oracle.check_forward()
        oracle.step(step)
        job.optimizer.step()
        oracle.check_state()


@pytest.mark.simulated
def test_offloading_moves_the_state_and_leaves_the_model(ranks):
    ranks.run_on_simulated_cuda(1, offload_and_restore)


@on_cpu
def unfreeze():
    job = Job(Case(pipeline=2, frozen_stage=0, kinds=("norm",)))
    for layer in job.layers.values():
        layer.weight.requires_grad_(True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        job.step(0), job.step(1)
    warned = sum("was unfrozen after" in str(warning.message) for warning in caught)
    assert warned == parallel_state.is_pipeline_first_stage()


def test_a_layer_that_is_unfrozen_later_warns_once(ranks):
    ranks.run(2, unfreeze)


@on_cpu
def time_a_step():
    timers = Timers(log_level=1, log_option="minmax")
    Job(Case(config={"timers": timers, "log_num_zeros_in_grad": True})).step(0)
    for name in ("optimizer-inner-step", "params-all-gather", "optimizer-count-zeros"):
        assert timers(name).elapsed() > 0


def test_megatrons_timers_see_the_step(ranks):
    ranks.run(1, time_a_step)
