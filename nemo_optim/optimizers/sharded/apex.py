"""The methods and attributes that callers of apex's and NeMo's distributed Adam expect.

Each is a thin layer over the optimizer's gradients. docs/apex.md lists the differences.
"""

import math
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.diagnostics import name_of
from nemo_optim.grads.base import check_max_norm, check_norm_type
from nemo_optim.grads.sharded import ShardedGrads
from nemo_optim.optimizer_utils import Params, as_list, params_of
from nemo_optim.optimizers.dtypes import DType, read_dtype
from nemo_optim.parallel.gradients import attach_main_grad
from nemo_optim.parallel.model import group_rank, group_size
from nemo_optim.scaling import amp


class ApexInterface(Optimizer):
    grads: ShardedGrads
    dtype: torch.dtype
    grad_sync_dtype: torch.dtype
    param_sync_dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.grads.device

    @property
    def process_group(self) -> ProcessGroup | None:
        return self.grads.data.process_group

    @property
    def distributed_process_group(self) -> ProcessGroup | None:
        return self.grads.data.dense.group

    @property
    def redundant_process_group(self) -> ProcessGroup | None:
        return self.grads.data.dense.replicas

    @property
    def process_group_size(self) -> int:
        return group_size(self.process_group)

    @property
    def distributed_size(self) -> int:
        return group_size(self.distributed_process_group)

    @property
    def distributed_rank(self) -> int:
        return group_rank(self.distributed_process_group)

    @property
    def redundant_size(self) -> int:
        return group_size(self.redundant_process_group)

    def parameters(self) -> Iterator[Tensor]:
        return iter(params_of(self))

    def parameter(self, param_group_id: int, param_id: int) -> Tensor:
        return self.param_groups[param_group_id]["params"][param_id]

    def init_params(self, params: Params | None = None, **dtypes: DType) -> None:
        raise NotImplementedError

    def init_params_bucket(self, params: Params, **dtypes: DType) -> None:
        """Call `init_params`. These parameters get buckets of their own."""
        self.init_params(params, **dtypes)

    def init_param_buffer(self) -> None:
        """Call `init_params`. Weights stay in their own tensors, so they need no buffer."""
        self.init_params()

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """Return the parameter's `main_grad`, in which its gradients accumulate. It is created if missing."""
        if getattr(param, "main_grad", None) is None:
            if param.grad is not None or param in self.grads.reducer.contributed:
                raise RuntimeError(
                    f"{name_of(self, param)} already has a gradient, which a new buffer would lack. Call "
                    "grad_buffer_view before the backward pass"
                )
            attach_main_grad(self._own(param)[0], self.grad_sync_dtype)
        return param.main_grad  # type: ignore[attr-defined]

    def try_grad_sync(self, params: Params) -> None:
        """Reduce now what a backward pass outside `no_sync` would have, which covers these parameters."""
        self._own(params)
        self.grads.sync(early_only=True)

    def grad_norm(
        self, parameters: Params | None = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        """Return the norm over all ranks before any clip, still scaled unless `unscale_grads` was called."""
        check_norm_type(norm_type)
        return self.grads.norm_of(None if parameters is None else self._own(parameters), force)

    def clip_grad_norm(
        self, max_norm: float, parameters: Params | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Return `grad_norm`, and have the next step clip once, by the norm that it then finds."""
        limit, own = check_max_norm(max_norm), self.grads.max_norm
        if own and limit not in (own, math.inf):
            raise ValueError(
                f"clip_grad_norm was given {max_norm}, but the optimizer has max_norm={own}. "
                "Set the limit in one place"
            )
        chosen = None if parameters is None else self._own(parameters)
        norm = self.grad_norm(chosen, norm_type)
        self.grads.request_stored_clip(0.0 if own else limit, chosen)
        return norm

    def unscale_grads(
        self, inv_scale: Tensor | float | None = None, *, grad_scaler: GradScaler | None = None
    ) -> dict[torch.device, Tensor]:
        """Unscale the gradients by `inv_scale` or by the scaler's scale. Returns torch's `found_inf` dict."""
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError("unscale_grads takes either inv_scale or grad_scaler")
        if grad_scaler is not None:
            return amp.unscale(self, grad_scaler)
        return {self.device: self.grads.unscale(torch.as_tensor(inv_scale)).float()}

    def sharded_state_dict(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "sharded_state_dict, for megatron-core's checkpoints, is not supported. state_dict() gives the "
            "full state, which loads at any data-parallel size"
        )

    def _check_dtypes(self, dtypes: dict[str, DType]) -> None:
        """Warn if a dtype differs from the optimizer's, since dtypes cannot be set per parameter."""
        for name, value in dtypes.items():
            if name not in ("dtype", "grad_sync_dtype", "param_sync_dtype"):
                raise TypeError(f"init_params takes no {name}")
            own = getattr(self, name)
            if value is not None and read_dtype(name, value, integers=name != "grad_sync_dtype") != own:
                self.grads.warn_once(
                    f"{name}={value} has no effect in init_params: all parameters use the optimizer's, "
                    f"{own}. Pass it to the constructor."
                )

    def _own(self, params: Params) -> list[Tensor]:
        params, known = as_list(params), set(params_of(self))
        if unknown := [param for param in params if param not in known and param.requires_grad]:
            raise ValueError(f"{name_of(self, unknown[0])} is not one of this optimizer's parameters")
        return params
