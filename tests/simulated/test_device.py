"""The simulated CUDA device itself: it must catch the mistakes that it exists to catch."""

import copy
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from nemo_optim import MegatronFusedAdam
from tests.support.simulated_cuda import current, simulated_cuda
from tests.support.targets import Target, assert_same, fill_grads

pytestmark = pytest.mark.simulated
FIRST = torch.device("cuda", 0)


def on_device(*shape):
    return torch.ones(shape, device="cuda")


def on_host(*shape):
    return torch.ones(shape)


def pinned(*shape):
    return torch.ones(shape, pin_memory=True)


def saved_and_loaded(tensor, **options):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_results_stay_on_the_device_until_they_are_moved(cuda):
    tensor = torch.arange(4.0).cuda()
    derived = [
        tensor[1:],
        tensor * torch.tensor(2.0),
        tensor.half(),
        tensor.new_zeros(2),
        torch.rand_like(tensor),
    ]
    derived += [*torch._foreach_add([tensor], 1), copy.deepcopy(tensor), saved_and_loaded(tensor)]
    assert {(each.device, each.is_cuda, each.is_cpu) for each in derived} == {(FIRST, True, False)}
    moved = [
        tensor.cpu(),
        torch.zeros_like(tensor, device="cpu"),
        saved_and_loaded(tensor, map_location="cpu"),
    ]
    assert {each.device.type for each in moved} == {"cpu"}
    assert tensor.cpu().data_ptr() != tensor.data_ptr() == tensor.cuda().data_ptr()
    assert tensor.cpu().numpy().tolist() == [0, 1, 2, 3]


MISTAKES = {
    "add": (lambda: on_device(2) + on_host(2), "same device"),
    "cat": (lambda: torch.cat([on_device(2), on_host(2)]), "same device"),
    "from numpy": (lambda: on_device(2) * torch.from_numpy(on_host(2).numpy()), "same device"),
    "write a host scalar": (lambda: on_host().add_(on_device()), "same device"),
    "foreach": (lambda: torch._foreach_add_([on_device(2)] * 2, [on_device(2), on_host(2)]), "same device"),
    "module": (lambda: torch.nn.Linear(2, 2)(on_device(2)), "same device"),
    "device index": (lambda: on_host(2)[on_device(1).long()], "same device"),
    "gradient": (lambda: setattr(on_device(2), "grad", on_host(2)), "assign a gradient"),
    "numpy": (lambda: on_device(2).numpy(), "to numpy"),
    "pin": (lambda: on_device(2).pin_memory(), "can be pinned"),
    "generator": (lambda: on_device(2).normal_(generator=torch.Generator()), "device type for generator"),
    "ordinal": (lambda: on_host(2).to("cuda:1"), "invalid device ordinal"),
}


@pytest.mark.parametrize(("mistake", "message"), MISTAKES.values(), ids=MISTAKES)
def test_refuses_what_cuda_refuses(cuda, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


def test_the_rules_hold_in_hooks_and_in_threads(cuda):
    weight = on_device(2).requires_grad_()
    weight.register_hook(lambda grad: grad + on_host(2))
    with pytest.raises(RuntimeError, match="same device"):
        weight.sum().backward()
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="same device"):
        pool.submit(lambda: on_device(2) + on_host(2)).result()


def test_gradients_arrive_where_their_weights_are(cuda):
    table, scale = torch.nn.Embedding(4, 2).cuda(), on_host(2).requires_grad_()
    (table(torch.tensor([1, 1], device="cuda"))[:1] * scale.cuda()).sum().backward()
    assert (table.weight.grad.device, scale.grad.device.type) == (FIRST, "cpu")
    assert table.weight.grad.sum(1).tolist() == [0, 2, 0, 0]


def test_two_devices_are_kept_apart():
    with simulated_cuda(devices=2):
        with torch.cuda.device(1):
            second = on_device(2)
        assert (second.device, on_device(2).device) == (torch.device("cuda", 1), FIRST)
        with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
            on_device(2) + second


def test_the_device_draws_from_its_own_generator(cuda):
    torch.manual_seed(1)
    host_state = torch.get_rng_state()
    drawn = torch.dropout(on_device(64), 0.5, True), torch.randn(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), host_state)
    assert_same(drawn, (torch.dropout(on_host(64), 0.5, True), torch.randn(4)))


