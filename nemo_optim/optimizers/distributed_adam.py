"""Adam over this rank's slices, between a reduction of the gradients and a gather of the weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from nemo_optim.kernels.interface import Verdict
from nemo_optim.optimizers import options, shard_format
from nemo_optim.optimizers.adam_base import AdamBase, Piece
from nemo_optim.optimizers.base import check_max_norm, check_norm_type, clip_factor, run_closure, stepping
from nemo_optim.optimizers.deferred import Deferred
from nemo_optim.optimizers.masters import MasterPolicy
from nemo_optim.optimizers.options import DType
from nemo_optim.optimizers.sharded_state import ShardedState
from nemo_optim.parallel.buckets import BucketLayout, keeps_whole_gradient
from nemo_optim.parallel.data import DataParallelism
from nemo_optim.parallel.gatherer import FlatWeights, WeightGatherer
from nemo_optim.parallel.gradients import bucket_bytes
from nemo_optim.parallel.model import NormScope, group_rank
from nemo_optim.parallel.reducer import GradientReducer
from nemo_optim.scaling.handshake import LossScale, is_unscaled, read_scale, unscale_for

Params = Tensor | Iterable[Tensor]


class DistributedFusedAdam(AdamBase):
    """ZeRO-2: each data-parallel rank keeps one slice of the gradients and of Adam's state.

    It reduces the gradients itself, so do not wrap the model in DDP. Building it, `step`, `grad_sync`, the
    norms and the whole `state_dict` are collective. The arguments are apex's and NeMo's, and those that it
    shares with `MegatronFusedAdam` mean the same. docs/distributed.md describes the rest.
    """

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
    ) -> None:
        self._set_up(max_norm, norm_type, model_parallel_group, tensor_parallel_group, backend)
        moments = options.read_moment_dtype(dtype)
        wire = options.read_dtype("grad_sync_dtype", grad_sync_dtype)
        self._param_sync_dtype = options.read_dtype("param_sync_dtype", param_sync_dtype, integers=True)
        capacity = bucket_bytes(bucket_cap_mb) // wire.itemsize
        offload = options.read_offload(offload_fraction, capturable)
        lookahead = options.read_lookahead(param_sync_lookahead)
        options.check_flags(
            average_grad_sync=average_grad_sync,
            overlap_grad_sync=overlap_grad_sync,
            overlap_param_sync=overlap_param_sync,
        )
        # apex asks for remainders with store_params=False.
        masters = MasterPolicy(
            bool(store_params or store_param_remainders), store_param_remainders is not False
        )
        self._built = False
        self._add_groups(
            params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay, amsgrad, capturable
        )
        options.check_state_device(device, self._device)
        self._data = DataParallelism.from_options(
            process_group,
            distributed_process_group,
            redundant_process_group,
            disable_distributed_parameters,
            distribute_within_nodes,
            distributed_size,
        )
        self._data.check_apart(self._parallelism)
        agreed = moments, wire, capacity, masters, bool(average_grad_sync), bool(overlap_grad_sync), lookahead
        self._data.check_alike((agreed, self._data.dense.size), self._device)
        self._layout = BucketLayout(self._data, capacity, self._device)
        self._gatherer, self._overlap_param_sync = WeightGatherer(lookahead), overlap_param_sync
        self._reducer = GradientReducer(
            self._layout, wire, average_grad_sync, overlap_grad_sync, self._gatherer.start_remaining
        )
        self._sharded = ShardedState(self._reducer, self._kernels, moments, masters, offload)
        self.grad_sync_dtype, self.distributed_size = wire, self._data.dense.size
        self._deferred = Deferred()
        self._take_on(list(self._params()))
        self._built = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective, as the new weights are broadcast."""
        super().add_param_group(param_group)
        try:
            if self._built:
                self._take_on(param_group["params"])
        except ValueError:
            self.param_groups.pop()
            raise

    def parameters(self) -> Iterator[Tensor]:
        return self._params()

    def init_params(self, params: Params | None = None) -> None:
        """Allocate state and gradient slices now, for these or all parameters, not at step 1."""
        with stepping(), self._naming_errors():
            if params is None:
                self._layout.place_trainable()
            else:
                self._layout.place([param for param in self._own(params) if param.requires_grad])
            self._sharded.allocate()
        self._reducer.listen()

    def init_params_bucket(self, params: Params) -> None:
        """As `init_params`. These parameters share their buckets with no others."""
        self.init_params(params)

    def no_sync(self, greedy_grad_copy: bool = False) -> AbstractContextManager[None]:
        """Backward passes in here only add up in `.grad`, or if greedy in `grad_sync_dtype`."""
        return self._reducer.paused(greedy_grad_copy)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._reducer.clear()
        self._reducer.listen()
        self._deferred.clear()

    def grad_sync(self) -> None:
        """Reduce whatever gradients are outstanding. The methods that need it call it."""
        with self._reducing():
            self._reducer.sync()
            self._sharded.allocate()

    def try_grad_sync(self, params: Params) -> None:
        """Reduce the buckets that hold these parameters now, as a backward pass outside `no_sync` would."""
        with self._reducing():
            self._reducer.sync_early(self._own(params))

    def param_sync(self) -> None:
        """Wait for an overlapped gather of the weights."""
        self._gatherer.finish()

    @stepping()
    def grad_norm(
        self, parameters: Params | None = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        """The norm over all ranks, still scaled unless `unscale_grads` was called, and before any clip."""
        check_norm_type(norm_type)
        chosen = None if parameters is None else self._own(parameters)
        self.grad_sync()
        scale = LossScale(torch.ones((), dtype=torch.float32, device=self._device), None, False)
        if chosen is not None:
            return self._norm(scale, chosen)
        known = self._deferred.known_norm
        if force or known is None or known[0] != self._reducer.version:
            known = self._deferred.known_norm = self._reducer.version, self._norm(scale, None)
        return known[1].clone()

    def clip_grad_norm(
        self, max_norm: float, parameters: Params | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Return `grad_norm`, and have the next step clip once, by the norm that it then finds."""
        limit = check_max_norm(max_norm)
        if self.max_norm and limit not in (self.max_norm, math.inf):
            raise ValueError(
                f"clip_grad_norm was given {max_norm}, but the optimizer has max_norm={self.max_norm}. "
                "Set the limit in one place"
            )
        chosen = None if parameters is None else self._own(parameters)
        norm = self.grad_norm(chosen, norm_type)
        self._deferred.add_clip(0.0 if self.max_norm else limit, chosen, self._device)
        return norm

    def unscale_grads(
        self, *, inv_scale: Tensor | float | None = None, grad_scaler: GradScaler | None = None
    ) -> dict[torch.device, Tensor]:
        """Take the gradients as multiplied by `inv_scale`, or as unscaled. Returns torch's overflow flags."""
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError("unscale_grads takes either inv_scale or grad_scaler")
        if grad_scaler is not None:
            return unscale_for(self, grad_scaler, self._device)
        return {self._device: self._unscale(torch.as_tensor(inv_scale)).float()}

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: GradScaler | None = None) -> Any:
        """Take one step, or skip it if any rank's gradients are not finite. Returns the closure's result."""
        loss = run_closure(closure)
        self._check_capture()
        if is_unscaled(self, grad_scaler) and self._deferred.unscale is None:
            raise RuntimeError(
                "torch's GradScaler.unscale_() cannot reach sharded gradients. Call "
                "optimizer.unscale_grads(grad_scaler=scaler) in its place, or use nemo_optim.GradScaler"
            )
        self.param_sync()
        self.grad_sync()
        if self._deferred.stepped:
            self._warn_once(
                "This step's gradients include the last step's. Only the optimizer's zero_grad() clears "
                "them; the model's does not."
            )
        with stepping(), self._naming_errors():
            scale = read_scale(self, grad_scaler, (), self._device)
            norm = self._norm(scale, None)
            verdict = self._verdict(norm, scale)
            weights = self._sharded.flat_weights()
            groups = {p: index for index, group in enumerate(self.param_groups) for p in group["params"]}
            self._sharded.update(weights, groups, self._hypers(), verdict)
            self._reducer.slices.end_step()
            self._publish(norm, verdict.skipped, scale, grad_scaler)
            self._gather(weights, self._overlap_param_sync)
        self._deferred.stepped = True
        return loss

    def state_dict(self, gather_on_root: bool | None = None) -> Any:
        """The whole state on every rank; if true, on the first rank and None elsewhere; if false, a shard."""
        keep = not gather_on_root or group_rank(self._data.everyone) == 0

        def save() -> dict[str, Any]:
            whole = gather_on_root is None or gather_on_root
            entries = (
                shard_format.save_whole(self._sharded, keep)
                if whole
                else shard_format.save_shard(self._sharded)
            )
            state = {index: entries[param] for index, param in enumerate(self._params()) if param in entries}
            saved = {"state": state, "param_groups": self._saved_groups()}
            return saved if whole else saved | {"shard": shard_format.describe_shard(self._layout)}

        self.param_sync()
        saved = self._with_state_dict_hooks(save)
        return saved if keep else None

    def __getstate__(self) -> NoReturn:
        raise TypeError("A DistributedFusedAdam cannot be copied or pickled. Save its state_dict()")

    def _pieces(self) -> list[Piece]:
        return [piece for shard in self._sharded.shards for piece in shard.pieces()]

    def _blank_pieces(self, master_form: str | None) -> list[Piece]:
        self.init_params()
        for shard in self._sharded.shards:
            shard.reset(master_form)
        return self._pieces()

    def _replicas(self) -> ProcessGroup | None:
        return self._data.dense.replicas

    def _load(self, state_dict: dict[str, Any]) -> None:
        self.param_sync()
        self._follow_groups()
        with self._naming_errors():
            saved = shard_format.read_and_place(state_dict, self.param_groups, self._layout, self._name)
        if not self._sharded.masters.enabled and saved.has_masters:
            self._warn_once("The state dict's master weights are dropped, because store_params=False.")
        self._sharded.allocate()
        self._load_settings(saved.settings)
        shard_format.load(self._sharded, saved.state, whole="shard" not in state_dict)
        if self.capturable:  # a replay would not convert masters of the other form
            self._gather(self._sharded.flat_weights(), overlap=False)

    @contextmanager
    def _reducing(self) -> Iterator[None]:
        self._data.check_apart(self._parallelism)
        self._follow_groups()
        if self._reducer.listen():
            self._warn_once("Another DistributedFusedAdam has been taking these parameters' gradients.")
        with stepping(), self._naming_errors():
            yield

    def _follow_groups(self) -> None:
        """Take on what was assigned to `param_groups`, as Lightning's fine-tuning does when it resumes."""
        if sum(len(group["params"]) for group in self.param_groups) > len(self._layout.params):
            known = set(self._layout.params)
            self._take_on([param for param in self._params() if param not in known])

    def _take_on(self, params: list[Tensor]) -> None:
        wire = self._param_sync_dtype
        if wire.is_floating_point and any(torch.promote_types(p.dtype, wire) != wire for p in params):
            self._warn_once(
                f"param_sync_dtype={wire} would round some weights, so they travel in their own dtype."
            )
        outline = [(tuple(p.shape), p.dtype, p.requires_grad, keeps_whole_gradient(p)) for p in params]
        self._data.check_alike(outline, self._device)
        self._data.broadcast(params)
        self._layout.params += params
        self._reducer.listen()

    def _own(self, params: Params) -> list[Tensor]:
        params, known = [params] if isinstance(params, Tensor) else list(params), set(self._params())
        if strangers := [param for param in params if param not in known and param.requires_grad]:
            raise ValueError(f"{self._name(strangers[0])} is not one of this optimizer's parameters")
        return params

    def _unscale(self, inv_scale: Tensor) -> Tensor:
        self.grad_sync()
        factor = inv_scale.detach().to(self._device, torch.float32, copy=True).reshape(())
        self._deferred.add_unscale(factor, self._reducer.version)
        return ~self.grad_norm(force=True).isfinite()

    def _multiply(self, factor: Tensor) -> None:
        self.grad_sync()
        for grad in self._sharded.gradients()[1]:
            grad.mul_(factor)
        self._deferred.known_norm = None

    def _in_full(self, scale: LossScale) -> LossScale:
        """With what else the stored gradients need: an explicit unscale, and the mean over ranks."""
        return scale._replace(inverse=self._deferred.unscaled(scale.inverse) * self._reducer.factor)

    def _norm(self, scale: LossScale, chosen: list[Tensor] | None) -> Tensor:
        params, grads = self._sharded.gradients()
        scope = self._data.norm_scope(self._parallelism, params)
        if chosen is not None:
            wanted = set(chosen)
            scope = NormScope(
                [c and p in wanted for c, p in zip(scope.counted, params, strict=True)], scope.groups
            )
        return self._measure(grads, scope, self._in_full(scale))

    def _verdict(self, norm: Tensor, scale: LossScale) -> Verdict:
        verdict = self._decide(norm, self._in_full(scale))
        if (limit := self._deferred.take_limit(scale.inverse)) is None:
            return verdict
        if self._deferred.clipped is not None:
            norm = self._norm(scale, self._deferred.clipped)
        factor = self._in_full(scale).inverse * clip_factor(norm, limit)
        return verdict._replace(factor=factor.minimum(verdict.factor))  # a trainer may have set a limit since

    def _gather(self, weights: FlatWeights, overlap: bool) -> None:
        # The next forward pass wants them in the opposite order to the gradients.
        self._gatherer.start(self._reducer.order[::-1], weights, self._device, overlap)
