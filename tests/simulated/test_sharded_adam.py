"""The distributed Adam on two ranks whose group takes no host tensors."""

import pytest
import torch
import torch.distributed as dist

from tests.support.oracle import Oracle
from tests.support.replicas import Job, assert_replicas_equal, sharded
from tests.support.simulated_cuda import current
from tests.support.targets import CPU, Target

pytestmark = pytest.mark.simulated


def build_then_move():
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Linear(6, 5).bfloat16()
    job = Job(list(model.parameters()), max_norm=1.0)
    model.cuda()
    assert_replicas_equal(job.params)
    job.oracle = Oracle(job.optimizer, 1.0)
    job.run(range(2))
    return job.optimizer.backend


@pytest.mark.parametrize("backend", ["nccl", None])
def test_it_may_be_built_before_the_model_moves_to_the_gpu(ranks, backend):
    assert ranks.run_on_simulated_cuda(2, build_then_move, backend=backend) == ["triton"] * 2


def never_move():
    optimizer = sharded(params := CPU.params(5))
    with pytest.raises(ValueError, match=r"cuda:nccl.*Move the model to the GPU"):
        params[0].sum().backward()
    with pytest.raises(ValueError, match="Move the model to the GPU"):
        optimizer.step()


def test_a_model_left_on_the_cpu_is_refused_with_the_cause(ranks):
    ranks.run_on_simulated_cuda(2, never_move)


def syncs_of_a_step(options, unused):
    params = Target("auto", "cuda").params(90, 90, dtype=torch.bfloat16)
    optimizer, cuda = sharded(params, max_norm=1.0, bucket_cap_mb=1, **options), current()
    for _ in range(2):
        with cuda.count_syncs() as syncs:
            optimizer.zero_grad()
            sum(param.sum() for param in params[: 2 - (dist.get_rank() == unused)]).backward()
            optimizer.step()
    optimizer.param_sync()
    return sorted(syncs.elements())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"distributed_size": 1},
        *({"overlap_param_sync": True, "param_sync_lookahead": n} for n in (None, 1)),
    ],
    ids=str,
)
def test_neither_backward_nor_the_step_waits_for_the_device(ranks, options):
    assert ranks.run_on_simulated_cuda(2, syncs_of_a_step, options, None) == [[], []]


@pytest.mark.parametrize(("unused", "expected"), [(0, [1, 0]), (1, [0, 0])])
def test_only_a_rank_that_lacks_a_gradient_of_its_own_slice_reads_the_flags(ranks, unused, expected):
    assert list(map(len, ranks.run_on_simulated_cuda(2, syncs_of_a_step, {}, unused))) == expected
