"""Keeps a copy of an address table on the device, in a way that a CUDA graph can capture."""

import torch
from torch import Tensor

from nemo_optim.kernels.interface import is_capturing
from nemo_optim.kernels.table import MeasureTable, UpdateTable

_SPARES = 16
"""Captured uploads that may follow one eager step. A step makes up to two of one table."""


class Upload:
    """A table's rows on the device, and a scratch buffer to go with them.

    A graph keeps raw addresses, so whatever one has seen is never freed or overwritten here. Addresses that
    are new in a capture, as those of its gradients are, become a copy that the graph repeats at each replay.
    The source of that copy must be pinned, and pinning may break a capture, so spares are pinned beforehand.
    """

    def __init__(self, table: MeasureTable | UpdateTable) -> None:
        self._table = table
        self._version = -1
        self._rows = self._scratch = torch.empty(0, device="cpu")
        self._spares: list[Tensor] = []
        self._captured: list[Tensor] = []

    def current(self, scratch_size: int) -> tuple[Tensor, Tensor]:
        """The rows, and `scratch_size` fp32 elements."""
        table, device = self._table, self._table.device
        stale = self._version != table.version
        if is_capturing(device):
            # What is uploaded here arrives only with a replay, so eager steps must not take it as done.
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
