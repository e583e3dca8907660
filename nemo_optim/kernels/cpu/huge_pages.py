"""Asks Linux for huge pages, which avoid most TLB misses in a pass over a large CPU tensor."""

import ctypes
import mmap
from functools import cache
from typing import Any

from torch import Tensor

_MIN_BYTES = 1 << 21


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Request huge pages for a tensor that has not been written yet. This changes only the speed."""
    if fresh.is_cpu and fresh.nbytes >= _MIN_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        length = (fresh.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return fresh


@cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
