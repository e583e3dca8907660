"""Time and peak memory of preparing texts of several sizes, each in a new process with an empty cache.

    python -m scripts.benchmark_prepare [--megabytes 100 1000] [--tokenizer bytes] [--format txt]

The text is Python's help topics, over and over. The imports and the loading of the tokenizer cost the same at
any size, so they are left out of the time. They are part of the memory.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

from nemo_optim.training.config.schema import Config, DataConfig
from nemo_optim.training.data import prepare
from nemo_optim.training.data.reading import built_in_text
from scripts.measuring import describe, peak_resident

FORMATS = {
    "txt": lambda paragraph: paragraph + "\n\n",
    "one-line": lambda paragraph: paragraph.replace("\n", " ") + " ",
    "jsonl": lambda paragraph: json.dumps({"text": paragraph}) + "\n",
}


def write_text(path: Path, size: int, form: str) -> None:
    paragraphs = cycle([FORMATS[form](text).encode() for text in built_in_text().decode().split("\n\n")])
    with path.open("wb") as file:
        while size > 0:
            size -= file.write(next(paragraphs))


def measure(path: Path, tokenizer: str) -> tuple[float, float, int]:
    """Seconds for the first call and for a later one, and the peak in bytes."""
    config = Config(data=DataConfig(tokenizer=tokenizer, val_fraction=0.1, cache_dir=f"{path}.cache"))
    config.model.seq_length = 64
    prepare(config)  # the built-in text, for the imports
    config.data.path, seconds = str(path), []
    for _ in range(2):
        start = time.perf_counter()
        prepare(config)
        seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1], peak_resident()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--format", choices=FORMATS, default="txt")
    parser.add_argument("--folder", help="for the text and its tokens (default: the temporary folder)")
    args = parser.parse_args()
    print(f"{describe('cpu')}; tokenizer {args.tokenizer}, format {args.format}\n")
    print("| Text, MB | Seconds | Times the first | MB/s | Peak memory, MB | Seconds once cached |")
    print("|---|---|---|---|---|---|", flush=True)
    first = None
    for megabytes in args.megabytes:
        with (
            tempfile.TemporaryDirectory(dir=args.folder) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            path = Path(folder, "text.jsonl" if args.format == "jsonl" else "text.txt")
            write_text(path, int(megabytes * 1e6), args.format)
            seconds, again, peak = process.submit(measure, path, args.tokenizer).result()
        first = first or seconds
        print(
            f"| {megabytes:g} | {seconds:.2f} | {seconds / first:.1f} | {megabytes / seconds:.1f} | "
            f"{peak / 1e6:.0f} | {again:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
