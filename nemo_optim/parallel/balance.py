"""Divides indivisible work among ranks."""

import heapq
from collections.abc import Mapping, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def balance(costs: Mapping[_T, int], loads: Sequence[int]) -> dict[_T, int]:
    """Return each item's rank. The costliest item goes first, and each to the rank with the least so far.

    Saved shards depend on the result, so it must stay the same in every release.

    Args:
        loads: The cost that each rank carries already.
    """
    heap, ranks = sorted((load, rank) for rank, load in enumerate(loads)), {}
    for item in sorted(costs, key=lambda item: -costs[item]):
        load, ranks[item] = heap[0]
        heapq.heapreplace(heap, (load + costs[item], ranks[item]))
    return ranks
