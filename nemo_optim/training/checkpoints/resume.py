"""Chooses the checkpoint that a run resumes from."""

from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from nemo_optim.parallel.agreement import all_gather, broadcast
from nemo_optim.training.checkpoints.compatibility import check_compatible
from nemo_optim.training.checkpoints.store import CheckpointStore, find_damage, read_manifest, starting_points
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import Corpus, corpus_for_resume
from nemo_optim.training.data.raw_corpus import RawCorpus
from nemo_optim.training.errors import ConfigError, file_errors
from nemo_optim.training.launch.console import warn

_SOURCE = "exp_manager.resume_from_checkpoint"


class ResumePoint(NamedTuple):
    folder: Path
    manifest: dict[str, Any]
    changes: list[str]
    damaged: list[Path]
    """Newer checkpoints that failed verification."""
    corpus: Corpus
    """The corpus to continue with. A run that began on a file's raw bytes keeps them, in their order."""
    own: bool
    """Whether the checkpoint is this run's, and not that of `exp_manager.resume_from_checkpoint`."""

    @property
    def step(self) -> int:
        return self.manifest["progress"]["step"]


def find_checkpoint(store: CheckpointStore, config: Config, corpus: Corpus) -> ResumePoint | None:
    """Find the newest intact checkpoint, or None if the run has none. Collective, and writes nothing.

    A run's own checkpoints come before `exp_manager.resume_from_checkpoint`, so a requeued job loses nothing.
    """
    rank, ranks = dist.get_rank(), dist.get_world_size()
    damaged: dict[Path, str] = {}
    source = config.exp_manager.resume_from_checkpoint
    own = [store.root / name for name in broadcast([p.name for p in store.complete()] if rank == 0 else None)]
    given = broadcast(starting_points(None, source) if rank == 0 else None) if source and not own else []
    for folder in own or given:
        with file_errors("cannot read {file}: {reason}.", folder):
            results = all_gather(find_damage(folder, rank, ranks))
        if damage := next(filter(None, results), None):
            damaged[folder] = damage
            continue
        manifest = read_manifest(folder)
        if source:
            _check_source(source, folder, manifest, config.trainer.max_steps, bool(own))
        corpus = corpus_for_resume(config, corpus, manifest["data"])
        changes = check_compatible(folder, manifest, config, _agreed_fingerprint(corpus))
        for path, damage in damaged.items():
            if rank == 0:
                warn(f"{path} is damaged: {damage}. Going back to {folder.name}.")
        return ResumePoint(folder, manifest, changes, list(damaged) if own else [], corpus, bool(own))
    if damaged:
        reasons = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        if not own:
            raise ConfigError(f"{_SOURCE}={source} is damaged ({reasons}). Give another checkpoint.")
        raise ConfigError(
            f"every checkpoint in {store.root} is damaged ({reasons}). Restore one from a copy, or start a "
            "new run with another exp_manager.explicit_log_dir."
        )
    _agreed_fingerprint(corpus)  # cached now, in case the file changes before the first save
    return None


def _check_source(source: str, folder: Path, manifest: dict[str, Any], max_steps: int, own: bool) -> None:
    """Refuse or warn if resuming from `folder` is not what `resume_from_checkpoint` asked for."""
    step, path = manifest["progress"]["step"], Path(source).expanduser().resolve()
    if not own:
        if step >= max_steps:
            raise ConfigError(
                f"{_SOURCE}={source} is of step {step}, and trainer.max_steps={max_steps} counts those "
                "steps too. Raise trainer.max_steps."
            )
        return
    earlier = manifest["config"]["exp_manager"].get("resume_from_checkpoint")
    if (earlier and Path(earlier).expanduser().resolve() == path) or folder.resolve().is_relative_to(path):
        return  # The run began there, or that is where it continues anyway.
    fix = "give a new folder as exp_manager.explicit_log_dir"
    if path.parent == folder.parent.resolve():  # Continuing would soon prune it.
        raise ConfigError(
            f"{_SOURCE}={source}, but this run has reached {folder.name}. To go back, {fix}, or delete the "
            f"later checkpoints. To continue, leave {_SOURCE} out."
        )
    warn(f"{_SOURCE}={source} is not loaded, as this run has its own {folder}. To start from it, {fix}.")


def _agreed_fingerprint(corpus: Corpus) -> dict[str, Any]:
    """Check that all ranks have the same data. Raw bytes are compared by size, to avoid reading them all."""
    found = all_gather(
        len(corpus.text) if isinstance(corpus, RawCorpus) else (corpus.fingerprint, corpus.val_checksum)
    )
    if others := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
        raise ConfigError(
            f"ranks 0 and {others[0]} have different tokens. Every node needs the same files at data.path "
            "and data.val_path, the same data.tokenizer, and a data.cache_dir that it can write to."
        )
    return broadcast(corpus.fingerprint if dist.get_rank() == 0 else None)
