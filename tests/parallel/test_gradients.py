"""The two functions that complete full gradients before a step."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from nemo_optim.parallel import reduce_data_parallel_grads, sum_sequence_parallel_grads
from tests.support.targets import CPU, FLOATS, assert_same


def counting_all_reduces():
    return patch.object(dist, "all_reduce", wraps=dist.all_reduce)


def average_in_buckets():
    rank = dist.get_rank()
    shared = [CPU.params((10, 10), dtype=dtype)[0] for dtype in FLOATS]
    with_main, of_rank_one, unused, frozen = CPU.params(100, 100, 100, 100, dtype=torch.bfloat16)
    frozen.requires_grad_(False)
    for param in shared:  # the sum is too large for fp16
        param.grad = (torch.arange(100.0).view(10, 10) * 256 * (rank + 1) / 2).to(param).t()
    with_main.main_grad = torch.full((100,), 1 + rank * 2.0**-12)
    if rank == 1:
        of_rank_one.grad = torch.full_like(of_rank_one, 6)
    with counting_all_reduces() as all_reduce:
        params = [*shared, with_main, of_rank_one, unused, frozen]
        reduce_data_parallel_grads(params, bucket_cap_mb=1200 / 2**20)
    assert all_reduce.call_count == 2
    for param in shared:
        torch.testing.assert_close(param.grad, (torch.arange(100.0).view(10, 10) * 256).to(param).t())
    torch.testing.assert_close(with_main.main_grad, torch.full((100,), 1 + 2.0**-12), rtol=2e-7, atol=0)
    assert_same(of_rank_one.grad, torch.full_like(of_rank_one, 2))
    assert with_main.grad is unused.grad is frozen.grad is None


def test_gradients_are_averaged_in_buckets(ranks):
    ranks.run(3, average_in_buckets)


def sum_marked():
    params = CPU.params(3, 4, 5)
    params[0].sequence_parallel = params[1].sequence_parallel_enabled = True
    for param in params:
        param.grad = torch.full_like(param, dist.get_rank() + 1)
    with pytest.raises(ValueError, match="tensor-parallel group"):
        sum_sequence_parallel_grads(params)
    with counting_all_reduces() as all_reduce:
        sum_sequence_parallel_grads(params + params, dist.group.WORLD)
    return all_reduce.call_count, [param.grad.unique().tolist() for param in params]


def test_only_sequence_parallel_gradients_are_summed_and_in_one_call(ranks):
    assert ranks.run(2, sum_marked) == [(1, [[3], [3], [1]]), (1, [[3], [3], [2]])]


def test_without_a_process_group_nothing_changes():
    (param,) = CPU.params(3)
    param.grad, param.sequence_parallel = torch.ones(3), True
    sum_sequence_parallel_grads([param])
    reduce_data_parallel_grads([param])
    assert_same(param.grad, torch.ones(3))
