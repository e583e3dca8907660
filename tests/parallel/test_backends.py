"""Which device a group's collectives take, however its backend was named."""

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from nemo_optim.parallel.model import backend_for


def backends_of_the_world_and_a_subgroup():
    groups = dist.group.WORLD, dist.new_group([0])
    return dist.get_backend(), [[backend_for(group, kind) for kind in ("cpu", "cuda")] for group in groups]


@pytest.mark.skipif(dist.is_nccl_available(), reason="a plain init_process_group() would pick NCCL")
def test_a_group_that_torch_calls_undefined_has_a_backend(ranks):
    [(name, found)] = ranks.run(1, backends_of_the_world_and_a_subgroup, backend=None)
    assert name == "undefined"
    assert found == [["gloo", None]] * 2


@pytest.mark.parametrize(
    ("backend", "expected"), [("cuda:fake", [None, "fake"]), ("cpu:fake,cuda:fake", ["fake", "fake"])]
)
def test_each_type_of_device_has_its_own_backend(backend, expected):
    dist.init_process_group(backend, store=FakeStore(), rank=0, world_size=2)
    try:
        assert backends_of_the_world_and_a_subgroup()[1] == [expected] * 2
    finally:
        dist.destroy_process_group()


def test_a_lone_rank_has_no_backend():
    assert backend_for(None, "cpu") is None
