"""Reads the state dicts of Adam and Muon optimizers, ours and others', into one checked form.

Format 1 is torch's layout with a top-level `format_version`. A parameter's entry holds `step`, `exp_avg`,
`exp_avg_sq`, and at most one of `master` (fp32) and `remainder` (int16, or the same integers in fp32).

Format 2 adds 8-bit moments, each with `_codes` and `_scales` after its name, and Muon, whose groups have
`use_muon` and whose matrices have a `momentum_buffer` in place of the moments. State with neither is still
saved as format 1, which older releases read.
"""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_optim.checkpoint.versions import check_format_version
from nemo_optim.kernels.formats import MOMENT_KEYS, MOMENTS, SCALE_KEYS, has_codes
from nemo_optim.optimizers.hyperparameters import check_settings
from nemo_optim.optimizers.masters import MASTER_KEYS, stored_master
from nemo_optim.optimizers.moments import (
    MOMENTUM,
    describe_misfit,
    moments_in,
    widened,
    with_global_scales,
    with_scales_beside_codes,
    without_stale_codes,
)
from nemo_optim.optimizers.muon.settings import ADAM_KEYS, is_muon, read_muon_settings
from nemo_optim.parallel.dtensors import is_dtensor, saved_shard
from nemo_optim.torch_internals import local_tensor, sharded_like, wait_for_collective

FORMAT_VERSION = 2
TENSOR_KEYS = (*MOMENT_KEYS, *MASTER_KEYS)
_KNOWN_KEYS = {"step", "param", *TENSOR_KEYS}
"""The keys of a parameter's entry that we read. `param` is the master of apex's distributed Adam."""
_NOT_SETTINGS = {"params", "step", "max_norm"}
_TORCH_SWITCHES = {"amsgrad", "maximize", "foreach", "fused", "capturable", "differentiable"}
_ADAM_SAVES = "an Adam optimizer, which saves exp_avg, exp_avg_sq and a step"
_MUON_SAVES = "Muon, which saves a momentum_buffer"


class SavedState(NamedTuple):
    settings: list[dict[str, Any]]
    """What to set in each parameter group."""
    state: dict[Tensor, dict[str, Any]]
    """Each parameter's entry. `step` is a number, and the tensors, or their shards, are not copied yet."""
    extras: dict[Tensor, dict[str, Any]]
    """Copies of any extra keys that the user has put in a parameter's entry."""
    other: dict[Any, Any]
    """Copies of what `optimizer.state` held under keys that are not parameters."""

    @property
    def has_masters(self) -> bool:
        return any(stored_master(entry) is not None for entry in self.state.values())


