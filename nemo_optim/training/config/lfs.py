"""Recognizes the stubs that a Git clone holds in place of large files when Git LFS is not installed."""

from collections.abc import Iterable
from pathlib import Path

from nemo_optim.training.errors import ConfigError

_START = b"version https://git-lfs.github.com/spec/"
_MAX_STUB_BYTES = 1024  # by Git LFS's specification


def refuse_lfs_stubs(key: str, paths: Iterable[Path]) -> None:
    """Raise `ConfigError` if one of the files that the setting `key` names is a stub."""
    for path in paths:
        if path.is_file() and path.stat().st_size < _MAX_STUB_BYTES and path.read_bytes().startswith(_START):
            raise ConfigError(
                f"{path} in {key} is a Git LFS stub, not the file itself. Install Git LFS and run "
                "`git lfs pull` in that repository."
            )
