"""What torch's own tools, and code written for AdamW, expect of an optimizer."""

import copy
import signal
import threading
from collections import defaultdict
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from nemo_optim import MegatronFusedAdam, MixedPrecisionOptimizer
from nemo_optim.kernels.cpu import backend as numba_backend
from nemo_optim.parallel import slices
from tests.support.oracle import Oracle, close
from tests.support.replicas import Job, assert_replicas_equal, backward, sharded, world
from tests.support.targets import CPU, assert_same, clones, snapshot

BUILDERS = {
    "fused": lambda params: MegatronFusedAdam(params, lr=1e-2),
    "sharded": sharded,
    "wrapped": lambda params: MixedPrecisionOptimizer(torch.optim.AdamW(params, lr=1e-2)),
}
every_kind = pytest.mark.parametrize("kind", BUILDERS)
both_adams = pytest.mark.parametrize("kind", ["fused", "sharded"])


def small_model(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(12, 12), torch.nn.Linear(12, 3)).to(dtype)


def train(optimizer, model, seeds):
    for seed in seeds:
        backward(list(model.parameters()), seed)
        optimizer.step()
        optimizer.zero_grad()


def save_with_torchs_helper(kind):
    models = small_model(), small_model()
    saving, plain = (BUILDERS[kind](model.parameters()) for model in models)
    for seed in range(12):
        backward(list(models[0].parameters()), seed)
        if seed == 0:  # between a backward pass and its step, too
            get_state_dict(models[0], saving)
        saving.step()
        saving.zero_grad()
        if seed % 4 == 3:
            get_state_dict(models[0], saving)
    train(plain, models[1], range(12))
    assert_same(snapshot(saving), snapshot(plain))
    return float(saving.state_dict()["state"][0]["step"])


@pytest.mark.parametrize(("kind", "size"), [("fused", 1), ("wrapped", 1), ("sharded", 1), ("sharded", 2)])
def test_saving_with_torchs_helper_changes_nothing(ranks, kind, size):
    assert ranks.run(size, save_with_torchs_helper, kind) == [12] * size


def resume_with_torchs_helper(kind, flatten, dtype):
    model, other = small_model(dtype), small_model(dtype)
    first, second = BUILDERS[kind](model.parameters()), BUILDERS[kind](other.parameters())
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    train(first, model, range(3))
    weights, state = copy.deepcopy(get_state_dict(model, first, options=options))
    set_state_dict(other, second, model_state_dict=weights, optim_state_dict=state, options=options)
    train(first, model, [3, 4])
    train(second, other, [3, 4])
    assert_same(snapshot(second), snapshot(first))


@pytest.mark.parametrize(("kind", "size"), [("fused", 1), ("wrapped", 1), ("sharded", 1), ("sharded", 2)])
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_resuming_with_torchs_helper_is_exact(ranks, kind, size, flatten, dtype):
    ranks.run(size, resume_with_torchs_helper, kind, flatten, dtype)


EDITS = {
    "clear": lambda optimizer, param: optimizer.state.clear(),
    "replace": lambda optimizer, param: setattr(optimizer, "state", defaultdict(dict)),
    "delete": lambda optimizer, param: optimizer.state.__delitem__(param),
    "pop": lambda optimizer, param: optimizer.state.pop(param),
    "empty": lambda optimizer, param: optimizer.state.__setitem__(param, {}),
    "assign": lambda optimizer, param: optimizer.state[param].update(exp_avg=torch.ones_like(param)),
    "count": lambda optimizer, param: optimizer.state[param].update(step=torch.tensor(7.0)),
    "zero": lambda optimizer, param: [
        value.zero_()
        for entry in optimizer.state.values()
        for value in entry.values()
        if torch.is_tensor(value)
    ],
    "halve": lambda optimizer, param: optimizer.state[param]["exp_avg"].data.mul_(0.5),
    "reassign": lambda optimizer, param: setattr(optimizer, "state", defaultdict(dict, optimizer.state)),
    "move": lambda optimizer, param: [
        entry.update({key: value.to("cpu") for key, value in entry.items() if torch.is_tensor(value)})
        for entry in optimizer.state.values()
    ],
}


def edit_the_state(name):
    job = Job(CPU.params(150, 7)).run(range(2))
    assert list(job.optimizer.state) == job.params
    EDITS[name](job.optimizer, job.params[0])
    EDITS[name](job.oracle.adam, job.oracle.copies[job.params[0]])
    job.run([2])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_sharded_state_acts_as_in_adamw(ranks, size, name):
    ranks.run(size, edit_the_state, name)


def test_state_that_one_rank_holds_whole_is_live():
    job = Job(CPU.params((3, 4))).run([0])
    entry, expected = job.optimizer.state[job.params[0]], next(iter(job.oracle.adam.state.values()))
    close(entry["exp_avg"], expected["exp_avg"])
    entry["exp_avg"].zero_(), expected["exp_avg"].zero_()
    job.run([1])
    assert float(entry["step"]) == 2


