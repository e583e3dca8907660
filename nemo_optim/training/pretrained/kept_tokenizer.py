"""The run folder's copy of its tokenizer. The original may have moved or changed by the time of an export."""

import shutil
from itertools import count
from pathlib import Path

from nemo_optim.training.data.tokenizer import BYTES, save_tokenizer
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn


def keep_tokenizer(name: str, run: Path, resuming: bool) -> None:
    kept, draft = run / "tokenizer", run / ".tokenizer.new"
    if name == BYTES or (resuming and kept.is_dir()) or Path(name).expanduser().resolve() == kept.resolve():
        return
    try:
        shutil.rmtree(draft, ignore_errors=True)
        save_tokenizer(name, draft)
        if kept.is_dir():
            kept.rename(next(path for n in count(1) if not (path := run / f"tokenizer.old{n}").exists()))
        draft.rename(kept)
    except OSError as error:
        raise ConfigError(f"cannot write {kept}: {error.strerror}.") from None


def write_tokenizer(name: str, checkpoint: Path, folder: Path) -> None:
    """The run's copy, if the checkpoint is still in a run that has one."""
    kept = checkpoint.parent.parent / "tokenizer"
    if name != BYTES and checkpoint.parent.name == "checkpoints" and kept.is_dir():
        name = str(kept)
    elif name != BYTES:
        warn(f"the run's own tokenizer/ is not beside {checkpoint}, so data.tokenizer={name} is read again.")
    save_tokenizer(name, folder)
