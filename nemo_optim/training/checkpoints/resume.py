"""Chooses the checkpoint that a run resumes from."""

from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from nemo_optim.parallel.agreement import all_gather, broadcast
from nemo_optim.training.checkpoints.compatibility import check_compatible
from nemo_optim.training.checkpoints.store import CheckpointStore, find_damage, read_manifest
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import Corpus
from nemo_optim.training.data.raw_corpus import RawCorpus, is_raw, open_raw
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.console import warn


class ResumePoint(NamedTuple):
    folder: Path
    manifest: dict[str, Any]
    changes: list[str]
    damaged: list[Path]
    """Newer checkpoints that failed verification."""
    corpus: Corpus
    """The corpus to continue with. A run that began on a file's raw bytes keeps them, in their order."""

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]


def find_checkpoint(store: CheckpointStore, config: Config, corpus: Corpus) -> ResumePoint | None:
    """Find the newest intact checkpoint, or None if the run has none. Collective, and writes nothing."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    damaged: dict[Path, str] = {}
    for name in broadcast([path.name for path in store.complete()] if rank == 0 else None):
        folder = store.root / name
        with file_errors("cannot read {file}: {reason}.", folder):
            results = all_gather(find_damage(folder, rank, ranks))
        if damage := next(filter(None, results), None):
            damaged[folder] = damage
            continue
        manifest = read_manifest(folder)
        if is_raw(manifest["data"]) and not isinstance(corpus, RawCorpus):
            corpus = open_raw(config) or corpus
        changes = check_compatible(folder, manifest, config, _agreed_fingerprint(corpus))
        for path, damage in damaged.items():
            if rank == 0:
                warn(f"{path} is damaged: {damage}. Going back to {folder.name}.")
        return ResumePoint(folder, manifest, changes, list(damaged), corpus)
    if damaged:
        reasons = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        raise ConfigError(
            f"every checkpoint in {store.root} is damaged ({reasons}). Restore one from a copy, or start a "
            "new run with another exp_manager.explicit_log_dir."
        )
    _agreed_fingerprint(corpus)  # cached now, in case the file changes before the first save
    return None


def _agreed_fingerprint(corpus: Corpus) -> dict[str, Any]:
    """Check that all ranks have the same data. Raw bytes are compared by size, to avoid reading them all."""
    found = all_gather(len(corpus.text) if isinstance(corpus, RawCorpus) else corpus.fingerprint)
    if others := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
        raise ConfigError(
            f"ranks 0 and {others[0]} have different tokens. Every node needs the same files at data.path, "
            "the same data.tokenizer, and a data.cache_dir that it can write to."
        )
    return broadcast(corpus.fingerprint if dist.get_rank() == 0 else None)
