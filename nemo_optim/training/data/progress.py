"""A bar for a pass over files."""

import sys
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm


def progress_bar(action: str, files: Iterable[Path]) -> tqdm:
    """Quick work shows none, and a log gets an update twice a minute."""
    delay, interval = (1, 0.2) if sys.stderr.isatty() else (5, 30)
    return tqdm(
        desc=action,
        total=sum(path.stat().st_size for path in files),
        unit="B",
        unit_scale=True,
        delay=delay,
        mininterval=interval,
        maxinterval=max(10, interval),
    )