def use_split_state():
    job = Job(CPU.params(150)).run([0])
    entry = job.optimizer.state[job.params[0]]
    assert {key: value.shape for key, value in entry.items()} == {
        "step": (),
        "exp_avg": (150,),
        "exp_avg_sq": (150,),
    }
    assert entry["exp_avg"].device == job.params[0].device
    for use in (lambda: entry["exp_avg"].norm(), lambda: float(entry["step"]), lambda: entry["step"] == 1):
        with pytest.raises(RuntimeError, match="state_dict"):
            use()
    with pytest.raises(ValueError, match="shape"):
        entry["exp_avg"] = torch.zeros(75)
    job.run([1])


def test_state_that_is_split_is_refused_with_the_fix(ranks):
    ranks.run(2, use_split_state)


def put_back_the_view(optimizer, old, new):
    saved, optimizer.state = optimizer.state, defaultdict(dict)
    optimizer.state = saved


def put_back_the_entries(optimizer, old, new):
    saved = dict(optimizer.state)
    optimizer.state.clear()
    optimizer.state.update(saved)


def hand_over_to_a_new_parameter(optimizer, old, new):
    optimizer.param_groups[0]["params"][0] = new
    optimizer.state[new] = optimizer.state.pop(old)


def copy_the_state(optimizer, old, new):
    copy.deepcopy(optimizer.state)


@pytest.mark.parametrize("size", [150, 7], ids=["in two buckets", "in one"])
@pytest.mark.parametrize(
    "edit", [put_back_the_view, put_back_the_entries, hand_over_to_a_new_parameter, copy_the_state]
)
def test_an_edit_that_sharded_state_cannot_follow_is_refused(edit, size):
    job = Job(CPU.params(size)).run([0])
    with pytest.raises((ValueError, TypeError), match="load_state_dict"):
        edit(job.optimizer, *job.params, *CPU.params(size))


@pytest.mark.parametrize("name", ["clear", "zero"])
def test_resetting_the_wrapped_optimizers_state_keeps_the_masters(name):
    param = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    optimizer = MixedPrecisionOptimizer(torch.optim.SGD([param], lr=1e-3, momentum=0.9))
    for _ in range(50):
        param.grad = torch.ones_like(param)
        optimizer.step()
        EDITS[name](optimizer, param)
    close(optimizer.state_dict()["state"][0]["master"], torch.full((4,), 0.95))


def reach_only_a_new_parameter_on_one_rank():
    job = Job(params := CPU.params(150, 40), max_norm=1.0).run([0])
    old = params[1]
    job.optimizer.param_groups[0]["params"][1] = params[1] = CPU.params(40)[0]
    old.data = old.data.half()  # It has left, so this is no business of the optimizer's.
    grads = backward(params, 1, uses=lambda rank, index: rank == index)
    job.optimizer.step()
    close(job.optimizer.last_step.grad_norm, torch.cat(list(grads.values())).norm())


def test_a_rank_may_use_only_a_parameter_that_has_just_replaced_another(ranks):
    ranks.run(2, reach_only_a_new_parameter_on_one_rank)


def change_the_parameters(replace):
    params, new = CPU.params(150, 40, 9), CPU.params(40)
    optimizer = sharded(params, max_norm=1.0)
    oracle = Oracle(optimizer, 1.0)
    for seed in range(4):
        if seed == 2:
            old, before = params[1], params[1].detach().clone()
            optimizer.param_groups[0]["params"][1:2] = params[1:2] = new * replace
            del oracle.copies[old]
            oracle.copies = {p: oracle.copies.get(p, p.detach().double()) for p in params}
            oracle.adam.param_groups[0]["params"] = list(oracle.copies.values())
        grads = backward(params + [old] * (seed >= 2) if seed >= 2 else params, seed)
        oracle.step(gradient=grads.get)
        optimizer.step()
        optimizer.zero_grad()
        oracle.check()
    assert_replicas_equal(params)
    assert_same(old.detach(), before)
    assert old.grad is not None, "its gradient is no longer ours to take"
    with pytest.raises(ValueError, match="full state"):
        optimizer.state_dict(gather_on_root=False)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("replace", [True, False])
def test_a_parameter_is_replaced_or_removed(ranks, size, replace):
    ranks.run(size, change_the_parameters, replace)


def run_out_of_memory(where):
    job = Job(CPU.params(150, 150), overlap_grad_sync=False).run([0])
    grads, calls = backward(job.params, 1), iter(range(99))

    def fail_the_second(*args):
        if next(calls) == 1:
            raise torch.OutOfMemoryError
        return start(*args)

    start = slices.start_reduce
    failures = {
        "reduction": patch.object(slices, "start_reduce", fail_the_second),
        "norm": patch.object(numba_backend.NumbaBackend, "measure", side_effect=torch.OutOfMemoryError),
    }
    with failures[where], pytest.raises(torch.OutOfMemoryError):
        job.optimizer.step()
    if where == "reduction":
        with pytest.raises(RuntimeError, match="zero_grad"):
            job.optimizer.step()
        job.optimizer.zero_grad()
        grads = backward(job.params, 1)
    job.step(grads)


