"""Saves checkpoints in the background. Training waits only for a copy of the state into host memory."""

import shutil
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from nemo_optim.checkpoint.dcp import Chunk, own_files, write_chunks
from nemo_optim.kernels.cpu.huge_pages import with_huge_pages
from nemo_optim.parallel.agreement import all_gather
from nemo_optim.training.checkpoints.run_folder import FolderWatch
from nemo_optim.training.checkpoints.state import build_manifest, local_chunks
from nemo_optim.training.checkpoints.store import CheckpointStore, checksum
from nemo_optim.training.errors import TrainingError
from nemo_optim.training.train_state import TrainState


class AsyncSaver:
    """Runs one save at a time. Every rank builds one, and calls its methods at the same steps."""

    def __init__(self, store: CheckpointStore, state: TrainState) -> None:
        self._store, self._state = store, state
        timeout = timedelta(minutes=state.config.trainer.distributed_timeout_minutes)
        # The writing threads have a group of their own, as their collectives run beside the training's.
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._thread: threading.Thread | None = None
        self._failure: str | None = None
        self._watch = FolderWatch(store.root.parent, dist.get_world_size()) if dist.get_rank() == 0 else None

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def start(self) -> None:
        self.wait()
        chunks = [chunk._replace(data=_on_host(chunk.data)) for chunk in local_chunks(self._state)]
        arguments = self._state.progress.step, chunks, build_manifest(self._state)
        self._thread = threading.Thread(target=self._write, args=arguments, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait until the latest save is complete on disk. Raises `TrainingError` if it failed."""
        self.join()
        if self._failure is not None:
            if self._watch:
                self._watch.check()  # That would be the cause.
            raise TrainingError(self._failure)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _write(self, step: int, chunks: list[Chunk], manifest: dict[str, Any]) -> None:
        partial, group = self._store.partial(step), self._group
        try:
            write_chunks(partial, chunks, group)
            chunks.clear()
            sums = all_gather({path.name: checksum(path) for path in own_files(partial, group)}, group)
            if self._watch:
                self._watch.check()
                merged = {name: digest for part in sums for name, digest in part.items()}
                self._store.commit(partial, manifest, merged, self._state.config.checkpoint.keep)
            dist.barrier(group)
        except (Exception, CheckpointException) as error:
            # DCP tells every rank about a failed write. Any other error is known only to this rank.
            failures = (
                error.failures if isinstance(error, CheckpointException) else {group.rank(): (error, None)}
            )
            rank, (cause, _) = min(failures.items())
            if group.rank() == 0:
                shutil.rmtree(partial, ignore_errors=True)  # errors are ignored: the disk may be full
            self._failure = (
                f"the checkpoint of step {step} could not be saved in {self._store.root}, on rank {rank}: "
                f"{_reason(cause)}. Earlier checkpoints are intact, and the same command resumes."
            )


def _reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"


def _on_host(tensor: Tensor) -> Tensor:
    return with_huge_pages(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")).copy_(tensor)
