"""A raw address must never outlive or outrun its tensor."""

import gc
import weakref

import pytest
import torch

from nemo_optim.kernels import table
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.interface import Batch
from tests.kernels.variants import apply
from tests.support.layouts import LAYOUTS, transposed
from tests.support.oracle import Oracle, step_both
from tests.support.targets import Target, assert_same, fill_grads, run, snapshot


def require_free_gpu_memory(gibibytes):
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def warmed_up(target, *shapes, dtype=torch.float32):
    params = target.params(*shapes, dtype=dtype)
    optimizer = target.adam(params, max_norm=1.0)
    oracle = Oracle(optimizer, 1.0)
    fill_grads(params)
    step_both(optimizer, oracle)
    return params, optimizer, oracle


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", ["weight", "grad", "exp_avg", "exp_avg_sq", "remainder", "step"])
def test_a_replaced_tensor_is_followed_and_the_old_one_left_alone(compiled, which, layout):
    (_, param), optimizer, oracle = warmed_up(compiled, 5, (6, 7), dtype=torch.bfloat16)
    holder = {"weight": param, "grad": param.grad, **optimizer.state[param]}[which]
    old, values = holder.data, holder.detach().clone()
    holder.data = layout(values)
    for _ in range(2):
        step_both(optimizer, oracle)
    assert_same(old, values)


def test_another_view_at_the_same_address(compiled):
    (param,), optimizer, oracle = warmed_up(compiled, (6, 6))
    for view in (param.grad.t(), param.grad[0].expand(6, 6), param.grad):
        param.grad = view
        step_both(optimizer, oracle)


def test_another_dtype_at_the_same_address(compiled):
    (param,), optimizer, oracle = warmed_up(compiled, 8)
    param.main_grad = param.grad.view(torch.bfloat16)[:8].normal_()
    step_both(optimizer, oracle)


@pytest.mark.parametrize("columns", [slice(1, 2050), slice(1, None, 3)])
@pytest.mark.parametrize("rows", [1, slice(1, 3)])
def test_the_neighbors_of_a_view_are_untouched(compiled, rows, columns):
    buffer = torch.ones(4, 2100, dtype=torch.bfloat16, device=compiled.device)
    param = torch.nn.Parameter(buffer[rows, columns])
    param.grad = torch.ones_like(param)
    compiled.adam([param], lr=0.5).step()
    expected = torch.ones_like(buffer)
    expected[rows, columns] = 0.5
    assert_same(buffer, expected)


@pytest.mark.parametrize("which", ["weight", "grad", "exp_avg_sq"])
@pytest.mark.parametrize("fault", ["shrunk", "freed"])
def test_a_tensor_that_no_longer_fits_is_refused_before_any_write(compiled, which, fault):
    (first, param), optimizer, _ = warmed_up(compiled, 5, 1000)
    before = first.detach().clone()
    holder = {"weight": param, "grad": param.grad, **optimizer.state[param]}[which]
    if fault == "shrunk":
        holder.data = holder.data[:10]
    else:
        holder.untyped_storage().resize_(0)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"parameter 1 of group 0.*(shape|freed)"):
            optimizer.step()
    assert_same(first.detach(), before)
    assert float(optimizer.state[first]["step"]) == 1


def test_parameters_that_share_memory_are_refused(compiled):
    buffer = torch.zeros(10, device=compiled.device)
    params = [torch.nn.Parameter(buffer[:6]), torch.nn.Parameter(buffer[5:])]
    fill_grads(params)
    with pytest.raises(ValueError, match=r"parameter 1 of group 0.*shares memory"):
        compiled.adam(params).step()
    assert buffer.count_nonzero() == 0


def test_the_table_keeps_no_gradient_alive(compiled):
    (param,), optimizer, _ = warmed_up(compiled, 100)
    reference = weakref.ref(param.grad)
    gc.disable()
    try:
        optimizer.zero_grad()
        assert reference() is None
    finally:
        gc.enable()


def test_a_dense_weight_in_another_order_needs_no_copy():
    weight = transposed(torch.zeros(4, 5))
    grad, exp_avg, exp_avg_sq = (torch.zeros_like(weight) for _ in range(3))
    batch = Batch([weight], [grad], [exp_avg], [exp_avg_sq], [weight], [torch.zeros(())], [0], [0])
    assert table.UpdateTable(weight.device, 8).refresh(batch).columns[0][0] is weight


def test_autograd_notices_the_write(target):
    (param,), optimizer, _ = warmed_up(target, 4)
    loss = (param * param).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_results_do_not_depend_on_the_thread_count():
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.manual_seed(0)
            params = Target("numba", "cpu").params(1_000_003, 70_000, 3, dtype=torch.bfloat16)
            torch.set_num_threads(threads)
            optimizer = Target("numba", "cpu").adam(params, max_norm=1.0)
            run(optimizer, params, range(2))
            total = Kernels("numba").measure([p.grad for p in params], [True] * 3, torch.ones(()))
            results.append([snapshot(optimizer), total])
    finally:
        torch.set_num_threads(before)
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize("value", [1.0, torch.inf])
def test_an_uncounted_gradient_adds_only_its_overflow(target, value):
    grads = [torch.full((9,), fill, device=target.device) for fill in (2.0, value)]
    total = Kernels(target.backend).measure(grads, [True, False], torch.ones((), device=target.device))
    assert float(total) == 36 if value == 1 else total.isnan()


def test_offsets_past_two_to_the_31(compiled, monkeypatch):
    """The tensors are whole, but only their last chunk is run, so the rest never takes up memory."""
    plan = table._Table._plan

    def last_chunk_only(self, *args):
        plan(self, *args)
        self.runs = [run._replace(first=run.end - 1) for run in self.runs]

    if compiled.device == "cuda":  # only a CPU leaves untouched pages unallocated
        require_free_gpu_memory(17)
    monkeypatch.setattr(table._Table, "_plan", last_chunk_only)
    tensors = [torch.empty(2**31 + 5, dtype=torch.bfloat16, device=compiled.device) for _ in range(4)]
    for tensor, value in zip(tensors, (1, 3, 0, 0), strict=True):
        tensor[-5:] = value
    step = torch.zeros((), device=compiled.device)
    apply(
        compiled.backend, Batch(*([t] for t in tensors), tensors[:1], [step], [0], [0]), lr=0.5, betas=(0, 0)
    )
    assert [tensor[-5:].tolist() for tensor in tensors] == [[value] * 5 for value in (0.5, 3, 3, 9)]


@pytest.mark.gpu
def test_a_whole_tensor_past_two_to_the_31():
    require_free_gpu_memory(30)
    param = torch.nn.Parameter(torch.ones(2**31 + 5, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.zeros_like(param)
    param.grad[0], param.grad[-1] = 3, 4
    optimizer = Target("triton", "cuda").adam([param], lr=0.5)
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == 5
    assert param[[0, 1, -2, -1]].tolist() == [0.5, 1, 1, 0.5]
