"""Choosing the checkpoint that a run goes on from."""

from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from nemo_optim.training.checkpoints.compatibility import compare
from nemo_optim.training.checkpoints.store import Store, find_damage, read_manifest
from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import Corpus
from nemo_optim.training.data.raw_corpus import RawCorpus, corpus_for
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import warn


class Found(NamedTuple):
    folder: Path
    manifest: dict[str, Any]
    changes: list[str]
    damaged: list[Path]
    """Newer ones that were passed over."""
    corpus: Corpus
    """The one to go on with: a run that began on a file's raw bytes keeps them, in their order."""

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
        corpus = corpus_for(manifest["data"], config, corpus)
        changes = compare(folder, manifest, config, _agreed_fingerprint(corpus))
        for path, damage in damaged.items():
            if rank == 0:
                warn(f"{path} is damaged: {damage}. Going back to {folder.name}.")
        return Found(folder, manifest, changes, list(damaged), corpus)
    if damaged:
        reasons = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        raise ConfigError(
            f"every checkpoint in {store.root} is damaged ({reasons}). Restore one from a copy, or start a "
            "new run with another exp_manager.explicit_log_dir."
        )
    _agreed_fingerprint(corpus)  # taken now, so that it is of the text that training began on
    return None


def _agreed_fingerprint(corpus: Corpus) -> dict[str, Any]:
    """Nodes may have copies of their own. Raw bytes are compared by size, as hashing reads them all."""
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, len(corpus.text) if isinstance(corpus, RawCorpus) else corpus.fingerprint)
    if others := [rank for rank, theirs in enumerate(found) if theirs != found[0]]:
        raise ConfigError(
            f"ranks 0 and {others[0]} have different tokens. Every node needs the same files at data.path, "
            "the same data.tokenizer, and a data.cache_dir that it can write to."
        )
    return from_first_rank(corpus.fingerprint if dist.get_rank() == 0 else None)
