"""Builds the address table, through which one kernel launch processes many tensors.

A table keeps no tensor alive, so an address may be stale by the next step. Every refresh therefore reads each
tensor's address and size again, and repeats the slow checks for those that changed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_optim.kernels.checks import TensorError, check_batch, check_step, check_storage, check_tensor
from nemo_optim.kernels.formats import StateFormat
from nemo_optim.kernels.interface import Batch
from nemo_optim.kernels.metadata import extents, metadata_of

# Columns. A row is one tensor, cut into chunks that are numbered through the whole table.
FIRST_CHUNK, SIZE = 0, 1
MEASURED, COUNTED = 2, 3
MEASURE_COLUMNS = 4
WEIGHT, GRAD, EXP_AVG, EXP_AVG_SQ, MASTER, STEP, GROUP, OFFSET = range(2, 10)
EXP_AVG_SCALES, EXP_AVG_SQ_SCALES = 10, 11
UPDATE_COLUMNS = 12


class Run(NamedTuple):
    """Consecutive chunks with the same dtypes, which one compiled variant of a kernel handles."""

    dtypes: tuple[torch.dtype, ...]
    first: int
    end: int


@dataclass
class Operands:
    """The tensors behind a table's addresses. Hold this for as long as a kernel uses the table."""

    columns: list[list[Tensor]]
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each tensor whose strides the kernel cannot take, with the temporary copy that it writes instead."""

    def write_back(self) -> None:
        for original, copy in self.copies:
            original.copy_(copy)


class _Table:
    def __init__(self, device: torch.device, chunk: int, width: int) -> None:
        self.device = device
        self.chunk = chunk
        self.rows = np.zeros((0, width), dtype=np.int64)
        self.runs: list[Run] = []
        self.chunks = self.elements = 0
        self.version = 0
        """Goes up whenever `rows` changes."""
        self._layout: list[Any] = []
        self._order = np.zeros(0, dtype=np.int64)
        self._known: dict[int, list[int]] = {}

    def _is_new(self, layout: list[Any]) -> bool:
        if layout == self._layout:
            return False
        self._layout = []  # so that if planning fails partway, the next refresh plans again
        return True

    def _plan(
        self, sizes: list[int], dtypes: list[tuple[torch.dtype, ...]], numbers: dict[int, list[int]]
    ) -> None:
        rank = {variant: place for place, variant in enumerate(dict.fromkeys(dtypes))}
        self._order = np.argsort([rank[variant] for variant in dtypes], kind="stable")
        self.rows = np.zeros((len(sizes), self.rows.shape[1]), dtype=np.int64)
        for column, values in {SIZE: sizes, **numbers}.items():
            self._write(column, values)
        counts = -(-self.rows[:, SIZE] // self.chunk)
        self.rows[:, FIRST_CHUNK] = np.cumsum(counts) - counts
        self.runs, self.chunks, self.elements, self._known = [], 0, sum(sizes), {}
        for variant, members in groupby(range(len(sizes)), key=lambda row: dtypes[self._order[row]]):
            if length := int(counts[list(members)].sum()):
                self.runs.append(Run(variant, self.chunks, self.chunks + length))
                self.chunks += length

    def _update_addresses(
        self,
        column: int,
        tensors: list[Tensor],
        addresses: list[int] | None = None,
        check: Callable[[], None] | None = None,
    ) -> None:
        """Bring one column of addresses up to date."""
        addresses = addresses or list(map(Tensor.data_ptr, tensors))
        known = self._known.get(column) or [-1] * len(tensors)
        if addresses == known:
            return
        for tensor, new, old in zip(tensors, addresses, known, strict=True):
            if new != old:
                check_storage(tensor, self.device)
        if check:
            check()
        self._write(column, addresses)
        self._known[column] = addresses

    def _write(self, column: int, values: list[int]) -> None:
        self.rows[:, column] = np.array(values, dtype=np.int64)[self._order]
        self.version += 1

    def _copy_as(self, tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
        check_storage(tensor, self.device)
        if strides is None:
            return tensor.contiguous()
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class MeasureTable(_Table):
    def __init__(self, device: torch.device, chunk: int) -> None:
        super().__init__(device, chunk, MEASURE_COLUMNS)
        self._non_dense: list[int] = []

    def refresh(self, grads: list[Tensor], counted: list[bool]) -> Operands:
        addresses, *layout = *metadata_of(grads), list(counted)
        if self._is_new(layout):
            for grad in grads:
                check_tensor(grad, "gradient")
            self._non_dense = [row for row, grad in enumerate(grads) if not _is_dense(grad)]
            self._plan([g.numel() for g in grads], [(g.dtype,) for g in grads], {COUNTED: list(counted)})
            self._layout = layout
        grads = list(grads)
        for row in self._non_dense:
            grads[row] = self._copy_as(grads[row], None)
        self._update_addresses(MEASURED, grads, None if self._non_dense else addresses)
        return Operands([grads])


class UpdateTable(_Table):
    """The addresses of each weight, its gradient and its state.

    A kernel walks them in memory order, so any that lacks `exp_avg`'s dense strides is stepped via a copy.
    With narrow moments that order must be row-major, since it decides the blocks and the rounding noise.
    """

    def __init__(self, device: torch.device, chunk: int) -> None:
        super().__init__(device, chunk, UPDATE_COLUMNS)
        self._stride_mismatches: list[tuple[int, int, tuple[int, ...]]] = []

    def refresh(self, batch: Batch) -> Operands:
        # Users may replace weights and gradients, so read all their metadata. State seldom changes, so
        # assume that it is the same while its addresses and sizes are.
        weights, grads = metadata_of(batch.weights), metadata_of(batch.grads)
        state = [[weights.addresses] if c is batch.weights else extents(c) for c in batch.columns()[2:]]
        addresses = dict(enumerate([weights.addresses, grads.addresses, *(s[0] for s in state)], WEIGHT))
        scales = {column: s for column, (_, s) in enumerate(batch.moments(), EXP_AVG_SCALES) if s}
        state += map(extents, scales.values())
        layout = [weights.layout, grads.layout, state, list(batch.groups), list(batch.offsets)]
        if self._is_new(layout):
            check_batch(batch)
            self._stride_mismatches = _find_stride_mismatches(batch)
            variants = zip(
                batch.weights, batch.masters, batch.grads, batch.exp_avgs, batch.exp_avg_sqs, strict=True
            )
            self._plan(
                [weight.numel() for weight in batch.weights],
                [tuple(tensor.dtype for tensor in tensors) for tensors in variants],
                {GROUP: batch.groups, OFFSET: batch.offsets},
            )
            self._layout = layout

        operands = Operands([list(column) for column in batch.columns()])
        for column, row, strides in self._stride_mismatches:
            tensors = operands.columns[column - WEIGHT]
            original, tensors[row] = tensors[row], self._copy_as(tensors[row], strides)
            addresses.pop(column, None)
            if column != GRAD:
                operands.copies.append((original, tensors[row]))

        def check_steps() -> None:
            for step in batch.steps:
                check_step(step, self.device)

        staged = operands.columns[0]
        self._update_addresses(WEIGHT, staged, addresses.get(WEIGHT), check=lambda: _check_disjoint(staged))
        for column, tensors in enumerate(operands.columns[1:], GRAD):
            self._update_addresses(column, tensors, addresses.get(column))
        for column, tensors in scales.items():
            self._update_addresses(column, tensors)
            operands.columns.append(tensors)
        self._update_addresses(STEP, batch.steps, check=check_steps)
        return operands


def _is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a range of memory with no gaps, in any order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _find_stride_mismatches(batch: Batch) -> list[tuple[int, int, tuple[int, ...]]]:
    """Return the column, row and required strides of every tensor that needs a copy."""
    mismatches = []
    for row, tensors in enumerate(zip(*batch.columns(), strict=True)):
        if all(tensor.is_contiguous() for tensor in tensors):
            continue
        narrow = StateFormat(batch.exp_avgs[row].dtype, batch.exp_avg_sqs[row].dtype).is_narrow
        order = torch.contiguous_format if narrow else torch.preserve_format  # which keeps dense strides
        template = torch.empty_like(batch.exp_avgs[row], device="meta", memory_format=order)
        for column, tensor in enumerate(tensors, WEIGHT):
            unused = column == MASTER and tensor.dtype == batch.weights[row].dtype
            axes = zip(tensor.shape, tensor.stride(), template.stride(), strict=True)
            if not unused and any(size > 1 and has != wants for size, has, wants in axes):
                mismatches.append((column, row, template.stride()))
    return mismatches


def _check_disjoint(weights: list[Tensor]) -> None:
    """Refuse weights that overlap in memory, since two threads would write the same element."""
    end = 0
    for weight in sorted(filter(Tensor.numel, weights), key=Tensor.data_ptr):
        if weight.data_ptr() < end:
            raise TensorError(
                weight,
                "it shares memory with another parameter. Tie weights by using one Parameter in both places",
            )
        end = weight.data_ptr() + weight.nbytes
