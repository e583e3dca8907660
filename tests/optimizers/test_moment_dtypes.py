"""bf16 and 8-bit moments in both Adams: what they cost, how they train, and how they are saved."""

import copy
import io
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import state_dict as helpers

from nemo_optim import DistributedFusedAdam, GradScaler, MegatronFusedAdam, MixedPrecisionOptimizer
from nemo_optim.optimizers.moments import widened
from scripts.recipes import storage_bytes
from tests.support.oracle import master_of
from tests.support.replicas import assert_replicas_equal, backward, sharded, world
from tests.support.targets import CPU, assert_same, clones, fill_grads, run, snapshot

BF16 = torch.bfloat16
FIXTURE = Path(__file__).parents[1] / "fixtures/format2/state_dicts.pt"
ADAMS = {
    "fused": lambda params, **options: MegatronFusedAdam(params, **{"lr": 1e-2} | options),
    "sharded": sharded,
}
FORMATS = {
    "bf16": {"dtype": "bf16"},
    "uint8": {"dtype": torch.uint8},
    "mixed": {"exp_avg_dtype": "torch.bfloat16", "exp_avg_sq_dtype": "uint8"},
}
both_adams = pytest.mark.parametrize("adam", ADAMS.values(), ids=ADAMS)
narrow = pytest.mark.parametrize("dtype", ["bf16", "uint8"])
every_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


def model(seed=0, dtype=BF16):
    torch.manual_seed(seed)
    return CPU.params((13, 11), (), 5, (3, 64), 0, 333, dtype=dtype)


def train(optimizer, params, seeds):
    for seed in seeds:
        backward(params, seed)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def moments(optimizer):
    state = optimizer.state_dict()["state"]
    return {i: [widened(state[i])[key] for key in ("exp_avg", "exp_avg_sq")] for i in sorted(state)}


@pytest.mark.parametrize(("dtype", "expected"), [("fp32", 14), ("bf16", 10), ("uint8", 8.25)])
def test_bytes_per_parameter_and_the_size_of_a_file(dtype, expected):
    (param,) = CPU.params((256, 1024), dtype=BF16)
    run(optimizer := CPU.adam([param], dtype=dtype), [param], [0])
    held = storage_bytes([param, param.grad, *optimizer.state[param].values()])
    assert held / param.numel() == pytest.approx(expected, abs=1e-3)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() / param.numel() == pytest.approx(expected - 4, abs=0.02)


