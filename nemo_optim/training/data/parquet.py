"""Reads a Parquet file's text column as documents, a few rows at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nemo_optim.training.data import formats
from nemo_optim.training.data.splits import UNREADABLE
from nemo_optim.training.errors import ConfigError, file_errors

_BATCH_BYTES = 2**20
_BATCH_ROWS = 64
"""The most rows that are decoded at once. A file's sizes say little about rows that repeat a long text."""


def read_documents(path: Path, key: str | None, advance: Callable[[int], object]) -> Iterator[bytes]:
    """Yield each row's text as UTF-8. `advance` is called with the share of the file's bytes that is done."""
    with formats.importing_reader(path):
        import pyarrow
        import pyarrow.parquet

    row, any_text, size = 0, False, path.stat().st_size
    with file_errors(UNREADABLE, path), path.open("rb") as stream:
        try:
            file = pyarrow.parquet.ParquetFile(
                stream, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            _check_column(path, file.schema_arrow, key)
            for batch in _batches(path, file, key):
                for data in batch.column(key).cast(pyarrow.large_binary()).to_pylist():
                    row += 1
                    _check_text(path, row, key, data)
                    any_text = any_text or bool(data)
                    yield data
                advance(size * len(batch) / file.metadata.num_rows)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, OSError) and error.errno:  # from the file system, not from pyarrow
                raise
            cause = " ".join(str(error).split()).rstrip(".")
            raise ConfigError(f"{path} is a damaged Parquet file: {cause}. Fetch it again.") from None
    if not any_text:
        raise ConfigError(f"{path} in data.path is empty: it has no row with any text. Remove it.")


def _check_column(path: Path, schema: Any, key: str | None) -> None:
    import pyarrow as pa

    if key not in schema.names:
        names = ", ".join(_quoted(name[:40]) for name in schema.names[:10]) or "none"
        raise ConfigError(f"{path} has no column {_quoted(key)} (its columns: {names}). Set data.text_key.")
    if schema.names.count(key) > 1:
        raise ConfigError(f"{path} has two columns {_quoted(key)}, and one text would be lost. Keep one.")
    kind = schema.field(key).type
    strings = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
    if (kind.value_type if pa.types.is_dictionary(kind) else kind) not in strings:
        raise ConfigError(
            f"{path}: the column {_quoted(key)} holds {kind}, not strings. Set data.text_key to a column of "
            "text."
        )


def _batches(path: Path, file: Any, key: str | None) -> Iterator[Any]:
    column = [file.schema.column(number).path for number in range(len(file.schema))].index(key)
    first = 1
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if not group.num_rows:
            continue
        mean = group.column(column).total_uncompressed_size // group.num_rows
        if mean > 4 * formats.MAX_RECORD + _BATCH_BYTES:  # too long even at 4 bytes per character
            raise _too_long(path, f"row {first}" + " or one of the next" * (group.num_rows > 1))
        rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + mean))
        yield from file.iter_batches(rows, row_groups=[number], columns=[key], use_threads=False)
        first += group.num_rows


def _check_text(path: Path, row: int, key: str | None, data: bytes | None) -> None:
    if data is None:
        raise ConfigError(f"{path}, row {row}: {_quoted(key)} is null, not a string. Fix or remove the row.")
    try:
        if len(data) > 4 * formats.MAX_RECORD or len(data.decode()) > formats.MAX_RECORD:
            raise _too_long(path, f"row {row}")
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path}, row {row}: byte 0x{data[error.start]:02x} is not valid UTF-8. Fix or remove the row."
        ) from None


def _too_long(path: Path, where: str) -> ConfigError:
    return ConfigError(
        f"{path}, {where}: the record is longer than the limit of {formats.MAX_RECORD:,} characters. Split "
        "it, or save it as a text file."
    )


def _quoted(name: str | None) -> str:
    return json.dumps(name, ensure_ascii=False)
