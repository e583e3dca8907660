"""Show that a CPU step's time and memory grow in line with the model, and that the step allocates nothing.

python -m scripts.benchmark_growth [--dtype bf16] [--sizes 1 3 10]

Memory is the process's resident set, as Linux reports it. Each size runs in a process of its own.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from scripts.measuring import describe, interleave, peak_resident, reset_peak, resident
from scripts.recipes import DTYPES, MODELS, make_params, ours


def measure(copies: int, dtype: str) -> str:
    ours(make_params(MODELS["tiny"], DTYPES[dtype], "cpu")).step()  # loads the compiler, once for all sizes
    shapes, empty = MODELS["30m"] * copies, resident()
    count = sum(map(math.prod, shapes))
    recipe = ours(make_params(shapes, DTYPES[dtype], "cpu"))
    recipe.step()
    held = resident()
    reset_peak()
    seconds, _ = interleave({"ours": recipe.step}, "cpu", rounds=15)["ours"]
    extra = max(0, peak_resident() - held)
    figures = (count / 1e6, seconds * 1e3, seconds / count * 1e9, (held - empty) / count, extra / 1e6)
    return "".join(f"{figure:16.2f}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 3, 10], help="multiples of a 30M model")
    args = parser.parse_args()
    print(describe("cpu"))
    print("".join(f"{title:>16}" for title in ("M params", "ms", "ns/param", "bytes/param", "MB in a step")))
    for copies in args.sizes:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(measure, copies, args.dtype).result())


if __name__ == "__main__":
    main()
