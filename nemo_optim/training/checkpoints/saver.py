"""Saves in the background. Training waits only for a copy of this rank's part into host memory."""

import shutil
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from nemo_optim.checkpoint.dcp import Chunk, write_chunks
from nemo_optim.kernels.pages import with_huge_pages
from nemo_optim.training.checkpoints.state import describe, own_blocks
from nemo_optim.training.checkpoints.store import Store, checksum
from nemo_optim.training.errors import TrainingError
from nemo_optim.training.trainer import Trainer


class Saver:
    """One save is under way at a time. Every rank builds one, and calls its methods at the same steps."""

    def __init__(self, store: Store, trainer: Trainer) -> None:
        self._store, self._trainer = store, trainer
        timeout = timedelta(minutes=trainer.config.trainer.distributed_timeout_minutes)
        # The writing threads have a group of their own, as their collectives run beside the training's.
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._thread: threading.Thread | None = None
        self._failure: str | None = None

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def start(self) -> None:
        self.wait()
        blocks = [block._replace(data=_on_host(block.data)) for block in own_blocks(self._trainer)]
        arguments = self._trainer.progress.step, blocks, describe(self._trainer)
        self._thread = threading.Thread(target=self._write, args=arguments, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Until the latest save is complete on disk. Raises `TrainingError` if it failed."""
        self.join()
        if self._failure is not None:
            raise TrainingError(self._failure)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _write(self, step: int, blocks: list[Chunk], manifest: dict[str, Any]) -> None:
        partial, group = self._store.partial(step), self._group
        try:
            files = write_chunks(partial, blocks, group)
            blocks.clear()
            sums: list[Any] = [None] * group.size()
            dist.all_gather_object(sums, {path.name: checksum(path) for path in files}, group)
            if group.rank() == 0:
                merged = {name: digest for part in sums for name, digest in part.items()}
                self._store.commit(partial, manifest, merged, self._trainer.config.checkpoint.keep)
            dist.barrier(group)
        except (Exception, CheckpointException) as error:
            # Every rank hears of a failed write, and only this one of any other fault.
            failures = (
                error.failures if isinstance(error, CheckpointException) else {group.rank(): (error, None)}
            )
            rank, (cause, _) = min(failures.items())
            if group.rank() == 0:
                shutil.rmtree(partial, ignore_errors=True)  # the disk may well be full
            self._failure = (
                f"the checkpoint of step {step} could not be saved in {self._store.root}, on rank {rank}: "
                f"{_reason(cause)}. Earlier checkpoints are whole, and the same command resumes."
            )


def _on_host(tensor: Tensor) -> Tensor:
    return with_huge_pages(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")).copy_(tensor)


def _reason(error: BaseException) -> str:
    return (
        error.strerror
        if isinstance(error, OSError) and error.strerror
        else f"{type(error).__name__}: {error}"
    )
