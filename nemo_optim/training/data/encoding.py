"""Tokenizes documents of any length in bounded memory, with the same result as encoding them whole.

A long document is cut into segments. Each is encoded after some context, the end of the previous segment,
whose tokens are then dropped. A cut is kept only if the segment leaves the context's tokens unchanged, and
if those end as the previous segment's did. Otherwise the two segments are encoded as one.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nemo_optim.training.data.reading import Block
from nemo_optim.training.errors import ConfigError

Tokens = NDArray[np.integer]
_T = TypeVar("_T")

_SEGMENT = 16381
"""Characters, as are the next three. A prime, so that cuts in a text that repeats try each phase in turn."""
_CONTEXT, _BATCH, _LONGEST = 2**8, 2**20, 2**21
_TRIES = 64
_WORD_END = re.compile(r"(?<=\S)\s")


class UnsplittableTextError(ConfigError):
    pass


class _Segment(NamedTuple):
    context: str
    text: str
    last: bool


def encode_bytes(blocks: Iterable[Block], end: list[int]) -> Iterator[Tokens]:
    ending = bytes(end)
    for batch in _batches((data + ending if last else data for data, last in blocks), len):
        yield np.frombuffer(b"".join(batch), dtype=np.uint8)


def encode_text(blocks: Iterable[Block], backend: Any, end: list[int]) -> Iterator[Tokens]:
    def encode(*texts: str) -> list[list[int]]:
        return [found.ids for found in backend.encode_batch_fast(texts, add_special_tokens=False)]

    held, held_ids, held_skip = _Segment("", "", True), list[int](), 0
    for batch in _batches(_segments(blocks, encode), lambda segment: len(segment.text)):
        tokens: list[int] = []
        contexts = iter(encode(*(segment.context for segment in batch if segment.context)))
        for segment, ids in zip(batch, encode(*(p.context + p.text for p in batch)), strict=True):
            context = next(contexts) if segment.context else []
            tail = context[len(context) // 2 :]
            if ids[: len(context)] == context and held_ids[len(held_ids) - len(tail) :] == tail:
                tokens += held_ids[held_skip:]
                held, held_ids, held_skip = segment, ids, len(context)
            else:
                held = _Segment(held.context, held.text + segment.text, segment.last)
                before, (held_ids,) = held_ids[:held_skip], encode(held.context + held.text)
                if len(held.text) > _LONGEST or held_ids[:held_skip] != before:
                    raise UnsplittableTextError(
                        f"{len(held.text):,} characters that start with {held.text[:40]!r} have no place to "
                        "cut them without changing their tokens. Add line breaks."
                    )
            if segment.last:
                tokens += held_ids[held_skip:] + end
                held_ids, held_skip = [], 0
        yield np.array(tokens, dtype=np.int32)


def _segments(blocks: Iterable[Block], encode: Callable[..., list[list[int]]]) -> Iterator[_Segment]:
    context = text = ""
    for data, last in blocks:
        text, start = text + data.decode(), 0
        while len(text) - start > _SEGMENT + 3 * _CONTEXT:
            cut = _find_cut(text, start + _SEGMENT, encode)
            yield _Segment(context, text[start:cut], False)
            context, start = text[cut - _CONTEXT : cut], cut
        text = text[start:]
        if last:
            yield _Segment(context, text, True)
            context = text = ""


def _find_cut(text: str, near: int, encode: Callable[..., list[list[int]]]) -> int:
    """Find a cut that will most likely be kept: the end of a word, or else of any token."""
    words = (match.start() for match in _WORD_END.finditer(text, near, near + _CONTEXT))
    for cut in chain(words, range(near, near + _TRIES)):
        context, both = encode(text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT])
        if both[: len(context)] == context:
            return cut
    return near


def _batches(items: Iterable[_T], size: Callable[[_T], int]) -> Iterator[list[_T]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item) + 64  # an empty record takes memory too
        if total >= _BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