def index_state(state: Mapping[Any, Any], params: list[Tensor]) -> dict[Any, Any]:
    """Replace each parameter among the keys by its index, as torch does when it saves."""
    indexed = {
        index: without_stale_codes(state[param]) for index, param in enumerate(params) if state.get(param)
    }
    return indexed | {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def format_version(state: Mapping[Any, Any]) -> int:
    """Return the oldest format that can hold some saved state."""
    return (
        FORMAT_VERSION if any(isinstance(entry, dict) and has_codes(entry) for entry in state.values()) else 1
    )


def make_reshardable(state: dict[Any, Any], all_fp32: bool) -> dict[Any, Any]:
    """Return saved state in a form that torch's tools can gather, send and reshard, with the same values.

    Remainders become fp32, as neither NCCL nor gloo can send int16. `all_fp32` is for FSDP1, which gathers
    only state that is all of one dtype and one shape.
    """

    def convert(entry: dict[str, Any]) -> dict[str, Any]:
        entry = widened(entry) if all_fp32 else with_global_scales(entry)
        remainder: Any = entry.get("remainder")
        if getattr(remainder, "dtype", None) == torch.int16:
            entry["remainder"] = sharded_like(remainder, local_tensor(remainder).float())
        return entry

    return {key: convert(entry) if isinstance(entry, dict) else entry for key, entry in state.items()}


def check_version(state_dict: dict[str, Any], shard: bool = False) -> None:
    if "shard" in state_dict and not shard:
        raise ValueError(
            "This is one rank's shard of a sharded optimizer. Save the full state, with state_dict()"
        )
    if missing := {"state", "param_groups"} - state_dict.keys():
        raise ValueError(f"This is not an optimizer's state dict: it lacks {sorted(missing)}")
    check_format_version("This state dict", state_dict.get("format_version", 1), FORMAT_VERSION)


def pair_up(
    groups: list[dict[str, Any]], saved_groups: list[dict[str, Any]]
) -> Iterator[tuple[Tensor, Any, dict[str, Any]]]:
    """Yield each parameter with its key in the saved state and its saved group."""
    sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"The state dict's groups have {saved_sizes} parameters, but this optimizer's have {sizes}. "
            "Build the optimizer with the groups that it was saved with"
        )
    for group, saved in zip(groups, saved_groups, strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            yield param, key, saved


def check_shape(
    param: Tensor,
    key: str,
    shape: tuple[int, ...],
    name: Callable[[Tensor], str],
    needed: tuple[int, ...] | None = None,
) -> None:
    if tuple(shape) != (needed := needed or tuple(param.shape)):
        raise ValueError(
            f"The state dict does not fit {name(param)}: the saved {key} has shape {tuple(shape)}, "
            f"where {needed} is needed. Nothing was loaded"
        )


def _check_same_rules(
    groups: list[dict[str, Any]], saved_groups: list[dict[str, Any]], has_muon: bool
) -> None:
    for index, (group, saved) in enumerate(zip(groups, saved_groups, strict=False)):
        if is_muon(saved) != is_muon(group) and (has_muon or is_muon(saved)):
            theirs, ours = ("Muon", "Adam") if is_muon(saved) else ("another rule", "Muon")
            raise ValueError(
                f"Group {index} was saved by {theirs}, and here {ours} steps it. The state of one is of no "
                "use to the other. Build the optimizer as it was, or load only the model's weights"
            )


def read_settings(
    groups: list[dict[str, Any]], saved_groups: list[dict[str, Any]], has_muon: bool
) -> list[dict[str, Any]]:
    """Check saved groups, and return the settings to load from each.

    Args:
        has_muon: Whether the optimizer can step with Muon. An Adam ignores Muon's keys in its groups.
    """
    _check_same_rules(groups, saved_groups, has_muon)
    result = []
    for group, saved in zip(groups, saved_groups, strict=True):
        if has_muon and is_muon(group):
            saved = {k: v for k, v in saved.items() if k not in ADAM_KEYS} | read_muon_settings(group | saved)
        elif "betas" not in saved or not {"amsgrad", "bias_correction"} & saved.keys():
            raise ValueError(f"A saved group has the keys {sorted(saved)}. It is not from an Adam optimizer")
        check_settings({**group, **saved})
        settings = deepcopy({k: v for k, v in saved.items() if k not in _NOT_SETTINGS | _TORCH_SWITCHES})
        if has_muon:  # An Adam saves a use_muon that it has ignored.
            settings.pop("use_muon", None)
        if "decoupled_weight_decay" in settings:
            settings["adam_w_mode"] = settings.pop("decoupled_weight_decay")
            settings["bias_correction"] = True
        if "lr" in settings:
            settings["lr"] = float(settings["lr"])
        result.append(settings)
    return result


def read_state_dict(
    state_dict: dict[str, Any],
    groups: list[dict[str, Any]],
    name: Callable[[Tensor], str],
    shard_sizes: dict[Tensor, int] | None = None,
    has_muon: bool = False,
) -> SavedState:
    """Read our format, torch's Adam, AdamW and Muon, apex's FusedAdam, or its distributed Adam's format 2."""
    if state_dict.get("format", 2) != 2 or "gathered_states" in state_dict:
        raise ValueError(
            "This is apex's deprecated format 1. Load it with apex and save it again as format 2"
        )
    check_version(state_dict, shard_sizes is not None)
    entries, state, extras = dict(state_dict["state"]), {}, {}
    shared_step = entries.pop("step", None) if "format" in state_dict else entries.get("step")
    pairs = list(pair_up(groups, state_dict["param_groups"]))
    _check_same_rules(groups, state_dict["param_groups"], has_muon)
    for param, key, saved_group in pairs:
        full_entry, muon = entries.pop(key, None) or {}, has_muon and is_muon(saved_group)
        known = _KNOWN_KEYS | {MOMENTUM.name} if muon else _KNOWN_KEYS
        if extra := {k: v for k, v in full_entry.items() if k not in known}:
            extras[param] = {k: _copy_to(v, param.device) for k, v in extra.items()}
        # torch's set_state_dict gives an empty dict for each key that a flattened checkpoint lacks.
        entry = {k: v for k, v in full_entry.items() if k in known and not isinstance(v, dict)}
        if not entry:
            continue
        _check_one_form(full_entry, param, name)
        # torch keeps a step count per parameter, apex's FusedAdam per group, and its distributed Adam one.
        step = entry.get("step", saved_group.get("step") if shared_step is None else shared_step)
        step = 1 if muon and step is None else step  # torch's Muon keeps none, and the update needs none
        moments = (MOMENTUM,) if muon else MOMENTS
        tensors: dict[str, Any] = {k: entry.get(k) for m in moments for k in m.keys_with(m.key_in(entry))}
        if step is None or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
            raise ValueError(
                f"The saved state of {name(param)} has the keys {sorted(full_entry)}. It is not from "
                + (_MUON_SAVES if muon else _ADAM_SAVES)
            )
        tensors |= read_saved_master(entry, param, name)
        for role, tensor in tensors.items():
            if role not in SCALE_KEYS:
                check_shape(param, role, tensor.shape, name, (shard_sizes[param],) if shard_sizes else None)
        state[param] = {"step": float(step)} | _own_shards(param, tensors, name)
    settings = read_settings(groups, state_dict["param_groups"], has_muon)
    return SavedState(settings, state, extras, deepcopy(entries))


def _check_one_form(entry: dict[str, Any], param: Tensor, name: Callable[[Tensor], str]) -> None:
    """Refuse an entry that torch's `set_state_dict` has built for an optimizer with other moments.

    From a full state dict it adds the saved keys to the optimizer's own, and with `broadcast_from_rank0` it
    does so on one rank only. From a flattened one it takes just the optimizer's keys.
    """
    for moment in MOMENTS:
        forms = [entry[key] for key in (moment.name, moment.codes) if key in entry]
        if len(forms) > 1 or any(isinstance(form, dict) for form in forms):
            raise ValueError(
                f"The saved {moment.name} of {name(param)} is not stored as this optimizer's is. torch's "
                "set_state_dict cannot convert to or from 8 bits if the state dict is flattened, or with "
                "full_state_dict=True. Load it into an optimizer with the saved dtype, and pass that one's "
                "state_dict() to load_state_dict(). Nothing was loaded"
            )


def _own_shards(
    param: Tensor, tensors: dict[str, Tensor], name: Callable[[Tensor], str]
) -> dict[str, Tensor]:
    """Check the scales among a parameter's saved tensors, and return this rank's part of each tensor."""
    tensors = with_scales_beside_codes(tensors)
    local = {
        role: wait_for_collective(local_tensor(t)) if is_dtensor(t) else t for role, t in tensors.items()
    }
    for moment in moments_in(local):
        if problem := describe_misfit(moment, local, local[moment.key_in(local)].shape):
            raise ValueError(
                f"The state dict does not fit {name(param)}: the saved {problem}. Nothing was loaded"
            )
    for moment in MOMENTS:  # A full tensor's blocks are not the shard's.
        if is_dtensor(param) and moment.codes in tensors and not is_dtensor(tensors[moment.codes]):
            tensors |= widened({key: tensors.pop(key) for key in (moment.codes, moment.scales)})
    return {
        role: local[role] if role in SCALE_KEYS else saved_shard(param, role, t)
        for role, t in tensors.items()
    }


def _copy_to(value: Any, device: torch.device) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else deepcopy(value)


def read_saved_master(
    entry: dict[str, Any], param: Tensor, name: Callable[[Tensor], str]
) -> dict[str, Tensor]:
    """Return the master in a saved entry, if there is one, under its key and in its own dtype."""
    for key, dtype in MASTER_KEYS.items():
        if key in entry:
            if entry[key].dtype not in (dtype, torch.float32):
                raise ValueError(
                    f"The saved {key} of {name(param)} is {entry[key].dtype}, not {dtype}. Something cast "
                    "the state dict after it was saved. Load the original"
                )
            return {key: sharded_like(entry[key], local_tensor(entry[key]).to(dtype))}
    master = entry.get("param")  # apex's distributed Adam
    if master is None:
        return {}
    return {"remainder": master} if master.dtype == torch.int16 else {"master": master.float()}
