"""The methods and attributes of apex's and NeMo's distributed Adam that have no test of their own."""

import pytest
import torch

from tests.support.replicas import Job, backward, sharded
from tests.support.targets import CPU, assert_same


def read_the_options():
    optimizer = sharded(
        CPU.params(5), dtype="bf16", distributed_size=2, nccl_ub=True, overlap_grad_sync=False
    )
    names = (
        "dtype grad_sync_dtype distributed_size redundant_size process_group_size nccl_ub overlap_grad_sync"
    )
    return [getattr(optimizer, name) for name in names.split()], optimizer.distributed_rank


def test_options_are_attributes(ranks):
    options = [torch.bfloat16, torch.float32, 2, 2, 4, True, False]
    assert ranks.run(4, read_the_options) == [(options, rank % 2) for rank in range(4)]


def use_a_gradient_buffer():
    job = Job(CPU.params(150, 9, dtype=torch.bfloat16))
    job.optimizer.init_param_buffer()
    param = job.optimizer.parameter(0, 1)
    param.main_grad = view = job.optimizer.grad_buffer_view(param)
    for seed in range(2):
        grads = backward(job.params, seed)
        assert view.any()
        view.add_(1)  # as a fused kernel would add its part
        job.step(grads | {param: grads[param] + 1})
    assert job.optimizer.grad_buffer_view(param) is view


def test_gradients_add_up_in_a_buffer_view(ranks):
    ranks.run(2, use_a_gradient_buffer)


def test_a_buffer_view_that_would_miss_a_gradient_is_refused():
    optimizer = sharded(params := CPU.params(4))
    params[0].sum().backward()
    with pytest.raises(RuntimeError, match="before the backward pass"):
        optimizer.grad_buffer_view(params[0])


def sync_some_where_one_rank_had_no_backward_pass():
    job = Job(CPU.params(96, 96))
    grads = backward(job.params, 0, uses=lambda rank, index: rank == 0)
    job.optimizer.try_grad_sync(job.params[0])
    job.step(grads)


def test_try_grad_sync_keeps_the_order_of_the_buckets(ranks):
    ranks.run(2, sync_some_where_one_rank_had_no_backward_pass)


def test_a_positional_inv_scale_and_the_format_keyword():
    (param,) = CPU.params(4)
    optimizer = sharded([param])
    (8 * param.sum()).backward()
    optimizer.unscale_grads(torch.tensor([0.125]))
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == 2
    assert_same(optimizer.state_dict(state_dict_format=2)["state"], optimizer.state_dict()["state"])


def test_what_cannot_be_honored_says_so(recwarn):
    optimizer = sharded(params := CPU.params(4, 4))
    optimizer.init_params(params[0], dtype=torch.float32, grad_sync_dtype=None)
    assert not recwarn
    with pytest.warns(UserWarning, match="grad_sync_dtype=torch.bfloat16 has no effect"):
        optimizer.init_params_bucket(params[1], grad_sync_dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="takes no dtpye"):
        optimizer.init_params(dtpye="fp32")
    with pytest.raises(ValueError, match="state_dict_format=1"):
        optimizer.state_dict(state_dict_format=1)
    with pytest.raises(NotImplementedError, match=r"state_dict\(\)"):
        optimizer.sharded_state_dict({})
