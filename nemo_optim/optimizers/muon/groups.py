"""Decides between Muon and Adam for the parameters of a group that does not set `use_muon`."""

import re
from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from nemo_optim.optimizers.muon.settings import ADAM_KEYS, MUON_KEYS

_NOT_HIDDEN = re.compile(r"emb|(^|[._])(wte|wpe|head|classifier|score|output_layer)([._]|$)|^output\.")
"""The usual names of embeddings and heads."""
_LISTED = 8


def divide(group: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a group with `use_muon` set, or one for Muon and one for Adam if it has parameters for both."""
    params = group["params"]
    if isinstance(params, set):
        return [group | {"use_muon": False}]  # which torch refuses
    entries = [params] if isinstance(params, Tensor) else list(params)
    if len(names := group.get("param_names", ())) == len(entries):
        entries = [(name, e) if isinstance(e, Tensor) else e for name, e in zip(names, entries, strict=True)]
    halves: dict[bool, list[Any]] = {True: [], False: []}
    for entry in entries:
        halves[_looks_hidden(*entry if isinstance(entry, tuple) else ("", entry))].append(entry)
    if all(halves.values()):
        left_out = {True: (*ADAM_KEYS, "adam_eps"), False: (*MUON_KEYS, "eps")}
        return [
            {key: value for key, value in group.items() if key not in left_out[use_muon]}
            | {"params": half, "use_muon": use_muon}
            for use_muon, half in halves.items()
        ]
    group.update(params=entries, use_muon=bool(halves[True]))
    return [group]


def _looks_hidden(name: str, param: Any) -> bool:
    if is_lazy(param):
        raise ValueError(
            "A lazy parameter has no shape yet, so it cannot be given to Muon or to Adam. Set use_muon in "
            "its group, or run the model once before building the optimizer"
        )
    if not isinstance(param, Tensor) or param.dim() != 2:
        return False
    return not (getattr(param, "is_embedding_or_output_parameter", False) or _NOT_HIDDEN.search(name.lower()))


def describe_guess(group: dict[str, Any]) -> str:
    """Write the warning that lists what `divide` gave to Muon. A tensor does not say what it is used for."""
    kinds: Counter[str] = Counter()
    names = group.get("param_names") or [""] * len(group["params"])
    for name, param in zip(names, group["params"], strict=True):
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        kinds[f"{pattern} {tuple(param.shape)}".strip()] += 1
    # An embedding is usually the only matrix of its kind, so the rarest come first.
    listed = [f"{count} of {kind}" for kind, count in sorted(kinds.items(), key=lambda item: item[1])]
    more = f", and {len(listed) - _LISTED} more kinds" if listed[_LISTED:] else ""
    return (
        f"use_muon is not set, so these matrices go to Muon: {', '.join(listed[:_LISTED])}{more}. An "
        "embedding or an output head among them trains better with Adam. Set use_muon in every group, to "
        "False for those."
    )
