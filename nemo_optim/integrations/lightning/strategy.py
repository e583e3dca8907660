"""Lightning's strategy for an optimizer that reduces and shards by itself.

It imports one private function of Lightning, which `DDPStrategy` too uses to sync an unwrapped module.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer

from nemo_optim.checkpoint import folders
from nemo_optim.checkpoint.dcp import check_files
from nemo_optim.integrations.lightning.files import MAIN, find_folder, local_path, main_file, nemo_name
from nemo_optim.integrations.lightning.precision import FusedPrecision
from nemo_optim.integrations.lightning.steppers import find_ours, unwrap
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers.distributed_adam import DistributedFusedAdam
from nemo_optim.optimizers.sharded import chunks as sharded
from nemo_optim.parallel.buffers import broadcast_buffers
from nemo_optim.parallel.fsdp import has_sharded_params
from nemo_optim.parallel.gradients import reduce_data_parallel_grads
from nemo_optim.parallel.model import ModelParallelism, group_size

_ONE_FILE = "Pass Zero2Strategy(sharded_checkpoints=False) to save single files"


class Zero2Strategy(DDPStrategy):
    """Data parallelism with no DDP wrapper, for `DistributedFusedAdam`. It always uses `FusedPrecision`.

    Args:
        sharded_checkpoints: Save a checkpoint as a folder, in which each rank writes its own slices. If
            false, the first rank gathers the state and saves one ordinary file. Both kinds load either way.
        broadcast_buffers: As in DDP, give every rank the first rank's buffers after each step.
        **kwargs: Those of `DDPStrategy` that are not about DDP itself, such as `timeout` and `start_method`.
    """

    def __init__(
        self, *, sharded_checkpoints: bool = True, broadcast_buffers: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        own = [name for name in kwargs if name.startswith(("ddp_comm", "model_averaging"))]
        if unknown := [*self._ddp_kwargs, *own]:
            raise TypeError(
                f"Zero2Strategy takes no {unknown[0]}, because it does not wrap the model in DDP. Unused "
                "parameters need no option, and the reduction is tuned on DistributedFusedAdam"
            )
        self._sharded_checkpoints, self._broadcast_buffers = sharded_checkpoints, broadcast_buffers
        self._buffers_differ = False
        self._chunks: Path | None = None

    @property
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        """Replace Lightning's plugins with ours. Theirs read `.grad`, which a sharded optimizer empties."""
        if plugin is not None and type(plugin) in (Precision, HalfPrecision, MixedPrecision):
            plugin = FusedPrecision(plugin.precision, getattr(plugin, "scaler", None))
        if plugin is not None and not isinstance(plugin, FusedPrecision):
            raise ValueError(
                f"Zero2Strategy cannot work with {type(plugin).__name__}. Use FusedPrecision, or one of its "
                "precisions as Trainer(precision=...)"
            )
        self._precision_plugin = plugin

    def setup(self, trainer: Trainer) -> None:
        assert self.model is not None
        if has_sharded_params(list(self.model.parameters())):
            raise ValueError(
                "Zero2Strategy gives every rank the whole model, but FSDP or DTensor has sharded this one. "
                "Use ModelParallelStrategy, with FusedPrecision and MegatronFusedAdam"
            )
        super().setup(trainer)

    def configure_ddp(self) -> None:
        assert self.model is not None
        _sync_module_states(self.model)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        ours = [found for found in map(find_ours, self.optimizers) if found is not None]
        models = [ModelParallelism(), *(optimizer.grads.parallelism for optimizer in ours)]
        if any(group_size(model.group()) > 1 for model in models):
            raise ValueError("Zero2Strategy gives every rank the same model, so it cannot be model-parallel")
        for optimizer in self._sharded_optimizers():
            if optimizer.process_group_size != self.world_size:
                raise ValueError(
                    f"The optimizer reduces over {optimizer.process_group_size} of the "
                    f"{self.world_size} ranks. Build it in configure_optimizers, with no process_group"
                )

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._share_buffers()
        return super().training_step(*args, **kwargs)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        def then_reduce() -> Any:
            result = closure()
            reduce_data_parallel_grads(params_of(optimizer))
            return result

        reduces = isinstance(find_ours(optimizer), DistributedFusedAdam)
        result = super().optimizer_step(optimizer, closure if reduces else then_reduce, model, **kwargs)
        self._buffers_differ = True
        return result

    def on_validation_start(self) -> None:
        self._buffers_differ = True  # validation may start in the middle of gradient accumulation
        self._share_buffers()

    def on_train_end(self) -> None:
        self._share_buffers()
        for optimizer in self._sharded_optimizers():
            optimizer.param_sync()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not isinstance(optimizer := unwrap(optimizer), DistributedFusedAdam):
            return super().optimizer_state(optimizer)
        if self._sharded_checkpoints:
            return sharded.placeholder(optimizer, self.optimizers.index(optimizer))
        return optimizer.state_dict(gather_on_root=True) or {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        # Only the first rank's checkpoint dict is saved, and a hook may have edited only that one.
        states = checkpoint.get("optimizer_states", ())
        numbers = self.broadcast([s[sharded.SHARDED]["optimizer"] for s in states if sharded.SHARDED in s])
        if not numbers:
            self._save_one_file(checkpoint, filepath, storage_options)
            return
        if (path := local_path(filepath)) is None:
            raise ValueError(f"A sharded checkpoint needs a local path, not {filepath}. {_ONE_FILE}")
        if storage_options is not None or type(self.checkpoint_io) is not TorchCheckpointIO:
            raise ValueError(f"A sharded checkpoint takes no storage_options or CheckpointIO. {_ONE_FILE}")
        optimizers: list[Any] = self.optimizers
        chunks = [chunk for number in numbers for chunk in sharded.own_chunks(optimizers[number], number)]
        version = max(sharded.format_version(optimizers[number]) for number in numbers)
        folders.save(
            (nemo_name(path) if self._nemo_keeps(path) else path) / MAIN, checkpoint, chunks, version
        )

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if (folder := find_folder(checkpoint_path)) is not None:
            checkpoint_path = main_file(folder)
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        self._chunks = folders.find_chunks(checkpoint, local_path(checkpoint_path) or Path())
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint["optimizer_states"]
        if len(states) != len(self.optimizers):
            raise ValueError(
                f"The checkpoint has {len(states)} optimizers, and the model has {len(self.optimizers)}"
            )
        for optimizer, state in zip(self.optimizers, states, strict=True):
            if sharded.SHARDED in state:
                if self._chunks is None:
                    raise ValueError(
                        "The checkpoint has only a placeholder for a sharded optimizer. Save with "
                        "trainer.save_checkpoint, which also writes the state"
                    )
                check_files(self._chunks)
                sharded.load(optimizer, state, self._chunks)
            else:
                optimizer.load_state_dict(state)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        if not self.is_global_zero:
            return
        if (folder := find_folder(filepath)) is not None and (folder / MAIN).is_file():
            folders.remove(folder)
        else:
            super().remove_checkpoint(filepath)

    def _save_one_file(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any) -> None:
        if self.is_global_zero and (path := local_path(filepath)) and (path / MAIN).is_file():
            folders.replace_with_file(path, checkpoint)  # Lightning would drop the file into the folder
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def _sharded_optimizers(self) -> list[DistributedFusedAdam]:
        return [ours for ours in map(find_ours, self.optimizers) if isinstance(ours, DistributedFusedAdam)]

    def _share_buffers(self) -> None:
        if self._buffers_differ and self._broadcast_buffers and self.world_size > 1:
            assert self.model is not None
            broadcast_buffers(self.model, dist.group.WORLD)
        self._buffers_differ = False

    def _nemo_keeps(self, path: Path) -> bool:
        """Whether this path is one of those that `exp_manager`'s callback ranks, prunes and resumes."""
        assert self.lightning_module is not None
        return any(
            hasattr(callback, "UNFINISHED_CHECKPOINT_SUFFIX")
            and Path(getattr(callback, "dirpath", None) or ".").resolve() == path.parent.resolve()
            for callback in self.lightning_module.trainer.checkpoint_callbacks
        )
