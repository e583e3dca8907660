"""Sharded Muon for a model's hidden matrices, and the distributed Adam for the rest, as one optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from nemo_optim.diagnostics import naming_errors
from nemo_optim.kernels.checks import TensorError
from nemo_optim.kernels.interface import StepDecision, is_capturing
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.optimizers.dtypes import DType, read_ns_dtype
from nemo_optim.optimizers.hyperparameters import check_amounts
from nemo_optim.optimizers.moments import MOMENTUM
from nemo_optim.optimizers.muon.groups import describe_guess, divide
from nemo_optim.optimizers.muon.matrices import MatrixSpec, check_matrix, matrix_spec
from nemo_optim.optimizers.muon.rule import MuonRule, Operand
from nemo_optim.optimizers.muon.settings import ADAM_KEYS, MUON_KEYS, read_muon_settings
from nemo_optim.optimizers.sharded.options import read_flags
from nemo_optim.optimizers.state_dicts import TENSOR_KEYS
from nemo_optim.parallel.agreement import is_same_on_all_ranks
from nemo_optim.parallel.gatherer import FlatWeights
from nemo_optim.parallel.model import is_expert
from nemo_optim.torch_internals import has_native_bf16


class DistributedMuon(DistributedFusedAdam):
    """Muon for groups with `use_muon=True` and AdamW for the others, under one norm, clip and skip.

    Each data-parallel rank owns whole matrices, and a slice of Adam's state. It reduces the gradients itself,
    so do not wrap the model in DDP. The arguments up to `adjust_lr_fn` are `torch.optim.Muon`'s. The others,
    and all methods, are `DistributedFusedAdam`'s, except for those below. docs/muon.md describes the groups.

    Args:
        ns_dtype: The dtype of the Newton-Schulz iteration. None means bf16 where the device has instructions
            for it, and else fp32.
        adam_eps: The `eps` of the Adam groups.
    """

    has_muon = True
    oldest_format = 2
    _tensor_keys = (*TENSOR_KEYS, MOMENTUM.name)
    _for_fsdp = "Leave FSDP out, or use MegatronFusedAdam, which steps their shards with Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        *,
        ns_dtype: DType = None,
        betas: Sequence[float] = (0.9, 0.999),
        adam_eps: float = 1e-8,
        max_norm: float | None = 0.0,
        norm_type: float = 2,
        grad_sync_dtype: DType = None,
        process_group: ProcessGroup | None = None,
        model_parallel_group: ProcessGroup | None = None,
        tensor_parallel_group: ProcessGroup | None = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        param_sync_lookahead: int | None = None,
        bucket_cap_mb: float = 100.0,
        store_params: bool = True,
        store_param_remainders: bool | None = None,
        backend: str = "auto",
    ) -> None:
        check_amounts({"adam_eps": adam_eps}, "adam_eps")
        values = momentum, nesterov, ns_coefficients, ns_steps, adjust_lr_fn, None, 0
        settings = dict(zip(MUON_KEYS, values, strict=True), eps=eps, weight_decay=weight_decay)
        self._muon_defaults = read_muon_settings(settings) | {"eps": eps}
        self._ns_dtype, self._rule = read_ns_dtype(ns_dtype), MuonRule(backend)
        self._specs: dict[Tensor, MatrixSpec] = {}
        """Muon's parameters, as the latest step found them."""
        super().__init__(
            params,
            lr,
            betas=betas,
            eps=adam_eps,
            weight_decay=weight_decay,
            max_norm=max_norm,
            norm_type=norm_type,
            grad_sync_dtype=grad_sync_dtype,
            process_group=process_group,
            model_parallel_group=model_parallel_group,
            tensor_parallel_group=tensor_parallel_group,
            average_grad_sync=average_grad_sync,
            overlap_grad_sync=overlap_grad_sync,
            overlap_param_sync=overlap_param_sync,
            param_sync_lookahead=param_sync_lookahead,
            bucket_cap_mb=bucket_cap_mb,
            store_params=store_params,
            store_param_remainders=store_param_remainders,
            backend=backend,
        )

    @property
    def ns_dtype(self) -> torch.dtype:
        """The dtype in which the matrices are orthogonalized on their present device."""
        return self._ns_dtype or (torch.bfloat16 if has_native_bf16(self.device) else torch.float32)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or two if it leaves `use_muon` out and has parameters for both rules. Collective."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, not {type(param_group).__name__}")
        count, guesses = len(self.param_groups), param_group.get("use_muon") is None
        given = {key: value for key, value in param_group.items() if key not in ("params", "param_names")}
        groups = divide(param_group) if guesses else [param_group]
        try:
            for group in groups:
                self._fill_in(group)
                super().add_param_group(group)
        except (ValueError, TypeError):
            del self.param_groups[count:]
            # The caller may mend the group and add it again, so it must not keep one rule's defaults.
            for key in param_group.keys() - {"params", "param_names"}:
                del param_group[key]
            param_group.update(given)
            raise
        if guesses and groups[0]["use_muon"]:
            self.grads.warn_once(describe_guess(groups[0]))

    def _fill_in(self, group: dict[str, Any]) -> None:
        """Give a Muon group Muon's defaults. torch then adds `self.defaults`, which are Adam's."""
        group.update(read_flags(use_muon=group["use_muon"]))
        if group["use_muon"]:
            settings = self.defaults | self._muon_defaults | group
            group.update(read_muon_settings(settings), eps=settings["eps"])
        elif "adam_eps" in group:
            if "eps" in group:
                raise ValueError("In a group for Adam, eps and adam_eps are the same setting. Give only one")
            group["eps"] = group.pop("adam_eps")

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        self._warn_of_unused_keys(group)
        with naming_errors(self):
            for param in group["params"] if group["use_muon"] else ():
                if not is_lazy(param):
                    check_matrix(param)

    def _warn_of_unused_keys(self, group: dict[str, Any]) -> None:
        if group["use_muon"]:
            differ = (key for key in ADAM_KEYS if _plain(group[key]) != _plain(self.defaults[key]))
            unused = [*differ, *({"adam_eps"} & group.keys())]
        else:
            unused = [key for key in (*MUON_KEYS, "adam_eps") if key in group]
        for key in unused:
            self.grads.warn_once(f"{key} has no effect in a group with use_muon={group['use_muon']}.")
        if "ns_dtype" in group:
            self.grads.warn_once("ns_dtype has no effect in a group. Pass it to the optimizer.")

    def _find_specs(self) -> dict[Tensor, MatrixSpec]:
        model, data = self.grads.parallelism, self.process_group
        return {
            param: matrix_spec(param, group, model, data)
            for group in self.param_groups
            if group["use_muon"]
            for param in group["params"]
            if not is_lazy(param)
        }

    def unsliced_costs(self) -> dict[Tensor, int]:
        with naming_errors(self):
            return {param: spec.cost for param, spec in self._find_specs().items()}

    def before_step(self) -> None:
        if is_capturing(self.device):
            raise RuntimeError(
                "A CUDA graph of DistributedMuon's step would freeze the learning rate. Capture only the "
                "forward and backward passes"
            )
        super().before_step()
        for group in self.param_groups:
            if group["use_muon"]:
                read_muon_settings(group)
            self._warn_of_unused_keys(group)
        specs = self._find_specs()
        self._check_rules_unchanged(specs)
        if list(specs.values()) != list(self._specs.values()):
            self._check_tensor_ranks_agree(specs)
        self._specs = specs

    def _check_rules_unchanged(self, specs: dict[Tensor, MatrixSpec]) -> None:
        owned = {bucket.params[0] for bucket in self._layout.buckets if bucket.owner is not None}
        for param in params_of(self):
            if param in self._layout and (param in owned) != (param in specs):
                raise TensorError(
                    param,
                    "its use_muon has changed since its state was laid out. Change it back, or build a new "
                    "optimizer",
                )

    def _check_tensor_ranks_agree(self, specs: dict[Tensor, MatrixSpec]) -> None:
        """Ranks that exchange shards must own the same matrices, or they would wait for each other."""
        for ranks, expert in dict.fromkeys((spec.tensor_group, is_expert(p)) for p, spec in specs.items()):
            signature = [
                (spec._replace(tensor_group=None), spec.tensor_group is None, param.requires_grad)
                for param, spec in specs.items()
                if is_expert(param) == expert
            ]
            if not is_same_on_all_ranks((signature, self.ns_dtype), self.device, ranks):
                raise ValueError(
                    "The tensor-parallel ranks passed different matrices to Muon. Their order, shapes, "
                    "partition_dim, split_sizes and requires_grad must agree, and so must ns_dtype"
                )

    def _update(
        self, weights: FlatWeights, groups: dict[Tensor, int], hyperparams: Tensor, decision: StepDecision
    ) -> None:
        operands = [
            Operand(weights[param], state.grads[0], state.shard_of(param), groups[param], self._specs[param])
            for bucket, state in self._sharded.buckets.items()
            if bucket.owner is not None and (param := bucket.params[0]) in groups
        ]
        others = {param: group for param, group in groups.items() if param not in self._specs}
        super()._update(weights, others, hyperparams, decision)
        self._rule.update(operands, self.param_groups, decision, self.ns_dtype)


def _plain(value: Any) -> Any:
    return tuple(value) if hasattr(value, "__len__") else value
