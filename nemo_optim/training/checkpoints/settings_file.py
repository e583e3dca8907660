"""Writes a run's settings to its folder, with a checksum that shows whether a user has edited them."""

from contextlib import suppress
from pathlib import Path

from omegaconf import OmegaConf

from nemo_optim.checkpoint.atomic import replace_text
from nemo_optim.training.checkpoints.ownership import free_version, holds_run
from nemo_optim.training.checkpoints.store import CheckpointStore, peek
from nemo_optim.training.config.paths import SETTINGS, digest
from nemo_optim.training.config.schema import Config

_HEADER = "# Written by nemo-optim, with the checksum {}. If you edit it, it is never overwritten.\n"


def settings_file(folder: Path) -> Path:
    """Choose where a run's settings go. That is `config.yaml`, unless the user wrote or edited that file."""

    def is_ours(path: Path) -> bool:
        if not holds_run(folder):  # The user has copied another run's.
            return False
        # Release 0.1.0 wrote no checksum, but its checkpoints hold the same settings.
        saved = (peek([checkpoint], "config") for checkpoint in CheckpointStore(folder).complete())
        return is_stamped(path) or _read(path) in (OmegaConf.to_yaml(config) for config in saved if config)

    return free_version(folder / SETTINGS, is_ours)


def write_settings(path: Path, config: Config) -> None:
    text = OmegaConf.to_yaml(OmegaConf.structured(config))
    replace_text(path, _HEADER.format(digest([text])) + text)


def is_stamped(path: Path) -> bool:
    header, newline, text = _read(path).partition("\n")
    return header + newline == _HEADER.format(digest([text]))


def _read(path: Path) -> str:
    """Read a file that may be ours. We write no links."""
    with suppress(OSError):
        return "" if path.is_symlink() else path.read_bytes().decode(errors="surrogateescape")
    return ""
