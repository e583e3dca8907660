"""All of this rank's shards: making them, and stepping them."""

import torch
from torch import Tensor

from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.interface import Batch, Verdict
from nemo_optim.kernels.survey import Surveyed
from nemo_optim.optimizers.masters import MasterPolicy
from nemo_optim.optimizers.shard import HostShard, Shard
from nemo_optim.parallel.gatherer import FlatWeights
from nemo_optim.parallel.reducer import GradientReducer


class ShardedState:
    def __init__(
        self,
        reducer: GradientReducer,
        kernels: Kernels,
        moments: torch.dtype,
        masters: MasterPolicy,
        offload: float,
    ) -> None:
        self.layout, self.masters = reducer.layout, masters
        self._reducer, self._kernels, self._moments, self._offload = reducer, kernels, moments, offload
        self.shards: list[Shard] = []

    def allocate(self) -> None:
        """Give every bucket its shard. Each goes to the host if that brings the share closer to the goal."""
        total = sum(shard.bucket.width for shard in self.shards)
        on_host = sum(shard.bucket.width for shard in self.shards if isinstance(shard, HostShard))
        for bucket in self.layout.buckets[len(self.shards) :]:
            parts = bucket, self._reducer.slices[bucket], self._moments, self.masters.key(bucket.dtype)
            total += bucket.width
            if on_host + bucket.width / 2 <= self._offload * total:
                self.shards.append(HostShard(*parts, self._kernels.backend))
                on_host += bucket.width
            else:
                self.shards.append(Shard(*parts))

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's pieces of the reduced gradients, after the parameters that they belong to."""
        params = [fragment.param for shard in self.shards for fragment in shard.bucket.own]
        return params, Surveyed(grad for shard in self.shards for grad in shard.grads)

    def flat_weights(self) -> FlatWeights:
        """The weights, with every loaded master brought into line with them."""
        weights = FlatWeights([param for params in self.layout.history for param in params])
        for shard in self.shards:
            shard.adopt_masters(weights)
        return weights

    def update(
        self, weights: FlatWeights, groups: dict[Tensor, int], hypers: Tensor, verdict: Verdict
    ) -> None:
        """The device steps its shards while the host steps the others."""
        used = self._reducer.find_used()
        batch, visits = Batch.empty(), []
        if any(isinstance(shard, HostShard) for shard in self.shards):
            # Read now, because a read would later wait for all the copies.
            on_host = hypers.cpu(), verdict.to(torch.device("cpu"))
            if on_host[1].skipped:
                return
        for shard in self.shards:
            if isinstance(shard, HostShard):
                visits.append(shard.fetch(weights, used, groups))
            else:
                shard.add_rows(batch, weights, used, groups)
        self._kernels.update(batch, hypers, verdict)
        for visit in visits:
            visit.update_and_return(*on_host)
