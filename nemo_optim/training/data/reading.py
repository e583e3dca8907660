"""Reads text, JSON Lines and Parquet files as documents of clean UTF-8, one block at a time."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from nemo_optim.training.data import formats, parquet
from nemo_optim.training.data.splits import MalformedTextError
from nemo_optim.training.errors import ConfigError

Block = tuple[bytes, bool]
"""Part of a document, cut between characters, and whether it is the last part."""

BUILT_IN = "Python's built-in help topics"
SNIFF_LENGTH = 2**16
"""A file is taken for binary if it has a zero among this many leading characters."""
_BLOCK = 2**20
# By byte-order mark. UTF-32's little-endian mark starts with UTF-16's, so it must come first.
_ENCODINGS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_AS_TEXT = "To read the file as plain text, set data.text_key=null."
_parse = json.JSONDecoder(strict=False).decode  # a raw tab in a string can mean only itself
# Like "surrogateescape", but for any byte, so that the line of an invalid one can be counted in the text.
codecs.register_error("nemo_optim", lambda e: (chr(0xDC00 + e.object[e.start]), e.end))  # type: ignore


def built_in_text() -> bytes:
    from pydoc_data.topics import topics

    # Several topics share one text, which would put training text in the validation split.
    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics))).encode()


def read_blocks(
    path: Path, text_key: str | None, advance: Callable[[int], object], on_warning: Callable[[str], object]
) -> Iterator[Block]:
    """Yield a file's documents in blocks. `advance` is called with the number of bytes read from disk."""
    if formats.is_parquet(path):
        yield from ((document, True) for document in parquet.read_documents(path, text_key, advance))
        return
    key = text_key if formats.is_json_lines(path) else None
    texts = _read_text(path, advance, plain=key is None)
    _, first = next(texts, (1, ""))
    if not first:
        raise ConfigError(f"{path} in data.path is empty. Remove it, or fetch it again.")
    if "\0" in first[:SNIFF_LENGTH]:
        raise _binary(path, first.count("\n", 0, first.index("\0")) + 1)
    if key is not None:
        yield from _records(path, chain([(1, first)], texts), key)
        return
    with suppress(ValueError, RecursionError):
        if text_key is not None and first[0] == "{" and text_key in _parse(first.partition("\n")[0]):
            on_warning(f"{path} looks like JSON Lines, but is read as plain text. If it is, name it *.jsonl.")
    zeros = False
    for line, text in chain([(1, first)], texts):
        if not zeros and (zeros := "\0" in text):
            line += text.count("\n", 0, text.index("\0"))
            on_warning(
                f"{path}, line {line}: it holds zero bytes, as an unfinished download may. They are used."
            )
        yield text.encode(), False
    yield b"" if text.endswith("\n") else b"\n", True


def _binary(path: Path, line: int) -> ConfigError:
    return ConfigError(
        f"{path}, line {line}: it holds zero bytes, as binary files do, and UTF-16 without a byte-order "
        "mark. Save it as UTF-8 text, or leave it out of data.path."
    )


def _read_text(path: Path, advance: Callable[[int], object], *, plain: bool) -> Iterator[tuple[int, str]]:
    """Yield blocks of text with their first line's number. Unless `plain`, blocks hold whole lines."""
    with formats.open_uncompressed(path) as (file, stream):
        head, line, done = stream.read(SNIFF_LENGTH), 1, stream.seek(0)
        formats.refuse_unsupported(path, head)
        encoding = next((name for name, marks in _ENCODINGS.items() if head.startswith(marks)), None)
        reader = io.TextIOWrapper(stream, encoding or "utf-8-sig", errors="nemo_optim")
        while text := reader.read(_BLOCK) + reader.readline(0 if plain else formats.MAX_RECORD + 1):
            try:
                text.encode()  # fails at the first escaped byte
            except UnicodeEncodeError as error:
                if not encoding and b"\0" in head:
                    raise _binary(path, head.count(b"\n", 0, head.index(b"\0")) + 1) from None
                line += text.count("\n", 0, error.start)
                fault = MalformedTextError(
                    f"{path}, line {line}: byte 0x{ord(text[error.start]) - 0xDC00:02x} is not valid "
                    f"{encoding or 'UTF-8'}, so the encoding is unknown or the file is damaged",
                    "Save it as UTF-8, for example with iconv -f WINDOWS-1252 -t UTF-8.",
                )
                raise (fault if plain else ConfigError(str(fault))) from None
            advance(file.tell() - done)
            yield line, text
            line, done = line + text.count("\n"), file.tell()


def _records(path: Path, texts: Iterator[tuple[int, str]], key: str) -> Iterator[Block]:
    records, any_text, quoted = 0, False, json.dumps(key, ensure_ascii=False)
    for number, line in chain.from_iterable(enumerate(text.split("\n"), first) for first, text in texts):
        if len(line) > formats.MAX_RECORD:
            raise ConfigError(
                f"{path}, line {number}: the record is longer than the limit of {formats.MAX_RECORD:,} "
                "characters. Put one record on each line, or save a longer document as a text file."
            )
        line = line.lstrip("\ufeff").strip()  # files joined by `cat` keep their byte-order marks
        if not line:
            continue
        try:
            text = _text_of(line, key, quoted)
        except _NotARecordError as error:
            cause, fix = f"{path}, line {number}: {error}", f"Put one JSON object on each line. {_AS_TEXT}"
            if not records and path.suffix.lower() == ".json":  # which may be any JSON
                raise MalformedTextError(cause, fix) from None
            raise ConfigError(f"{cause}. {fix}") from None
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        records, any_text = records + 1, any_text or bool(text)
        yield text, True
    if not any_text:
        raise ConfigError(f"{path} in data.path is empty: it has no record with any text. Remove it.")


class _NotARecordError(Exception):
    pass


def _text_of(line: str, key: str, quoted: str) -> bytes:
    if line.startswith("["):
        raise _NotARecordError("the line starts an array, not an object (jq -c '.[]' unpacks one)")
    try:
        record = _parse(line)
    except json.JSONDecodeError as error:
        raise _NotARecordError(
            f"bad JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
        ) from None
    except RecursionError:
        raise _NotARecordError("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise _NotARecordError(f"the line is {_kind(record)}, not an object")
    if key not in record:
        keys = ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(record)[:10]) or "none"
        raise ValueError(f"the key {quoted} is missing (its keys: {keys}). Set data.text_key. {_AS_TEXT}")
    if not isinstance(record[key], str):
        raise ValueError(f"{quoted} is {_kind(record[key])}, not a string. Fix or remove the record.")
    if line.count(quoted) > 1:
        names = json.loads(line, strict=False, object_pairs_hook=lambda pairs: [name for name, _ in pairs])
        if names.count(key) > 1:
            raise ValueError(f"the key {quoted} occurs twice, and one text would be lost. Keep one.")
    try:
        return record[key].encode()
    except UnicodeEncodeError as error:
        found = ascii(error.object[error.start])
        fix = "Fix or remove the record."
        raise ValueError(f"{quoted} holds {found}, an unpaired UTF-16 surrogate. {fix}") from None


def _kind(value: object) -> str:
    names = {dict: "an object", list: "an array", str: "a string", int: "a number", float: "a number"}
    return names.get(type(value)) or json.dumps(value)
