"""Asks Linux for huge pages, which spare a pass over large CPU tensors most of its address translations."""

import ctypes
import mmap
from functools import cache
from typing import Any

from torch import Tensor

_MIN_BYTES = 1 << 21


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Takes a tensor that has not been written yet. This is only a hint, and changes no result."""
    if fresh.is_cpu and fresh.nbytes >= _MIN_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        length = (fresh.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return fresh


@cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
