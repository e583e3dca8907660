"""Choosing the checkpoint that a run goes on from."""

from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from nemo_optim.training.checkpoints.changes import compare
from nemo_optim.training.checkpoints.store import Store, find_damage, read_manifest
from nemo_optim.training.config import Config
from nemo_optim.training.data import Corpus
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.report import warn


class Found(NamedTuple):
    folder: Path
    manifest: dict[str, Any]
    changes: list[str]
    damaged: list[Path]
    """Newer ones that were passed over."""

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]


def from_first_rank(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def find_checkpoint(store: Store, config: Config, corpus: Corpus) -> Found | None:
    """Collective. The newest checkpoint that is whole, or None if the run has none. It changes nothing."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # Taken now even for a new run, so that it is of the text that training began on.
    fingerprint = from_first_rank(corpus.fingerprint if rank == 0 else None)
    damaged: dict[Path, str] = {}
    for name in from_first_rank([path.name for path in store.complete()] if rank == 0 else None):
        folder = store.root / name
        verdicts: list[str | None] = [None] * ranks
        try:
            dist.all_gather_object(verdicts, find_damage(folder, rank, ranks))
        except OSError as error:
            raise ConfigError(f"cannot read {error.filename or folder}: {error.strerror}.") from None
        if damage := next(filter(None, verdicts), None):
            damaged[folder] = damage
            continue
        manifest = read_manifest(folder)
        changes = compare(folder, manifest, config, fingerprint)
        for path, damage in damaged.items():
            if rank == 0:
                warn(f"{path} is damaged: {damage}. Going back to {folder.name}.")
        return Found(folder, manifest, changes, list(damaged))
    if damaged:
        reasons = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        raise ConfigError(
            f"every checkpoint in {store.root} is damaged ({reasons}). Restore one from a copy, or start a "
            "new run with another exp_manager.explicit_log_dir."
        )
    return None
