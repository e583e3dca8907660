"""Keeps a copy of an address table on the device, in a way that a CUDA graph can capture."""

import torch
from torch import Tensor

from nemo_optim.kernels.interface import is_capturing
from nemo_optim.kernels.table import MeasureTable, UpdateTable

_SPARES = 16
"""Pinned buffers that an eager step sets aside for captures. A captured step uses up to two per table."""


class Upload:
    """Holds a table's rows on the device, with a scratch buffer for the kernels.

    A CUDA graph keeps raw addresses, so a buffer that a graph has used is never freed or overwritten. If the
    table changes during a capture, as it does for new gradients, the graph records the upload and repeats it
    at each replay. That needs pinned memory. Pinning may break a capture, so spare buffers are pinned before.
    """

    def __init__(self, table: MeasureTable | UpdateTable) -> None:
        self._table = table
        self._version = -1
        self._rows = self._scratch = torch.empty(0, device="cpu")
        self._spares: list[Tensor] = []
        self._captured: list[Tensor] = []

    def current(self, scratch_size: int) -> tuple[Tensor, Tensor]:
        """Return the table's rows on the device, and a buffer of `scratch_size` fp32 elements."""
        table, device = self._table, self._table.device
        stale = self._version != table.version
        if is_capturing(device):
            # A captured upload runs only at a replay, so it must not count as done for eager steps.
            rows, scratch = self._upload_in_graph(scratch_size) if stale else (self._rows, self._scratch)
            self._captured += [rows, scratch]
            return rows, scratch
        if stale:
            # torch's pinned allocator does not reuse the source until the copy has run.
            self._rows = self._send(self._pinned(table.rows.size))
            self._scratch = torch.empty(scratch_size, dtype=torch.float32, device=device)
            self._version = table.version
        if len(self._spares) < _SPARES or len(self._spares[0]) < table.rows.size:
            self._spares = list(self._pinned(_SPARES, table.rows.size))
        if device.type == "cuda":
            for tensor in (self._rows, self._scratch):
                tensor.record_stream(torch.cuda.current_stream(device))
        return self._rows, self._scratch

    def _upload_in_graph(self, scratch_size: int) -> tuple[Tensor, Tensor]:
        size = self._table.rows.size
        if not self._spares or len(self._spares[0]) < size:
            raise RuntimeError(
                "No pinned memory is ready for this capture's table of addresses. Run one eager step with "
                f"the same parameters first, and again after every {_SPARES // 2} captured steps"
            )
        source = self._spares.pop()[:size]
        self._captured.append(source)
        return self._send(source), torch.empty(scratch_size, dtype=torch.float32, device=self._table.device)

    def _send(self, source: Tensor) -> Tensor:
        source.numpy()[:] = self._table.rows.reshape(-1)
        return source.to(self._table.device, non_blocking=True, copy=True)

    def _pinned(self, *shape: int) -> Tensor:
        return torch.empty(
            shape, dtype=torch.int64, device="cpu", pin_memory=self._table.device.type == "cuda"
        )