@pytest.mark.parametrize("where", ["reduction", "norm"])
def test_a_step_that_ran_out_of_memory_is_whole_or_refused(ranks, where):
    ranks.run(2, run_out_of_memory, where)


def compile_the_backward_pass():
    models = small_model(torch.float32), small_model(torch.float32)
    optimizers = [sharded(model.parameters(), process_group=dist.new_group()) for model in models]
    for model, optimizer, compiled in zip(models, optimizers, (True, False), strict=True):

        def run(inputs, model=model):
            model(inputs).square().sum().backward()

        run = torch.compile(run, backend="eager") if compiled else run
        for seed in range(3):
            run(torch.full((12,), float(seed + dist.get_rank())))
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*map(snapshot, optimizers))


def test_a_compiled_function_may_hold_the_backward_pass(ranks):
    ranks.run(2, compile_the_backward_pass)


def unfreeze_after_zero_grad():
    params = CPU.params(50, 60)
    params[1].requires_grad_(False)
    job = Job(params).run([0])
    params[1].requires_grad_()
    first, second = (backward(params, seed, uses=lambda rank, index: rank == index) for seed in (1, 2))
    job.step({param: first[param] + second[param] for param in params})


def test_ranks_use_different_parameters_of_which_one_was_just_unfrozen(ranks):
    ranks.run(2, unfreeze_after_zero_grad)


@every_kind
def test_whatever_else_is_in_the_state_is_saved_and_loaded(kind):
    model, other = small_model(), small_model()
    first, second = BUILDERS[kind](model.named_parameters()), BUILDERS[kind](other.parameters())
    train(first, model, [0])
    first.state["tokens"] = 7
    first.state[model[0].bias]["average"] = torch.arange(12.0)
    second.load_state_dict(first.state_dict())
    train(second, other, [1])
    assert second.state["tokens"] == second.state_dict()["state"]["tokens"] == 7
    assert_same(second.state[other[0].bias]["average"], torch.arange(12.0))
    assert second.param_groups[0]["param_names"] == [name for name, _ in model.named_parameters()]
    other[0].bias.grad = torch.ones_like(other[0].bias).to_sparse()
    with pytest.raises(ValueError, match=r"'0\.bias': its gradient is sparse"):
        second.step()


def materialize_later(kind, how):
    torch.manual_seed(world()[0])
    model = torch.nn.LazyLinear(3) if how == "lazy" else torch.nn.Linear(12, 3, device="meta")
    optimizer = BUILDERS[kind](model.parameters())
    for param in model.parameters() if how == "swap" else ():
        torch.utils.swap_tensors(param, torch.nn.Parameter(torch.randn(param.shape)))
    for _ in range(2):
        model(torch.ones(12)).sum().backward()
        before = clones(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
    assert_replicas_equal(model.parameters())
    close(optimizer.last_step.grad_norm, torch.tensor(39.0).sqrt())
    torch.testing.assert_close(model.bias, before[1] - 1e-2, atol=3e-4, rtol=0)


@pytest.mark.parametrize(("kind", "size"), [("fused", 1), ("wrapped", 1), ("sharded", 2)])
@pytest.mark.parametrize("how", ["lazy", "swap"])
def test_parameters_may_get_their_storage_after_the_optimizer_is_built(ranks, kind, size, how):
    ranks.run(size, materialize_later, kind, how)


@every_kind
def test_parameters_that_to_empty_has_replaced_are_named(kind):
    model = torch.nn.Linear(12, 3, device="meta")
    optimizer = BUILDERS[kind](model.parameters())
    model.to_empty(device="cpu")(torch.ones(12)).sum().backward()
    with pytest.raises(ValueError, match=r"meta device.*build the optimizer after"):
        optimizer.step()


@every_kind
def test_steps_from_two_threads_take_turns(kind):
    params = CPU.params(*range(1, 300))
    optimizer = BUILDERS[kind](params)

    def work(count):
        for _ in range(10):
            for param in params[:count]:
                param.grad = torch.ones_like(param)
            optimizer.step()

    threads = [threading.Thread(target=work, args=(count,)) for count in (100, 299)]
    with patch("warnings.warn"):
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert float(optimizer.state_dict()["state"][0]["step"]) == 20


@both_adams
def test_ctrl_c_waits_for_the_update(kind):
    params = CPU.params(40, 9)
    optimizer = BUILDERS[kind](params)
    oracle, decide = Oracle(optimizer), numba_backend.kernels.decide
    oracle.step(gradient=backward(params, 0).get)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            patch.object(numba_backend.kernels, "decide", lambda *a: (decide(*a), signal.raise_signal(2))),
            pytest.raises(KeyboardInterrupt),
        ):
            optimizer.step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    oracle.check()


@both_adams
def test_state_that_changes_the_kind_of_weight_decay_says_so(kind):
    params = CPU.params(4)
    theirs = torch.optim.Adam(clones(params), weight_decay=0.1)
    with pytest.warns(UserWarning, match="adam_w_mode=False"):
        BUILDERS[kind](params).load_state_dict(theirs.state_dict())
