"""Time and peak memory of preparing texts of several sizes, each in a new process with an empty cache.

    python -m scripts.benchmark_prepare [--megabytes 100 1000] [--tokenizer bytes] [--format txt]

The text is Python's help topics, over and over. The imports and the loading of the tokenizer cost the same at
any size, so they are left out of the time. They are part of the memory.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from nemo_optim.training.config.schema import Config, DataConfig
from nemo_optim.training.data import prepare
from nemo_optim.training.data.reading import built_in_text
from scripts.measuring import describe, peak_resident

FORMATS = {
    "txt": lambda paragraph: paragraph + "\n\n",
    "one-line": lambda paragraph: paragraph.replace("\n", " ") + " ",
    "jsonl": lambda paragraph: json.dumps({"text": paragraph}) + "\n",
    "parquet": lambda paragraph: paragraph,
}


def write_text(path: Path, size: int, form: str) -> None:
    paragraphs = cycle([FORMATS[form](text).encode() for text in built_in_text().decode().split("\n\n")])
    if form == "parquet":
        write_parquet(path, size, paragraphs)
        return
    with path.open("wb") as file:
        while size > 0:
            size -= file.write(next(paragraphs))


def write_parquet(path: Path, size: int, paragraphs: Iterator[bytes]) -> None:
    """Write row groups of up to 100 MB. They are not compressed, so the file is as large as its text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema, sample = pa.schema({"text": pa.string()}), list(islice(paragraphs, 10_000))
    groups = math.ceil(size / 1e8)
    rows = math.ceil(size / groups / statistics.mean(map(len, sample)))
    table = pa.table({"text": list(islice(paragraphs, rows))}, schema)
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for _ in range(groups):
            writer.write_table(table, row_group_size=rows)


def measure(path: Path, tokenizer: str) -> tuple[float, float, float, int]:
    """Time the first call, the second, which verifies the tokens, and a later one. Adds the peak in bytes."""
    config = Config(data=DataConfig(tokenizer=tokenizer, val_fraction=0.1, cache_dir=f"{path}.cache"))
    config.model.seq_length = 64
    prepare(config)  # the built-in text, for the imports
    config.data.path, seconds = str(path), []
    for _ in range(3):
        time.sleep(2.1)  # The cache keeps nothing about a file that has only just changed.
        start = time.perf_counter()
        prepare(config)
        seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1], seconds[2], peak_resident()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--format", choices=FORMATS, default="txt")
    parser.add_argument("--folder", help="for the text and its tokens (default: the temporary folder)")
    args = parser.parse_args()
    print(f"{describe('cpu')}; tokenizer {args.tokenizer}, format {args.format}\n")
    print("| Text, MB | Seconds | Times the first | MB/s | Peak memory, MB | Next start, s | Later, s |")
    print("|---|---|---|---|---|---|---|", flush=True)
    first = None
    for megabytes in args.megabytes:
        with (
            tempfile.TemporaryDirectory(dir=args.folder) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            path = Path(folder, f"text.{args.format}")
            write_text(path, int(megabytes * 1e6), args.format)
            seconds, verify, again, peak = process.submit(measure, path, args.tokenizer).result()
        first = first or seconds
        print(
            f"| {megabytes:g} | {seconds:.2f} | {seconds / first:.1f} | {megabytes / seconds:.1f} | "
            f"{peak / 1e6:.0f} | {verify:.2f} | {again:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
