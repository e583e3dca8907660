"""Megatron's distributed optimizer, stepping this rank's slices of the DDP buffers in place.

Every checkpoint format is inherited. This file uses the private methods of megatron-core through which those
formats read and write one parameter's state, and those that tell which slice of it a rank owns.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor
from torch.optim import Optimizer

from nemo_optim.integrations.megatron.options import refusal
from nemo_optim.integrations.megatron.parts import Part, or_empty


class _MeasuredInFp32(Tensor):
    """A view of 16-bit weights whose `torch.norm` is not rounded to 16 bits."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.norm:
            args = (args[0].as_subclass(Tensor).float(), *args[1:])
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


class DistributedPart(Part, DistributedOptimizer):
    def __init__(self, optimizer: Optimizer | None, config: Any, *args: Any, **kwargs: Any) -> None:
        # In this mode the parent puts views of its buffers in the groups, and makes no fp32 copies.
        config = copy.copy(config)
        vars(config).update(
            use_precision_aware_optimizer=True,
            use_precision_aware_optimizer_no_fp8_or_ds_fp8=True,
            fp8_recipe=None,
        )
        super().__init__(or_empty(optimizer), config, *args, **kwargs)
        ranges = {
            param: self._get_model_param_range_map(param)["param"] for param in self.model_param_gbuf_map
        }
        self._spans = {param: slice(span.start, span.end) for param, span in ranges.items()}
        self._weights = {param: param.detach().view(-1)[span] for param, span in self._spans.items()}
        # In some releases the parent's views of fp32 weights are not leaves, which an optimizer needs.
        by_dtype = zip(self.model_fp32_groups, self.model_float16_groups, strict=True)
        for group, params in zip(self.optimizer.param_groups, by_dtype, strict=True):
            group["params"] = [self._weights[param] for param in chain(*params)]

    def slices(self) -> list[tuple[Tensor, Tensor, slice | None]]:
        return [(self._weights[param], param, span) for param, span in self._spans.items()]

    def take_over(self, config: Any, model_chunks: Sequence[Any]) -> None:
        super().take_over(config, model_chunks)
        # --log-params-norm sums each rank's `main_param`. --qk-clip would clip a view a second time, so then
        # there is none, and Megatron reads the full weights.
        clips_weights = getattr(model_chunks[0].config, "qk_clip", False)
        for param in chain.from_iterable(buffer.params for buffer in self.buffers):
            if param.dtype != torch.float32 and clips_weights:
                del param.main_param, param.main_param_sharded
            elif param.dtype != torch.float32 and param in self._weights:
                param.main_param = self._weights[param].as_subclass(_MeasuredInFp32)

    def reload_model_params(self, state_dict: dict[str, Any] | None = None) -> None:
        super().reload_model_params()
        if state_dict is not None:
            saved = self._build_model_param_to_state_dict_param_map(state_dict)
            for weight, source in self.optimizer.sources.items():
                self.optimizer.set_master(weight, saved[source.param].reshape(-1)[source.span])

    def state_dict(self) -> dict[str, Any]:
        """Return what is the same on every rank. The parent's version fails on a rank with no slices."""
        groups = self.optimizer.state_dict()["param_groups"]
        for group in groups:
            del group["params"]
        scaler = {"grad_scaler": self.grad_scaler.state_dict()} if self.grad_scaler else {}
        return {"optimizer": {"param_groups": groups}} | scaler

    def sharded_param_state_fsdp_dtensor(self, is_loading: bool = False) -> None:
        raise refusal("ckpt_format", "fsdp_dtensor", "that format belongs to Megatron-FSDP")

    def _saves_remainder(self, weight: Tensor) -> bool:
        """Whether Transformer Engine would save a master as its low 16 bits, which it stores as we do."""
        # With any other recipe, Megatron keeps fp32 masters itself, whatever the flag says.
        applies = self.config.use_precision_aware_optimizer and self.config.fp8_recipe in (None, "delayed")
        return applies and "remainder" in self.optimizer.state[weight]

    def _get_main_param_and_optimizer_states(self, model_param: Tensor) -> dict[str, Tensor]:
        weight = self._weights[model_param]
        saved = self.optimizer.master_to_save(weight, as_remainder=self._saves_remainder(weight))
        return {"param": saved} | self.optimizer.moments(weight)

    def _set_main_param_and_optimizer_states(self, model_param: Tensor, tensors: dict[str, Tensor]) -> None:
        weight, master = self._weights[model_param], tensors["param"]
        self.optimizer.set_moments(weight, tensors)
        # Some formats pass every tensor through an fp32 buffer.
        self.optimizer.set_master(weight, master.short() if self._saves_remainder(weight) else master)
