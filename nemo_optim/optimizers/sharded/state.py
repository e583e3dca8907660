"""Allocates and steps this rank's state for all buckets."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.formats import StateFormat
from nemo_optim.kernels.interface import Batch, StepDecision
from nemo_optim.optimizers.base import StateShard, stepping
from nemo_optim.optimizers.masters import MasterPolicy
from nemo_optim.optimizers.sharded.bucket_state import INITIAL_VALUES, BucketState, HostBucketState
from nemo_optim.parallel.buckets import Bucket
from nemo_optim.parallel.gatherer import FlatWeights
from nemo_optim.parallel.reducer import GradientReducer


class ShardedState:
    def __init__(
        self,
        reducer: GradientReducer,
        kernels: Kernels,
        moments: StateFormat,
        masters: MasterPolicy,
        offload: float,
        tensor_keys: tuple[str, ...],
    ) -> None:
        self.tensor_keys = tensor_keys
        """The keys that a parameter's tensors may have, in any format."""
        self.layout, self.masters = reducer.layout, masters
        self._reducer, self._kernels, self._moments, self._offload = reducer, kernels, moments, offload
        self.buckets: dict[Bucket, BucketState] = {}
        self.started: set[Tensor] = set()
        """The parameters that have been through a step or a load, and so appear in `optimizer.state`."""
        self.resets: Counter[Tensor] = Counter()
        self.extras: dict[Tensor, dict[str, Any]] = {}
        """What users have added to a parameter's entry."""
        self.other: dict[Any, Any] = {}
        """What users have put in `optimizer.state` under other keys."""

    @property
    def has_gradients(self) -> bool:
        return bool(self._reducer.contributed)

    def allocate(self) -> None:
        """Allocate each new bucket's state: on the host if that comes closer to `offload_fraction`."""
        total = sum(bucket.width for bucket in self.buckets)
        on_host = sum(b.width for b, state in self.buckets.items() if isinstance(state, HostBucketState))
        for bucket in self.layout.buckets[len(self.buckets) :]:
            parts = bucket, self._reducer.slices[bucket], self._moments, self.masters.key(bucket.dtype)
            total += bucket.width
            if self._offload and on_host + bucket.width / 2 <= self._offload * total:
                self.buckets[bucket] = HostBucketState(*parts, self._kernels.backend)
                on_host += bucket.width
            else:
                self.buckets[bucket] = BucketState(*parts)

    def shards(self) -> list[StateShard]:
        own = ((state, f.param) for bucket, state in self.buckets.items() for f in bucket.own)
        return [state.shard_of(param) for state, param in own if param in self.layout]

    def shards_of(self, param: Tensor) -> list[StateShard]:
        states = [self.buckets[bucket] for bucket, _ in self.layout.places.get(param, ())]
        return [state.shard_of(param) for state in states if param in state.own_rows]

    def dtypes_of(self, param: Tensor) -> dict[str, torch.dtype]:
        """Return the keys and dtypes of a parameter's state, which is allocated if need be."""
        if param not in self.started:
            with stepping():
                self.layout.place_trainable()
                self.allocate()
        if param not in self.layout:
            return {}
        tensors = self.buckets[self.layout.places[param][0][0]].tensors()
        return {"step": torch.float32} | {name: flat.dtype for name, flat in tensors.items()}

    def forget(self, param: Tensor) -> None:
        """Reset one parameter's state."""
        self.extras.pop(param, None)
        self.resets[param] += 1
        if param in self.started:
            self.started.remove(param)
            for shard in self.shards_of(param):
                for name, tensor in {"step": shard.step, **shard.tensors}.items():
                    tensor.fill_(INITIAL_VALUES.get(name, 0))  # type: ignore[union-attr]

    def reset_for_load(self, master_forms: Mapping[Tensor, str | None]) -> None:
        """Reset all state, and allocate these parameters' masters in the form in which they were saved."""
        self.allocate()
        forms = {}
        for form in ("remainder", "master"):  # if both occur, "master" wins, as it can hold either
            forms.update({param.dtype: form for param, saved in master_forms.items() if saved == form})
        for bucket, state in self.buckets.items():
            state.reset(forms.get(bucket.dtype))
        self.started = {param for param in master_forms if param in self.layout}
        self.extras, self.other = {}, {}

    def flat_weights(self) -> FlatWeights:
        """Return the flattened weights, after converting any loaded masters to our form."""
        weights = FlatWeights([param for param in self.layout.places if param in self.layout])
        for param in self.layout.retired:  # They have left the optimizer, so a gather must not write them.
            bucket, last = self.layout.places[param][-1]
            weights[param] = torch.zeros(
                last.offset + last.size, dtype=bucket.dtype, device=self.layout.device
            )
        for state in self.buckets.values():
            state.adopt_masters(weights)
        return weights

    def update(
        self, weights: FlatWeights, groups: dict[Tensor, int], hyperparams: Tensor, decision: StepDecision
    ) -> None:
        """Take Adam's step for the parameters in `groups`. The host steps the offloaded ones meanwhile."""
        self.started.update(param for param in self.layout.params if param in self.layout)
        batch, transfers = Batch.empty(), []
        if any(isinstance(state, HostBucketState) for state in self.buckets.values()):
            # Copy these first: a later read would have to wait for all the offload transfers.
            on_host = hyperparams.cpu(), decision.to(torch.device("cpu"))
            if on_host[1].found_inf:
                return
        for state in self.buckets.values():
            if isinstance(state, HostBucketState):
                transfers.append(state.fetch(weights, groups))
            else:
                state.add_rows(batch, weights, groups)
        self._kernels.update(batch, hyperparams, decision)
        for transfer in transfers:
            transfer(*on_host)
