"""Says where the rows of each of our tensors lie among Transformers' tensors, for import and for export."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nemo_optim.training.config.architecture import Architecture
from nemo_optim.training.config.families.family import Family


class Rows(NamedTuple):
    """A run of rows that one of our tensors shares with one of Transformers'. A row is an output channel."""

    theirs: str
    their_first: int
    our_index: tuple[int, ...]
    """The first row's index in our full tensor. A gated MLP's has two numbers: gate or up, and the row."""
    length: int


class Conversion(NamedTuple):
    runs: list[Rows]
    transposed: bool
    """Whether Transformers stores the rows as columns."""

    def their_shapes(self, our_shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Return the shapes of Transformers' tensors, before any transposition."""
        width = our_shape[len(self.runs[0].our_index) :]
        return {
            name: (sum(run.length for run in self.runs if run.theirs == name), *width)
            for name in dict.fromkeys(run.theirs for run in self.runs)
        }


def conversion(name: str, shape: Sequence[int], architecture: Architecture, family: Family) -> Conversion:
    """Describe our full tensor of this name and shape."""
    module, _, kind = name.rpartition(".")
    if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", module)):
        return Conversion([Rows(f"{family.modules[module]}.{kind}", 0, (0,), shape[0])], False)
    names = [f"{family.layers}.{match[1]}.{part}.{kind}" for part in family.layer_modules[match[2]].split()]
    if module.endswith("linear_qkv"):
        runs = _qkv_rows(names, architecture)
    elif module.endswith("linear_fc1") and architecture.is_gated:
        runs = [Rows(theirs, 0, (half, 0), shape[1]) for half, theirs in enumerate(names)]
    else:
        runs = [Rows(names[0], 0, (0,), shape[0])]
    return Conversion(runs, family.transposed and len(shape) > 1)


def _qkv_rows(names: list[str], model: Architecture) -> list[Rows]:
    """megatron-core has each group's queries, key and value in turn. Transformers sorts them by kind."""
    groups, width = model.num_query_groups, model.kv_channels
    counts = (model.num_attention_heads // groups * width, width, width)
    runs = []
    for kind, count in enumerate(counts):
        before = sum(counts[:kind])
        theirs, start = (names[kind], 0) if len(names) == 3 else (names[0], before * groups)
        runs += [Rows(theirs, start + n * count, (n * sum(counts) + before,), count) for n in range(groups)]
    return runs
