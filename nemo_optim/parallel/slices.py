"""This rank's slices of the summed gradients, and the collectives that fill them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_optim.kernels.cpu.huge_pages import with_huge_pages
from nemo_optim.parallel.buckets import Bucket, BucketLayout, Fragment
from nemo_optim.parallel.collectives import BufferPool, Finish, start_reduce
from nemo_optim.parallel.model import group_rank, group_size
from nemo_optim.parallel.staging import StagedBucket


class GradientSlices:
    """Collects full gradients, and reduces a bucket on request. All ranks must use the same order.

    Each reduction is a reduce-scatter over the ranks that shard the bucket. The all-reduce over its replicas
    runs only once per step.
    """

    def __init__(self, layout: BucketLayout, dtype: torch.dtype, factor: float) -> None:
        self._layout, self._dtype, self._factor = layout, dtype, factor
        self._slices: dict[Bucket, Tensor] = {}
        self._own_grads: dict[Bucket, list[Tensor]] = {}
        self._pool = BufferPool()
        self._staged: dict[Bucket, StagedBucket] = {}
        self.open_buckets: set[Bucket] = set()
        """The buckets that hold a buffer of the pool, and have not been sent yet."""
        self._filled: set[Bucket] = set()
        """The buckets whose next reduction adds to the slice, instead of replacing it."""
        self._in_flight: tuple[Bucket, Tensor, Finish] | None = None
        self._awaiting_replicas: dict[Bucket, None] = {}
        self._replica_sums: list[Any] = []
        self._reductions: Counter[Bucket] = Counter()
        self._last_steps_reductions: Counter[Bucket] = Counter()

    def __getitem__(self, bucket: Bucket) -> Tensor:
        if bucket not in self._slices:
            fresh = torch.empty(bucket.width, dtype=self._dtype, device=self._layout.device)
            self._slices[bucket] = with_huge_pages(fresh).zero_()
        return self._slices[bucket]

    def own_grads(self, bucket: Bucket) -> list[Tensor]:
        """Return a view of the slice for each of this rank's fragments."""
        if bucket not in self._own_grads:
            self._own_grads[bucket] = bucket.split(self[bucket])
        return self._own_grads[bucket]

    def clear(self) -> None:
        self.wait()  # a backward pass that raised may have left collectives running
        while self.open_buckets:
            self._pool.give_back(self._staged[self.open_buckets.pop()].close())
        for record in (self._staged, self._filled, self._awaiting_replicas, self._reductions):
            record.clear()

    def end_step(self) -> None:
        self._last_steps_reductions, self._reductions = self._reductions, Counter()

    def add(self, bucket: Bucket, fragment: Fragment, flat_grad: Tensor) -> None:
        self._staging(bucket).add(fragment, flat_grad)

    def keeps(self, bucket: Bucket, param: Tensor) -> bool:
        """Whether a gradient of this parameter is waiting for the bucket to be opened."""
        return param in self._staging(bucket).kept

    def open(self, bucket: Bucket) -> None:
        """Give a bucket a buffer, into which its gradients are copied and then freed."""
        if (staged := self._staging(bucket)).buffer is not None:
            return
        if is_local(bucket):
            staged.open(self[bucket])
        else:
            staged.open(self._pool.take(bucket.size, self[bucket]))
            self.open_buckets.add(bucket)

    def reduce(self, bucket: Bucket) -> None:
        """Start a bucket's reduction, then finish the one before, whose buffer the next bucket can fill."""
        self.open(bucket)
        full = self._staged[bucket].close()
        if is_local(bucket):
            return
        del self._staged[bucket]
        self.open_buckets.remove(bucket)
        finish = start_reduce(full, self[bucket], bucket in self._filled, bucket, self._pool)
        self._filled.add(bucket)
        self._finish_in_flight()
        self._in_flight = bucket, full, finish

    def wait(self) -> None:
        self._finish_in_flight()
        while self._replica_sums:
            self._replica_sums.pop().wait()

    def sum_over_replicas(self) -> None:
        """Complete every slice that still lacks its replicas' gradients."""
        self._start_replica_sums(list(self._awaiting_replicas))
        self.wait()

    def _staging(self, bucket: Bucket) -> StagedBucket:
        if bucket not in self._staged:
            self._staged[bucket] = StagedBucket(bucket, self._dtype, self._factor)
        return self._staged[bucket]

    def _finish_in_flight(self) -> None:
        if self._in_flight is None:
            return
        (bucket, full, finish), self._in_flight = self._in_flight, None
        finish()
        self._pool.give_back(full)
        if group_size(bucket.sharding.replicas) > 1:
            self._awaiting_replicas[bucket] = None
            self._reductions[bucket] += 1
            # We are not told which backward pass is a step's last, so expect as many as in the previous step.
            if self._reductions[bucket] == self._last_steps_reductions[bucket]:
                self._start_replica_sums([bucket])

    def _start_replica_sums(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            replicas = bucket.sharding.replicas
            self._replica_sums.append(dist.all_reduce(self[bucket], group=replicas, async_op=True))
            del self._awaiting_replicas[bucket]
            if group_rank(replicas):  # If more gradients come, only the first replica keeps this sum.
                self._filled.remove(bucket)


def is_local(bucket: Bucket) -> bool:
    """Whether only this rank works on a bucket, so that its gradients go straight into its slice."""
    return bucket.sharding.size == group_size(bucket.sharding.replicas) == 1