SYNCS = {
    "item": (lambda tensor: tensor[0].item(), 1),
    "bool": (lambda tensor: bool(tensor.any()), 1),
    "tolist": (lambda tensor: tensor.tolist(), 1),
    "mask": (lambda tensor: tensor[tensor > 0], 1),
    "download": (lambda tensor: tensor.cpu(), 1),
    "upload": (lambda tensor: torch.tensor([1.0], device="cuda"), 1),
    "pageable": (lambda tensor: on_host(2).copy_(tensor, non_blocking=True), 1),
    "large pageable upload": (lambda tensor: on_host(1 << 15).cuda(non_blocking=True), 1),
    "small pageable upload": (lambda tensor: on_host(2).cuda(non_blocking=True), 0),
    "pinned but blocking": (lambda tensor: tensor.copy_(pinned(2)), 1),
    "synchronize": (lambda tensor: torch.cuda.synchronize(), 1),
    "event": (lambda tensor: torch.cuda.current_stream().record_event().synchronize(), 1),
    "pinned download": (lambda tensor: pinned(2).copy_(tensor, non_blocking=True), 0),
    "pinned upload": (lambda tensor: pinned(2).cuda(non_blocking=True), 0),
    "masked fill": (lambda tensor: tensor.__setitem__(tensor > 0, 0.0), 0),
    "arithmetic": (lambda tensor: (tensor * 2).sum(), 0),
    "host read": (lambda tensor: on_host().item(), 0),
}


@pytest.mark.parametrize(("action", "expected"), SYNCS.values(), ids=SYNCS)
def test_counts_host_synchronizations(cuda, action, expected):
    tensor = on_device(2)
    with cuda.count_syncs() as syncs:
        action(tensor)
    assert syncs.total() == expected


def test_a_host_read_planted_in_the_step_is_found_by_its_line(cuda):
    params = Target("auto", "cuda").params((8,))
    optimizer = MegatronFusedAdam(params, max_norm=1.0)
    fill_grads(params)
    with cuda.count_syncs() as syncs:
        optimizer.step()
    assert (syncs, cuda.launches) == ({}, {"measure": 1, "decide": 1, "update": 1})

    optimizer.register_step_post_hook(lambda *_: float(optimizer.last_step.grad_norm))
    line = sys._getframe().f_lineno - 1
    with cuda.count_syncs() as syncs:
        optimizer.step()
    assert syncs == {f"tests/simulated/test_device.py:{line} read": 1}


def test_triton_refuses_a_host_pointer(cuda):
    from nemo_optim.kernels.gpu.backend import TritonBackend

    assert TritonBackend(FIRST).measure([on_device(4)], [True], on_device()) == 4
    with pytest.raises(ValueError, match="cannot be accessed from Triton: it is on cpu"):
        TritonBackend(FIRST).measure([on_device(4)], [True], on_host())


def use_collectives(expected_backend):
    inherited, gloo = dist.new_group(), dist.new_group(backend="gloo")
    assert [dist.get_backend(group) for group in (None, inherited, gloo)] == [expected_backend] * 2 + ["gloo"]
    assert dist.get_backend_config() == dist.get_backend_config(inherited) == "cuda:nccl"
    for group in (None, inherited):
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(on_host(2), group=group)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.isend(on_host(2), 1 - dist.get_rank())
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.broadcast(on_device(2).short(), 0)
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(on_device(4)[::2])
    with pytest.raises(ValueError, match="bitwise"):
        dist.all_reduce(on_device(2).int(), dist.ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="gloo cannot send"):
        dist.isend(on_device(2), 1 - dist.get_rank(), gloo)
    assert not current().collectives

    dist.all_reduce(on_gloo := on_host(2), group=gloo)
    dist.all_reduce(on_nccl := on_device(2))
    assert current().collectives == {"allreduce_": 1}
    dist.all_gather_object(devices := [None, None], str(on_nccl.device))
    return on_gloo.tolist(), on_nccl.tolist(), devices


@pytest.mark.parametrize(("backend", "reported"), [("nccl", "nccl"), (None, "undefined")])
def test_nccl_refuses_a_host_tensor_that_gloo_takes(ranks, backend, reported):
    results = ranks.run_on_simulated_cuda(2, use_collectives, reported, backend=backend)
    assert results == [([2, 2], [2, 2], ["cuda:0", "cuda:1"])] * 2


def test_leaving_restores_everything():
    def members():
        owners = (
            torch,
            torch._C,
            torch.cuda,
            torch.Tensor,
            torch.autocast,
            dist.ProcessGroup,
            threading.Thread,
        )
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    with simulated_cuda():  # The first use imports modules, which become members of `torch`.
        tensor = on_device(2)
    before = members()
    with pytest.raises(RuntimeError, match="same device"), simulated_cuda():
        on_device(2) + on_host(2)
    assert members() == before
    assert not torch.cuda.is_available()
    assert (tensor + on_host(2)).numpy().tolist() == [2, 2]