@every_format
def test_moments_norms_and_weights_follow_a_float64_adamw(target, options):
    params = target.params((40, 50), 77, dtype=BF16)
    exact = [param.detach().to("cpu", torch.float64).requires_grad_() for param in params]
    start, settings = clones(exact), {"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.1}
    ours, oracle = (
        target.adam(params, max_norm=1.0, **settings, **options),
        torch.optim.AdamW(exact, **settings),
    )
    scaler = GradScaler(target.device, init_scale=1024)
    for seed in range(8):
        fill_grads(params, scale=1024, seed=seed)
        for param, twin in zip(params, exact, strict=True):
            twin.grad = param.grad.to(twin) / 1024
        norm = torch.nn.utils.clip_grad_norm_(exact, 1.0)
        oracle.step()
        scaler.step(ours)
        scaler.update()
        assert float(ours.last_step.grad_norm) == pytest.approx(float(norm), rel=1e-5)
    for param, twin, first in zip(params, exact, start, strict=True):
        state = {key: value.cpu() for key, value in ours.state[param].items()}
        pairs = [(widened(state)[key], oracle.state[twin][key]) for key in ("exp_avg", "exp_avg_sq")]
        pairs.append((master_of(param.detach().cpu(), state) - first, twin - first))
        assert all((actual - expected).norm() < 0.02 * expected.norm() for actual, expected in pairs)


def travel(dtype, gradient, steps, shape, **settings):
    param = torch.zeros(shape, requires_grad=True)
    optimizer = CPU.adam([param], lr=1e-3, dtype=dtype, **settings)
    torch.manual_seed(1)
    for step in range(steps):
        param.grad = gradient(step)
        optimizer.step()
    return param.detach(), optimizer


@narrow
@pytest.mark.parametrize("eps", [1e-8, 1e-15])
def test_gradients_of_1e_minus_11_move_weights_as_in_fp32(dtype, eps):
    ours, wide = (
        travel(d, lambda _: (1 + torch.randn(640)) * 1e-11, 100, 640, eps=eps)[0] for d in (dtype, "fp32")
    )
    assert (ours - wide).norm() < 0.02 * wide.norm()


@narrow
@pytest.mark.parametrize("width", [64, 24], ids=["whole blocks", "shared blocks"])
def test_rare_embedding_rows_move_as_in_fp32(dtype, width):
    periods = torch.tensor([1, 150, 1, 10**9] * 8)[:, None]

    def gradient(step):
        return torch.randn(32, width) * ((step + 1) % periods == 0)

    ours, wide = (travel(d, gradient, 400, (32, width))[0] for d in (dtype, "fp32"))
    assert not ours[3::4].any()
    ours, wide = ours[1::4].flatten(), wide[1::4].flatten()  # Rounding adds noise, but must add no bias.
    assert float(ours @ wide / (wide @ wide)) == pytest.approx(1, abs=0.03)
    assert torch.cosine_similarity(ours, wide, dim=0) > 0.98


def test_a_tiny_gradient_beside_a_huge_one_never_takes_a_huge_step():
    sizes = torch.where(torch.arange(640) % 32 == 0, 1.0, 1e-6)
    weights, optimizer = travel("uint8", lambda _: sizes * torch.randn(640), 200, 640)
    assert moments(optimizer)[0][1].all()
    assert weights.abs().max() < 200 * 1e-3 / 2


@narrow
def test_idle_moments_reach_zero(dtype):
    _, optimizer = travel(dtype, lambda step: torch.full((70,), float(step == 0)), 200, 70, betas=(0.5, 0.5))
    assert not any(moment.any() for moment in moments(optimizer)[0])


@narrow
def test_masters_stay_exact_and_follow_edits(dtype):
    param = torch.ones(100, dtype=BF16, requires_grad=True)
    param.grad, optimizer = torch.ones_like(param), CPU.adam([param], lr=1e-4, dtype=dtype)
    for _ in range(100):
        optimizer.step()
    torch.testing.assert_close(
        master_of(param.detach(), optimizer.state[param]),
        torch.full((100,), 0.99),
        atol=2e-4,
        rtol=0,
        check_dtype=False,
    )
    param.data.fill_(-3)
    optimizer.step()
    assert (param + 3).abs().max() < 0.02


@every_format
def test_an_overflow_changes_nothing(target, options):
    params = target.params(70, (3, 5), dtype=BF16)
    run(optimizer := target.adam(params, **options), params, [0])
    before, params[1].grad[0, 0] = snapshot(optimizer), torch.inf
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_same(snapshot(optimizer), before)


@every_format
def test_strides_and_late_parameters_change_no_bit(target, options):
    plain = target.params((2, 5, 3, 4), (9, 8), dtype=BF16)
    odd = [plain[0].detach().clone(memory_format=torch.channels_last), plain[1].detach().T.contiguous().T]
    odd, results = [tensor.requires_grad_() for tensor in odd], []
    for params in (plain, odd):
        run(optimizer := target.adam(params[:1], lr=0.1, **options), params, [0])
        optimizer.add_param_group({"params": params[1:]})
        run(optimizer, params, [1, 2])
        results.append(snapshot(optimizer))
    assert_same(*results)


def resume(adam, options, full):
    params, others = model(), model(seed=1)
    first, second = (
        train(adam(params, max_norm=1.0, **options), params, range(3)),
        adam(others, max_norm=1.0, **options),
    )
    saved = through_a_file(first.state_dict() if full else first.state_dict(False))
    assert saved["format_version"] == (1 if options == FORMATS["bf16"] else 2)
    train(second, others, [9])  # so that a capturable optimizer loads in place
    for other, param in zip(others, params, strict=True):
        other.data.copy_(param)
    with warnings.catch_warnings(action="error"):
        second.load_state_dict(saved)
    assert_same(snapshot(train(second, others, [3, 4])), snapshot(train(first, params, [3, 4])))


@both_adams
@every_format
@pytest.mark.parametrize("capturable", [False, True])
def test_a_resume_is_exact(adam, options, capturable):
    resume(partial(adam, capturable=capturable), options, full=True)


def shard_and_compare(options, layout):
    """Gradients are multiples of 1/8, whose means over two or four ranks are exact."""
    params, alone = model(), model()
    ours, theirs = sharded(params, **options, **layout), ADAMS["fused"](alone, **options)
    for seed in range(3):
        for param, grad in zip(alone, map(backward(params, seed).get, params), strict=True):
            param.grad = grad.to(param) if param.numel() else None
        ours.step()
        ours.zero_grad()
        theirs.step()
    assert_replicas_equal(params)
    assert_same(snapshot(ours), snapshot(theirs))
    resume(sharded, options, full=False)
    resume(sharded, options, full=True)


@every_format
@pytest.mark.parametrize(
    ("size", "layout"), [(1, {"offload_fraction": 1.0}), (2, {"offload_fraction": 0.5}), (4, {})], ids=str
)
def test_sharding_and_offload_change_no_bit(ranks, options, size, layout):
    ranks.run(size, shard_and_compare, options, layout)


def convert(adam, old, new):
    params = model()
    run(source := ADAMS["fused"](params, dtype=old), params, range(3))
    optimizer = adam(clones(params), dtype=new)
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.load_state_dict(through_a_file(source.state_dict()))
    exact = old == new or (old, new) == ("bf16", "fp32")
    assert ["at most one more rounding" in str(w.message) for w in caught] == [True] * (not exact)
    before = moments(source)
    for index, (m, v) in moments(optimizer).items():
        if m.numel():  # Half a step between two codes is the most that one rounding to nearest can lose.
            limits = (
                (0, 0)
                if exact or new == "fp32"
                else (1 / 256, 1 / 256)
                if new == "bf16"
                else (1 / 127, 1 / 256)
            )
            for got, had, limit in zip(
                (m, v.sqrt()), (before[index][0], before[index][1].sqrt()), limits, strict=True
            ):
                assert (got - had).abs().max() <= limit * had.abs().max() * 1.001
    train(optimizer, optimizer.param_groups[0]["params"], [3])
    assert not optimizer.last_step.skipped


@pytest.mark.parametrize("old", ["fp32", "bf16", "uint8"])
@pytest.mark.parametrize("new", ["fp32", "bf16", "uint8"])
def test_another_dtype_loads_with_at_most_one_rounding_and_says_so(ranks, old, new):
    convert(ADAMS["fused"], old, new)
    ranks.run(3, convert_sharded, old, new)


def convert_sharded(old, new):
    convert(sharded, old, new)


@both_adams
@narrow
def test_torchs_state_loads_and_training_goes_on(adam, dtype):
    params = model(dtype=torch.float32)
    theirs, others = train(torch.optim.AdamW(params, lr=1e-2), params, range(3)), clones(params)
    start, ours = clones(params), adam(others, dtype=dtype)
    with pytest.warns(UserWarning, match="at most one more rounding"):
        ours.load_state_dict(theirs.state_dict())
    train(theirs, params, [3])
    train(ours, others, [3])
    assert (others[-1] - params[-1]).norm() < 0.02 * (params[-1] - start[-1]).norm()


@both_adams
@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("exp_avg_codes", lambda t: t[:-1], "exp_avg_codes has shape"),
        ("exp_avg_codes", lambda t: t.float(), "cast"),
        ("exp_avg_sq_scales", lambda t: t.bfloat16(), "cast"),
        ("exp_avg_sq_scales", lambda t: t[:-1], "do not fit its codes"),
        ("exp_avg_scales", lambda t: None, "keys"),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(adam, key, damage, message):
    optimizer = adam(params := model(), dtype="uint8")
    saved = through_a_file(train(optimizer, params, [0]).state_dict())
    saved["state"][5][key] = damage(saved["state"][5][key])
    before = snapshot(train(optimizer, params, [1]))
    with pytest.raises(ValueError, match=f"parameter 5 .*{message}"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


@both_adams
@pytest.mark.parametrize("option", ["full_state_dict", "flatten_optimizer_state_dict"])
@pytest.mark.parametrize(("old", "new"), [("uint8", "fp32"), ("fp32", "uint8")])
def test_torchs_set_state_dict_never_drops_moments_of_another_dtype(adam, option, old, new):
    module, options = torch.nn.ParameterList(model()[:1]), helpers.StateDictOptions(**{option: True})
    source = train(ADAMS["fused"](module.parameters(), dtype=old, backend="torch"), list(module), [0])
    saved = helpers.get_optimizer_state_dict(module, source, options=options)
    optimizer = adam(list(module), dtype=new, backend="torch")
    with pytest.raises(ValueError, match="an optimizer with the saved dtype"):
        helpers.set_optimizer_state_dict(module, optimizer, saved, options=options)


def test_the_wrapper_refuses_8_bit_state():
    saved = train(ADAMS["fused"](params := model(), dtype="uint8"), params, [0]).state_dict()
    with pytest.raises(ValueError, match="8-bit moments"):
        MixedPrecisionOptimizer(torch.optim.AdamW(params)).load_state_dict(saved)


def test_values_that_are_assigned_to_8_bit_state_are_quantized():
    optimizer = train(ADAMS["fused"](params := model(), dtype="uint8", betas=(0.5, 0.5)), params, [0])
    optimizer.state[params[-1]]["exp_avg"] = torch.full((333,), 8.0)
    assert not {"exp_avg_codes", "exp_avg_scales"} & optimizer.state_dict()["state"][5].keys()
    fill_grads(params, scale=0)
    optimizer.step()
    assert "exp_avg" not in optimizer.state[params[-1]]
    assert (moments(optimizer)[5][0] == 4).all()


def look_at_sharded_state():
    optimizer = train(sharded(params := model(), dtype="uint8"), params, [0])
    entry, full = optimizer.state[params[-1]], optimizer.state_dict()["state"][5]
    assert {key: value.shape for key, value in entry.items()} == {k: v.shape for k, v in full.items()}
    entry["exp_avg_scales"] = full["exp_avg_scales"] * torch.arange(11)
    assert_same(
        optimizer.state_dict()["state"][5]["exp_avg_scales"], full["exp_avg_scales"] * torch.arange(11)
    )
    with pytest.raises(ValueError, match="another dtype"):
        entry["exp_avg"] = torch.zeros(333)


def test_sharded_8_bit_state_can_be_read_and_assigned(ranks):
    ranks.run(2, look_at_sharded_state)


def test_a_copy_keeps_the_format():
    optimizer = train(ADAMS["fused"](params := model(), dtype="uint8"), params, [0])
    twin = copy.deepcopy(optimizer)
    train(twin, twin.param_groups[0]["params"], [1])
    assert_same(snapshot(twin), snapshot(train(optimizer, params, [1])))


@pytest.mark.parametrize("adam", [MegatronFusedAdam, DistributedFusedAdam])
@pytest.mark.parametrize("keyword", ["dtype", "exp_avg_dtype", "exp_avg_sq_dtype"])
def test_fp16_means_bf16_and_other_dtypes_are_refused_by_name(adam, keyword):
    with pytest.warns(UserWarning, match=f"{keyword}=fp16") as caught:
        assert BF16 in adam(model(), **{keyword: torch.float16}).state_format
    assert caught[0].filename == __file__
    for value in (torch.int8, torch.float64, "fp8", 8):
        with pytest.raises(ValueError, match=f'{keyword} must be "fp32", "bf16" or "uint8"'):
            adam(model(), **{keyword: value})


def continue_from_format_2(kind):
    saved = torch.load(FIXTURE, weights_only=True)
    params = [torch.nn.Parameter(weight) for weight in saved["weights"]]
    optimizer = ADAMS["fused" if kind == "fused" else "sharded"](params, dtype="uint8")
    optimizer.load_state_dict(saved["shards"][world()[0]] if kind == "shards" else saved["optimizer"])
    assert_same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    for param, grad in zip(params, saved["grads"], strict=True):
        param.grad = grad if param.numel() else None
    optimizer.step()
    assert_same(snapshot(optimizer), saved["next"])


@pytest.mark.parametrize(("kind", "size"), [("fused", 1), ("sharded", 4), ("shards", 2)])
def test_format_2(ranks, kind, size):
    ranks.run(size, continue_from_format_2, kind)
