"""What training frameworks do to an optimizer: Transformer Engine's keywords, and torch's dummy step."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from nemo_optim import DistributedFusedAdam, GradScaler, MegatronFusedAdam, MixedPrecisionOptimizer
from tests.support.oracle import Oracle
from tests.support.targets import CPU, assert_same, clones, fill_grads, run, snapshot

DTYPE_KEYWORDS = ["master_weight_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"]
both_adams = pytest.mark.parametrize("adam", [MegatronFusedAdam, DistributedFusedAdam])


@both_adams
@pytest.mark.parametrize("fp32", [torch.float32, "torch.float32", "float32", "fp32"], ids=repr)
def test_transformer_engines_dtypes_are_taken_in_any_spelling(adam, fp32):
    params = CPU.params(4, dtype=torch.bfloat16)
    optimizer = adam(params, store_param_remainders=True, **dict.fromkeys(DTYPE_KEYWORDS, fp32))
    run(optimizer, params, [0])
    dtypes = {key: value.dtype for key, value in optimizer.state_dict()["state"][0].items()}
    assert dtypes == dict.fromkeys(["step", "exp_avg", "exp_avg_sq"], torch.float32) | {
        "remainder": torch.int16
    }


@both_adams
@pytest.mark.parametrize("dtype", [torch.float16, "torch.bfloat16", "uint8", "quarter"], ids=repr)
def test_another_dtype_of_master_is_refused_by_name(adam, dtype):
    with pytest.raises(ValueError, match="master_weight_dtype"):
        adam(CPU.params(4), master_weight_dtype=dtype)


def test_torchs_choice_of_implementation_is_accepted_and_changes_nothing():
    params = CPU.params(4)
    sides = [CPU.adam(clones(params), **options) for options in ({}, {"foreach": False, "fused": False})]
    for optimizer in sides:
        run(optimizer, optimizer.param_groups[0]["params"], [0])
    assert_same(*map(snapshot, sides))


def test_master_weight_dtype_means_nothing_without_masters():
    params = CPU.params(4, dtype=torch.bfloat16)
    run(optimizer := CPU.adam(params, master_weights=False, master_weight_dtype=torch.float16), params, [0])
    assert optimizer.state[params[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize("decoupled", [False, True])
def test_decoupled_grad_is_the_gradient_only_if_asked_for(decoupled):
    params = CPU.params(5, 3, dtype=torch.bfloat16)
    optimizer = CPU.adam(params, max_norm=1.0, use_decoupled_grad=decoupled)
    oracle, scaler = Oracle(optimizer, 1.0), GradScaler("cpu", 8.0)
    fill_grads(params)
    params[0].decoupled_grad = kept = torch.randn(5)
    oracle.step(8.0, lambda param: kept if decoupled and param is params[0] else param.grad)
    scaler.step(optimizer)
    oracle.check()
    optimizer.zero_grad(set_to_none=False)
    assert bool(kept.any()) != decoupled
    optimizer.zero_grad()
    assert (params[0].decoupled_grad is None) == decoupled


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_what_cannot_see_decoupled_grad_is_refused():
    with pytest.raises(ValueError, match="use_decoupled_grad=True needs MegatronFusedAdam"):
        DistributedFusedAdam(CPU.params(4), use_decoupled_grad=True)
    (param,), scaler = CPU.params(4), torch.amp.GradScaler("cpu")
    optimizer, param.decoupled_grad = CPU.adam([param], use_decoupled_grad=True), scaler.scale(torch.ones(4))
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="does not see decoupled_grad"):
        scaler.step(optimizer)


def wrapped(inner, **options):
    return lambda params: MixedPrecisionOptimizer(inner(params, lr=0.1, weight_decay=0.1, **options))


BUILDERS = {
    "fused": partial(MegatronFusedAdam, weight_decay=0.1, adam_w_mode=False),
    "capturable": partial(MegatronFusedAdam, capturable=True),
    "adam": wrapped(torch.optim.Adam),
    "adagrad": wrapped(torch.optim.Adagrad),
    "nadam": wrapped(torch.optim.NAdam),
    "sgd": wrapped(torch.optim.SGD, momentum=0.9, dampening=0.5),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_asking_a_new_optimizer_for_its_state_does_not_change_the_first_update(kind):
    first = torch.nn.Linear(3, 2).bfloat16()
    models = [first, copy.deepcopy(first), copy.deepcopy(first)]
    asked, loaded, untouched = optimizers = [BUILDERS[kind](model.parameters()) for model in models]
    state = get_optimizer_state_dict(models[0], asked)
    assert state["state"].keys() == {"weight", "bias"}
    assert all(entry.keys() & {"master", "remainder"} for entry in state["state"].values())
    assert not asked.last_step.skipped
    set_optimizer_state_dict(models[1], loaded, copy.deepcopy(state))
    for model, optimizer in zip(models, optimizers, strict=True):
        run(optimizer, list(model.parameters()), [0])
    assert_same([snapshot(asked), snapshot(loaded)], [snapshot(untouched)] * 2)


@pytest.mark.parametrize("kind", ["fused", "capturable", "adam"])
@pytest.mark.parametrize(("lr", "scale"), [(0.0, 1.0), (0.1, 0.0)])
def test_a_first_step_of_a_warmup_or_on_zero_gradients_counts(kind, lr, scale):
    optimizer = BUILDERS[kind](params := CPU.params(4))
    optimizer.param_groups[0]["lr"] = lr
    fill_grads(params, scale)
    optimizer.step()
    assert float(optimizer.state_dict()["state"][0]["step"]) == 1


def test_the_callers_learning_rate_tensor_is_still_read_after_the_dummy_step():
    model, lr = torch.nn.Linear(2, 2), torch.tensor(0.1)
    optimizer = MegatronFusedAdam(model.parameters(), lr=lr, capturable=True)
    get_optimizer_state_dict(model, optimizer)
    expected = model.bias.detach() - lr.fill_(0.5)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.bias.detach(), expected)
