"""What a step costs the host and the network, on torch's fake process group of any size."""

import pytest
import torch
import torch.distributed as dist

from scripts.benchmark_scaling import Operations, build_step, count_operations, fake_world
from tests.support.replicas import sharded


def count(size, rank=0, **options):
    with fake_world(size, rank):
        return count_operations(build_step(**options))


@pytest.mark.parametrize("options", [{}, {"overlap_param_sync": True, "param_sync_lookahead": 2}], ids=str)
def test_operations_do_not_grow_with_the_ranks(options):
    few = count(8, **options).total
    assert count(512, **options).total <= 1.25 * few
    assert count(1024, rank=1023, **options).total <= 1.25 * few


def test_collectives_do_not_grow_with_the_micro_batches():
    one = count(512).collectives
    assert one["reduce_scatter_base"] == one["allgather_base"] > 200
    assert one["allreduce"] == 2  # the norm and the used-flags
    assert count(512, micro_batches=3).collectives == one


def layers(**options):
    """Six layers, each of which is one bucket."""
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(6)))
    return model, sharded(model.parameters(), bucket_cap_mb=1024 / 2**20, **options)


@pytest.mark.parametrize("passes", [1, 3])
def test_replicas_are_summed_once_per_step_and_in_the_last_backward_pass(passes):
    with fake_world(8):
        groups = dist.new_group([0, 1, 2, 3]), dist.new_group([0, 4])
        model, optimizer = layers(distributed_process_group=groups[0], redundant_process_group=groups[1])
        counts = []
        for _ in range(2):
            for work in [*[lambda: model(torch.ones(16)).sum().backward()] * passes, optimizer.grad_sync]:
                with Operations() as operations:
                    work()
                counts.append(operations.collectives["allreduce"])
            optimizer.step()
            optimizer.zero_grad()
    # The first step cannot know which pass is its last.
    assert counts == [*[0] * passes, 6, *[0] * (passes - 1), 6, 0]


@pytest.mark.parametrize(
    ("lookahead", "expected"), [(1, [1, 2, 3, 4, 5, 6, 6]), (2, [2, 3, 4, 5, 6, 6, 6]), (None, [6] * 7)]
)
def test_gathers_start_that_many_buckets_ahead_of_the_forward_pass(lookahead, expected):
    with fake_world(4):
        model, optimizer = layers(overlap_param_sync=True, param_sync_lookahead=lookahead)
        hidden = torch.ones(16)
        model(hidden).sum().backward()
        with Operations() as operations:
            optimizer.step()
            started = [operations.collectives["allgather_base"]]
            for layer in model:
                hidden = layer(hidden)
                started.append(operations.collectives["allgather_base"])
    assert started == expected
