"""Documents of any length to tokens, in bounded memory and exactly as a tokenizer would encode them whole.

A long document is cut into pieces. Each is encoded behind the end of the piece before, its lead-in, whose
tokens are then dropped. A cut stands only if what follows it leaves the lead-in's tokens as they are, and if
those end as the piece before did. Otherwise the two pieces are encoded as one.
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

_PIECE = 16381
"""Characters, as are the next three. A prime, so that cuts in a text that repeats try each phase in turn."""
_LEAD, _BATCH, _LONGEST = 2**8, 2**20, 2**21
_TRIES = 64
_WORD_END = re.compile(r"(?<=\S)\s")


class UncuttableText(ConfigError):
    pass


class _Piece(NamedTuple):
    lead: str
    text: str
    last: bool


def encode_bytes(blocks: Iterable[Block], end: list[int]) -> Iterator[Tokens]:
    ending = bytes(end)
    for batch in _batches((data + ending if last else data for data, last in blocks), len):
        yield np.frombuffer(b"".join(batch), dtype=np.uint8)


def encode_text(blocks: Iterable[Block], backend: Any, end: list[int]) -> Iterator[Tokens]:
    def encode(*texts: str) -> list[list[int]]:
        return [found.ids for found in backend.encode_batch_fast(texts, add_special_tokens=False)]

    held, held_ids, held_skip = _Piece("", "", True), list[int](), 0
    for batch in _batches(_pieces(blocks, encode), lambda piece: len(piece.text)):
        tokens: list[int] = []
        leads = iter(encode(*(piece.lead for piece in batch if piece.lead)))
        for piece, ids in zip(batch, encode(*(p.lead + p.text for p in batch)), strict=True):
            lead = next(leads) if piece.lead else []
            tail = lead[len(lead) // 2 :]
            if ids[: len(lead)] == lead and held_ids[len(held_ids) - len(tail) :] == tail:
                tokens += held_ids[held_skip:]
                held, held_ids, held_skip = piece, ids, len(lead)
            else:
                held = _Piece(held.lead, held.text + piece.text, piece.last)
                before, (held_ids,) = held_ids[:held_skip], encode(held.lead + held.text)
                if len(held.text) > _LONGEST or held_ids[:held_skip] != before:
                    raise UncuttableText(
                        f"{len(held.text):,} characters that start with {held.text[:40]!r} have no place to "
                        "cut them without changing their tokens. Add line breaks."
                    )
            if piece.last:
                tokens += held_ids[held_skip:] + end
                held_ids, held_skip = [], 0
        yield np.array(tokens, dtype=np.int32)


def _pieces(blocks: Iterable[Block], encode: Callable[..., list[list[int]]]) -> Iterator[_Piece]:
    lead = text = ""
    for data, last in blocks:
        text, start = text + data.decode(), 0
        while len(text) - start > _PIECE + 3 * _LEAD:
            cut = _find_cut(text, start + _PIECE, encode)
            yield _Piece(lead, text[start:cut], False)
            lead, start = text[cut - _LEAD : cut], cut
        text = text[start:]
        if last:
            yield _Piece(lead, text, True)
            lead = text = ""


def _find_cut(text: str, near: int, encode: Callable[..., list[list[int]]]) -> int:
    """A place that will most likely stand: the end of a word, or else of any token."""
    words = (match.start() for match in _WORD_END.finditer(text, near, near + _LEAD))
    for cut in chain(words, range(near, near + _TRIES)):
        lead, both = encode(text[cut - _LEAD : cut], text[cut - _LEAD : cut + _LEAD])
        if both[: len(lead)] == lead:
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
