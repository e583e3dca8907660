"""Text and JSON Lines files as documents of clean UTF-8, a block at a time."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

from nemo_optim.training.data.corpus import UnfitText
from nemo_optim.training.errors import ConfigError

Block = tuple[bytes, bool]
"""Whole characters of a document, and whether they are its last."""

BUILT_IN = "Python's built-in help topics"
MAX_RECORD = 2**26
"""Characters in a line of JSON Lines, which has to be parsed whole."""
SNIFFED = 2**16
"""A file with a zero among so many first characters is not text."""
_BLOCK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
    b"": "UTF-8",
}
_AS_TEXT = "To read the file as plain text, set data.text_key=null."
_parse = json.JSONDecoder(strict=False).decode  # a raw tab in a string can mean only itself


def built_in_text() -> bytes:
    from pydoc_data.topics import topics

    # Several topics share one text, which would put training text in the validation split.
    return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics))).encode()


def holds_records(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json"))


def read_blocks(
    path: Path, text_key: str | None, advance: Callable[[int], object], remark: Callable[[str], object]
) -> Iterator[Block]:
    """`advance` hears of each read's bytes on disk, and `remark` of what deserves a warning."""
    key = text_key if holds_records(path) else None
    texts = _decode(path, _read(path, advance), plain=key is None)
    first = next(texts, "")
    if not first:
        raise ConfigError(f"{path} in data.path is empty. Remove it, or fetch it again.")
    if "\0" in first[:SNIFFED]:
        raise _binary(path, first.count("\n", 0, first.index("\0")) + 1)
    if key is not None:
        yield from _records(path, chain([first], texts), key)
        return
    with suppress(ValueError, RecursionError):
        if text_key is not None and first[0] == "{" and text_key in _parse(first.partition("\n")[0]):
            remark(f"{path} looks like JSON Lines, but is read as plain text. If it is, name it *.jsonl.")
    line, zeros = 1, False
    for text in chain([first], texts):
        if not zeros and (zeros := "\0" in text):
            line += text.count("\n", 0, text.index("\0"))
            remark(f"{path}, line {line}: it holds zero bytes, as an unfinished download may. They are used.")
        line += text.count("\n")
        yield text.encode(), False
    yield b"" if text.endswith("\n") else b"\n", True


def _binary(path: Path, line: int) -> ConfigError:
    return ConfigError(
        f"{path}, line {line}: it holds zero bytes, as binary files do, those compressed by anything but one "
        "gzip, and UTF-16 without a byte-order mark. Save it as UTF-8 text, or leave it out of data.path."
    )


def _read(path: Path, advance: Callable[[int], object]) -> Iterator[bytes]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            stream = stack.enter_context(gzip.open(file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
            done = 0
            while data := stream.read(_BLOCK):
                advance(file.tell() - done)
                done = file.tell()
                yield data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is a damaged gzip file: {error}. Fetch it again.") from None
    except OSError as error:
        raise ConfigError(f"{path} in data.path cannot be read: {error.strerror}.") from None


def _decode(path: Path, blocks: Iterator[bytes], *, plain: bool) -> Iterator[str]:
    """Without a byte-order mark, and with every line ending as a line feed."""
    head = next(blocks, b"")
    mark, encoding = next(item for item in _MARKS.items() if head.startswith(item[0]))
    decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, True)
    line = 1
    for data in chain([head[len(mark) :]], blocks, [b""]):
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeDecodeError as error:
            line += newlines.decode(error.object[: error.start].decode(encoding), final=True).count("\n")
            if not mark and b"\0" in head[:SNIFFED]:
                raise _binary(path, head.count(b"\n", 0, head.index(b"\0")) + 1) from None
            fault = UnfitText(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding} "
                f"({error.reason}), so the encoding is unknown or the file is damaged",
                "Save it as UTF-8, for example with iconv -f WINDOWS-1252 -t UTF-8.",
            )
            raise (fault if plain else ConfigError(str(fault))) from None
        line += text.count("\n")
        if text:
            yield text


def _lines(path: Path, texts: Iterator[str]) -> Iterator[tuple[int, str]]:
    number, held, size = 1, [], 0
    for text in chain(texts, ["\n"]):
        start, *rest = text.split("\n")
        held.append(start)
        size += len(start)
        if size > MAX_RECORD:
            raise ConfigError(
                f"{path}, line {number}: the record is longer than the limit of {MAX_RECORD:,} characters. "
                "Put one record on each line, or save a longer document as a text file."
            )
        if rest:
            yield from enumerate(["".join(held), *rest[:-1]], number)
            number, held, size = number + len(rest), [rest[-1]], len(rest[-1])


def _records(path: Path, texts: Iterator[str], key: str) -> Iterator[Block]:
    records, any_text, quoted = 0, False, json.dumps(key, ensure_ascii=False)
    for number, line in _lines(path, texts):
        line = line.lstrip("\ufeff").strip()  # files joined by `cat` keep their byte-order marks
        if not line:
            continue
        try:
            text = _text_of(line, key, quoted)
        except _NoRecord as error:
            cause, fix = f"{path}, line {number}: {error}", f"Put one JSON object on each line. {_AS_TEXT}"
            if not records and path.suffix.lower() == ".json":  # which may be any JSON
                raise UnfitText(cause, fix) from None
            raise ConfigError(f"{cause}. {fix}") from None
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        records, any_text = records + 1, any_text or bool(text)
        yield text, True
    if not any_text:
        raise ConfigError(f"{path} in data.path is empty: it has no record with any text. Remove it.")


class _NoRecord(Exception):
    pass


def _text_of(line: str, key: str, quoted: str) -> bytes:
    if line.startswith("["):
        raise _NoRecord("the line starts an array, not an object (jq -c '.[]' unpacks one)")
    try:
        record = _parse(line)
    except json.JSONDecodeError as error:
        raise _NoRecord(f"bad JSON at column {error.colno} ({error.msg.removesuffix(' at')})") from None
    except RecursionError:
        raise _NoRecord("the JSON is nested too deeply") from None
    if not isinstance(record, dict):
        raise _NoRecord(f"the line is {_kind(record)}, not an object")
    if key not in record:
        keys = ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(record)[:10]) or "none"
        raise ValueError(f"the key {quoted} is missing (its keys: {keys}). Set data.text_key. {_AS_TEXT}")
    if not isinstance(record[key], str):
        raise ValueError(f"{quoted} is {_kind(record[key])}, not a string. Mend or remove the record.")
    if line.count(quoted) > 1:
        names = json.loads(line, strict=False, object_pairs_hook=lambda pairs: [name for name, _ in pairs])
        if names.count(key) > 1:
            raise ValueError(f"the key {quoted} occurs twice, and one text would be lost. Keep one.")
    try:
        return record[key].encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ValueError(f"{quoted} holds {half}, which is half of a character. Mend the record.") from None


def _kind(value: object) -> str:
    names = {dict: "an object", list: "an array", str: "a string", int: "a number", float: "a number"}
    return names.get(type(value)) or json.dumps(value)
