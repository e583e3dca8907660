"""Identifies a data file's format, and opens compressed files. Each library is imported when first needed."""

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nemo_optim.training.data.splits import UNREADABLE
from nemo_optim.training.errors import ConfigError, file_errors

MAX_RECORD = 2**26
"""The most characters in a line of JSON Lines or a row of Parquet, each of which is held in memory."""
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")

_Opened = tuple[Any, type[Exception]]
"""A stream of uncompressed bytes, and what its library raises for damaged data."""


def _open_gzip(file: IO[bytes]) -> _Opened:
    import gzip

    return gzip.open(file), zlib.error


def _open_bzip2(file: IO[bytes]) -> _Opened:
    import bz2

    return bz2.open(file), EOFError


def _open_xz(file: IO[bytes]) -> _Opened:
    import lzma

    return lzma.open(file), lzma.LZMAError


def _open_zstd(file: IO[bytes]) -> _Opened:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    # Large corpora are often compressed with --long=31, which the default limit on the window refuses.
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}), zstd.ZstdError


_COMPRESSIONS: dict[str, tuple[bytes, Callable[[IO[bytes]], _Opened]]] = {
    "gzip": (rb"\x1f\x8b", _open_gzip),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", _open_bzip2),
    "xz": (rb"\xfd7zXZ\x00", _open_xz),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),  # pzstd starts with a skippable frame
}
_PARQUET = rb"PAR1\x15"
_EXTRACT, _CONVERT = "Extract it", "Convert it to Parquet, JSON Lines or text"
_UNSUPPORTED = {
    rb"ARROW1|\xff\xff\xff\xff..\x00\x00": ("an Arrow file", "Save it with Dataset.to_parquet"),
    rb"PK\x03\x04": ("a zip archive (or a .docx, .xlsx, .epub, .npz or .pt file)", _EXTRACT),
    rb".{257}ustar": ("a tar archive", _EXTRACT),
    rb"7z\xbc\xaf": ("a 7z archive", _EXTRACT),
    rb"Rar!\x1a": ("a RAR archive", _EXTRACT),
    rb"\x04\x22\x4d\x18": ("an LZ4 file", _EXTRACT),
    rb"\x5d\x00\x00": ("an LZMA file", _EXTRACT),
    _PARQUET: ("a Parquet file inside a compressed file", _EXTRACT),
    b"|".join(magic for magic, _ in _COMPRESSIONS.values()): ("a file that is compressed twice", _EXTRACT),
    rb"%PDF-\d\.\d\s+%[\x80-\xff]": ("a PDF file", _CONVERT),
    rb"\x89PNG|\xff\xd8\xff": ("an image", _CONVERT),
    rb"\x93NUMPY": ("a NumPy array", "Save the tokens as a .bin and .idx pair"),
    rb"\x89HDF": ("an HDF5 file", _CONVERT),
    rb"SQLite format 3\x00": ("an SQLite database", _CONVERT),
    rb"Obj\x01": ("an Avro file", _CONVERT),
    rb"\x80[\x04\x05]\x95": ("a pickle", _CONVERT),
}


def uncompressed_name(path: Path) -> str:
    """Return a file's name in lower case, without the suffix of its compression."""
    return (path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name).lower()


def is_json_lines(path: Path) -> bool:
    return uncompressed_name(path).endswith((".jsonl", ".ndjson", ".json"))


def is_parquet(path: Path) -> bool:
    with file_errors(UNREADABLE, path), path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or re.match(_PARQUET, file.read(8)) is not None


def compression_of(head: bytes) -> str | None:
    return next((name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, head)), None)


def refuse_unsupported(path: Path, head: bytes) -> None:
    """Raise `ConfigError` if a file's first uncompressed bytes are those of a format that is not read."""
    for magic, (name, fix) in _UNSUPPORTED.items():
        if re.match(magic, head, re.DOTALL) and not _is_text(head):
            raise ConfigError(
                f"{path} in data.path is {name}, which the trainer does not read. {fix}, or leave it out."
            )


def _is_text(head: bytes) -> bool:
    return b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]


@contextmanager
def importing_reader(path: Path) -> Iterator[None]:
    """Name the file that needs a library which is missing, as after `pip install --no-deps`."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(
            f"{path} in data.path cannot be read: {error}. Parquet needs the package pyarrow, and zstd needs "
            "backports.zstd."
        ) from None


@contextmanager
def open_uncompressed(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """Open a file that will be read to its end. Yields the file, and a stream of its uncompressed bytes."""
    with file_errors(UNREADABLE, path), path.open("rb") as file:
        if (name := compression_of(file.peek(16))) is None:
            yield file, file
            return
        with importing_reader(path):
            stream, damage = _COMPRESSIONS[name][1](file)
        try:
            yield file, stream
            if file.read(1):  # bz2 and lzma take a damaged second stream for the end of the file
                raise EOFError("its compressed data ends before the file does")
        except (damage, EOFError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # from the file system, not from gzip or bz2
                raise
            raise ConfigError(f"{path} is a damaged {name} file: {error}. Fetch it again.") from None
