"""Sharded Adam: it reduces the gradients, steps this rank's slices, and gathers the weights."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from nemo_optim.diagnostics import name_of, naming_errors
from nemo_optim.grads.base import GradList, check_norm_type
from nemo_optim.grads.local import LocalGrads
from nemo_optim.grads.sharded import ShardedGrads
from nemo_optim.kernels.dispatch import Kernels
from nemo_optim.kernels.interface import StepDecision
from nemo_optim.optimizer_utils import Params, params_of
from nemo_optim.optimizers.adam_base import AdamBase
from nemo_optim.optimizers.base import StateShard, stepping
from nemo_optim.optimizers.dtypes import DType, check_master_dtype, read_dtype, read_format, read_moment_dtype
from nemo_optim.optimizers.hyperparameters import hyperparam_table
from nemo_optim.optimizers.masters import MasterPolicy
from nemo_optim.optimizers.moments import CONVERTED
from nemo_optim.optimizers.sharded import options, state_dicts
from nemo_optim.optimizers.sharded.apex import ApexInterface
from nemo_optim.optimizers.sharded.state import ShardedState
from nemo_optim.optimizers.sharded.view import StateView
from nemo_optim.optimizers.state_dicts import TENSOR_KEYS, index_state
from nemo_optim.parallel.buckets import BucketLayout
from nemo_optim.parallel.data import DataParallelism
from nemo_optim.parallel.fsdp import has_sharded_params
from nemo_optim.parallel.gatherer import FlatWeights, WeightGatherer
from nemo_optim.parallel.gradients import bucket_bytes
from nemo_optim.parallel.model import ModelParallelism, group_rank
from nemo_optim.parallel.reducer import GradientReducer
from nemo_optim.torch_internals import enclosing_zero_group


class DistributedFusedAdam(ApexInterface, AdamBase):
    """ZeRO-2: each data-parallel rank keeps one slice of the gradients and of Adam's state.

    It reduces the gradients itself, so do not wrap the model in DDP. Building it, `step`, `grad_sync`, the
    norms and the full `state_dict` are collective. The arguments are apex's and NeMo's, and those that it
    shares with `MegatronFusedAdam` mean the same. docs/distributed.md describes the rest.
    """

    grads: ShardedGrads
    overlap_param_sync: bool
    _tensor_keys: tuple[str, ...] = TENSOR_KEYS
    _for_fsdp = "Use MegatronFusedAdam, which steps their shards"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: DType = "fp32",
        grad_sync_dtype: DType = None,
        param_sync_dtype: DType = None,
        device: torch.device | str | None = None,
        process_group: ProcessGroup | None = None,
        distributed_process_group: ProcessGroup | None = None,
        redundant_process_group: ProcessGroup | None = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool | None = None,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
        *,
        disable_distributed_parameters: bool = False,
        distribute_within_nodes: bool = False,
        distributed_size: int | None = None,
        lock_timeout: float | None = None,
        max_norm: float | None = 0.0,
        norm_type: float = 2,
        model_parallel_group: ProcessGroup | None = None,
        tensor_parallel_group: ProcessGroup | None = None,
        backend: str = "auto",
        offload_fraction: float = 0.0,
        param_sync_lookahead: int | None = None,
        master_weight_dtype: DType = None,
        exp_avg_dtype: DType = None,
        exp_avg_sq_dtype: DType = None,
        use_decoupled_grad: bool = False,
    ) -> None:
        check_norm_type(norm_type)
        parallelism, kernels = ModelParallelism(model_parallel_group, tensor_parallel_group), Kernels(backend)
        self.dtype = read_moment_dtype("dtype", dtype)
        self.state_format = read_format(self.dtype, exp_avg_dtype, exp_avg_sq_dtype)
        check_master_dtype(master_weight_dtype)
        if use_decoupled_grad:
            raise ValueError(
                "use_decoupled_grad=True needs MegatronFusedAdam: this class reduces .grad itself"
            )
        if enclosing_zero_group() is not None:
            raise ValueError(
                f"{type(self).__name__} shards its state itself. Leave ZeroRedundancyOptimizer out"
            )
        self.grad_sync_dtype = read_dtype("grad_sync_dtype", grad_sync_dtype)
        self.param_sync_dtype = read_dtype("param_sync_dtype", param_sync_dtype, integers=True)
        capacity = bucket_bytes(bucket_cap_mb) // self.grad_sync_dtype.itemsize
        offload = options.read_offload(offload_fraction, capturable)
        lookahead = options.read_lookahead(param_sync_lookahead)
        flags = options.read_flags(
            average_grad_sync=average_grad_sync,
            overlap_grad_sync=overlap_grad_sync,
            overlap_param_sync=overlap_param_sync,
        )
        # In apex, store_param_remainders=True comes with store_params=False.
        self._masters = masters = MasterPolicy(
            bool(store_params or store_param_remainders), store_param_remainders is not False
        )
        # A temporary `grads` for checking the groups, which must exist before the reducer can be built.
        self.grads = LocalGrads(self, max_norm, kernels, parallelism)  # type: ignore[assignment]
        self._state_view: StateView | None = None
        self._add_groups(
            params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay, amsgrad, capturable
        )
        options.check_state_device(device, self.device)
        data = DataParallelism.from_options(
            process_group,
            distributed_process_group,
            redundant_process_group,
            disable_distributed_parameters,
            distribute_within_nodes,
            distributed_size,
        )
        data.check_disjoint(parallelism)
        agreed = self.state_format, self.grad_sync_dtype, capacity, masters, lookahead, data.dense.size
        data.check_same_on_all_ranks((agreed, bool(average_grad_sync), bool(overlap_grad_sync)), self.device)
        weak = weakref.proxy(self)
        listed, unsliced = partial(params_of, weak), lambda: weak.unsliced_costs()
        self._layout = BucketLayout(data, capacity, self.device, listed, unsliced, self.state_format.block)
        self._gatherer = WeightGatherer(lookahead)
        reducer = GradientReducer(
            self._layout,
            self.grad_sync_dtype,
            average_grad_sync,
            overlap_grad_sync,
            self._gatherer.start_remaining,
        )
        warn_once = self.grads.warn_once  # It may have warned of a group already.
        self.grads = ShardedGrads(self, max_norm, kernels, parallelism, reducer)
        self.grads.warn_once = warn_once
        self._sharded = ShardedState(reducer, kernels, self.state_format, masters, offload, self._tensor_keys)
        self._adopt_new_params()
        self._state_view = StateView(self._sharded)
        vars(self).update(  # apex exposes its options as attributes
            **flags,
            bucket_cap_mb=bucket_cap_mb,
            pipeline_size=pipeline_size,
            contiguous_param_buffer=contiguous_param_buffer,
            contiguous_grad_buffer=contiguous_grad_buffer,
            store_params=store_params,
            store_param_remainders=masters.enabled and masters.remainders,
            with_scaled_states=with_scaled_states,
            nccl_ub=nccl_ub,
        )

    @property
    def state(self) -> Any:
        """A view of the sharded state. docs/distributed.md says what can be read and assigned."""
        return {} if self._state_view is None else self._state_view

    @state.setter
    def state(self, value: Mapping[Any, Any]) -> None:
        if self._state_view is not None:
            self._state_view = self._state_view.replace(value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Collective, as the new weights are broadcast."""
        super().add_param_group(param_group)
        try:
            if self._state_view is not None:
                self._adopt_new_params()
        except ValueError:
            self.param_groups.pop()
            raise

    def init_params(self, params: Params | None = None, **dtypes: DType) -> None:
        """Allocate state and gradient slices now, for these or all parameters, not at step 1."""
        self._check_dtypes(dtypes)
        with stepping(), naming_errors(self):
            if params is None:
                self._layout.place_trainable()
            else:
                adopted = set(self._layout.params)
                self._layout.place([p for p in self._own(params) if p.requires_grad and p in adopted])
            self._sharded.allocate()
        self.grads.reducer.listen()

    def no_sync(self, greedy_grad_copy: bool = False) -> AbstractContextManager[None]:
        """Accumulate gradients without reducing them: in `.grad`, or if greedy in `grad_sync_dtype`."""
        return self.grads.reducer.paused(greedy_grad_copy)

    def grad_sync(self) -> None:
        """Reduce whatever gradients are outstanding. The methods that need it call it."""
        self.grads.sync()

    def param_sync(self) -> None:
        """Wait for an overlapped gather of the weights."""
        self._gatherer.finish()

    def before_step(self) -> None:
        super().before_step()
        self._refuse_fsdp(params_of(self))  # FSDP1 may have wrapped the model since
        self.param_sync()

    def _check_group(self, group: dict[str, Any]) -> None:
        self._refuse_fsdp(group["params"])
        super()._check_group(group)

    def apply_update(self, found: GradList, decision: StepDecision) -> None:
        self._sharded.allocate()
        weights, hyperparams = self._sharded.flat_weights(), hyperparam_table(self.param_groups, self.device)
        groups = dict(zip(found.params, found.groups, strict=True))
        with self.grads.reducer.all_or_nothing():
            used = self.grads.reducer.find_used()
            self._update(weights, {p: groups[p] for p in used & groups.keys()}, hyperparams, decision)
            self._gather(weights, self.overlap_param_sync)

    def _update(
        self, weights: FlatWeights, groups: dict[Tensor, int], hyperparams: Tensor, decision: StepDecision
    ) -> None:
        """Step this rank's part of the parameters in `groups`, which gives each one's parameter group."""
        self._sharded.update(weights, groups, hyperparams, decision)

    def unsliced_costs(self) -> dict[Tensor, int]:
        """Return the parameters that one rank must own whole, each with the cost of its update."""
        return {}

    def state_dict(self, gather_on_root: bool | None = None, *, state_dict_format: int | None = None) -> Any:
        """Return the full state on every rank. Collective.

        With `gather_on_root=True`, only the first rank gets it. With False, each rank gets its own shard.
        """
        if state_dict_format not in (None, 2):
            raise ValueError(
                f"state_dict_format={state_dict_format!r} is not written. Leave it out, or pass 2"
            )
        full = gather_on_root is None or gather_on_root
        keep = not gather_on_root or group_rank(self.process_group) == 0

        def save() -> dict[str, Any]:
            sharded = self._sharded
            entries = state_dicts.save_full(sharded, keep) if full else state_dicts.save_shard(sharded)
            for param, extra in sharded.extras.items():
                entries[param] = entries.get(param, {}) | extra
            state = index_state(entries | sharded.other, params_of(self))
            saved = {"state": state, "param_groups": self.save_groups()}
            return saved if full else saved | {"shard": state_dicts.describe_shard(self._layout)}

        self.param_sync()
        saved = self._with_state_dict_hooks(save)
        return saved if keep else None

    def load_state(self, state_dict: dict[str, Any]) -> None:
        self.param_sync()
        self._adopt_new_params()
        saved = state_dicts.read_and_place(
            state_dict, self.param_groups, self._layout, partial(name_of, self), self.has_muon
        )
        if saved.has_masters and not self._sharded.masters.enabled:
            self.grads.warn_once("The state dict's master weights are dropped, because store_params=False.")
        self.load_groups(saved.settings)
        converted = state_dicts.load(self._sharded, saved, full="shard" not in state_dict)
        if self.capturable:  # convert the loaded masters now, as a graph's replay cannot
            self._gather(self._sharded.flat_weights(), overlap=False)
        if converted:
            self.grads.warn_once(CONVERTED)

    def state_shards(self) -> list[StateShard]:
        return self._sharded.shards()

    def state_shards_to_load(self, master_forms: Mapping[Tensor, str | None]) -> list[StateShard]:
        self.param_sync()
        self._adopt_new_params()
        with stepping(), naming_errors(self):  # Some parameters with saved state may be frozen for now.
            self._layout.place([p for p in self._layout.params[::-1] if p in master_forms or p.requires_grad])
            self._sharded.reset_for_load(master_forms)
        return [shard for shard in self.state_shards() if shard.param in master_forms]

    @property
    def state_replicas(self) -> ProcessGroup | None:
        return self.redundant_process_group

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} cannot be copied or pickled. Save its state_dict()")

    def _adopt_new_params(self) -> None:
        sync = self.param_sync_dtype
        if sync.is_floating_point and any(
            torch.promote_types(p.dtype, sync) != sync for p in params_of(self)
        ):
            self.grads.warn_once(
                f"param_sync_dtype={sync} would round some weights, so they are sent in their own dtype."
            )
        self._gatherer.start_remaining()
        self._layout.adopt_new_params()
        self.grads.reducer.listen()

    def _gather(self, weights: FlatWeights, overlap: bool) -> None:
        # The next forward pass needs the weights in the opposite order to the gradients.
        self._gatherer.start(self.grads.reducer.order[::-1], weights, self.device, overlap)

    def _refuse_fsdp(self, params: list[Tensor]) -> None:
        if has_sharded_params(params):
            raise ValueError(
                f"{type(self).__name__} reduces and shards the gradients itself, so it cannot take "
                f"parameters that FSDP manages, or other DTensors. {self._for_fsdp}"
            )
