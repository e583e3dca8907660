"""Our Adam on one part of a Megatron model, with its state saved as Megatron's own Adam saves it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from nemo_optim.grads.base import GradList
from nemo_optim.grads.local import LocalGrads
from nemo_optim.kernels.bits import read_master, split_master
from nemo_optim.kernels.metadata import TensorList
from nemo_optim.optimizer_utils import params_of
from nemo_optim.optimizers.fused_adam import MegatronFusedAdam
from nemo_optim.optimizers.masters import MasterPolicy, stored_master
from nemo_optim.optimizers.moments import CONVERTED, copy_moments, widened
from nemo_optim.optimizers.state_dicts import SavedState, read_state_dict
from nemo_optim.parallel.model import NormScope

_DECAY_MODES = ("adam_w_mode", "decoupled_weight_decay")


class Source(NamedTuple):
    """Where a tensor that we step comes from."""

    name: str
    param: Any
    span: slice | None
    """This rank's elements of the flattened parameter, or None for the parameter itself."""
    counted: bool
    """Whether this rank counts it in the norm."""


class BufferGrads(LocalGrads):
    """The gradients in the buffers of Megatron's DDP, read in place."""

    def __init__(
        self, adam: MegatronFusedAdam, sources: Mapping[Tensor, Source], group: ProcessGroup, device: Any
    ) -> None:
        super().__init__(adam, 0.0, adam.grads.kernels, adam.grads.parallelism)
        self._sources, self._group, self._device = sources, group, device

    @property
    def device(self) -> torch.device:
        return self._device  # A rank may have no parameter to tell it by.

    def collect(self) -> GradList:
        found = GradList(TensorList(), TensorList(), [])
        for index, group in enumerate(self.optimizer.param_groups):
            for weight in group["params"]:
                _, param, span, _ = self._sources[weight]
                found.tensors.append(param.main_grad if span is None else param.main_grad.view(-1)[span])
            found.params.extend(group["params"])
            found.groups.extend([index] * len(group["params"]))
        return found

    def count_zeros(self) -> Tensor:
        found = self.collect()
        scope = self._scope(found.params, local=False)
        total = torch.zeros((), dtype=torch.int64, device=self.device)
        for grad, counted in zip(found.tensors, scope.counted, strict=True):
            if counted:
                total += grad.numel() - grad.count_nonzero()
        scope.all_reduce(total)
        return total

    def _scope(self, params: list[Tensor], local: bool) -> NormScope:
        return NormScope([self._sources[weight].counted for weight in params], [self._group])


class PartAdam(MegatronFusedAdam):
    """Takes the place of the Adam that Megatron has built, on the same groups.

    State is allocated at once and loaded in place, so that a resume needs no room for a second copy. Each
    group holds the step count, as in Transformer Engine's Adam, since a rank may have no parameters.
    """

    grads: BufferGrads

    def __init__(
        self, replaced: Optimizer, config: Any, sources: Mapping[Tensor, Source], group: Any, device: Any
    ) -> None:
        self.sources = sources
        self._saves_step_per_param = isinstance(replaced, torch.optim.Adam)
        groups = [each | {"step": 0} for each in replaced.param_groups]
        super().__init__(
            groups or [{"params": []}],  # torch refuses an empty list
            adam_w_mode=config.decoupled_weight_decay,
            store_param_remainders=config.store_param_remainders,
            exp_avg_dtype=_moment_dtype(config.exp_avg_dtype),
            exp_avg_sq_dtype=_moment_dtype(config.exp_avg_sq_dtype),
        )
        del self.param_groups[len(groups) :]
        self.grads = BufferGrads(self, sources, group, device)
        policy = MasterPolicy.from_options(True, config.store_param_remainders)
        self.state_shards_to_load({weight: policy.key(weight.dtype) for weight in params_of(self)})

    def master(self, weight: Tensor) -> Tensor:
        """Return the fp32 value that the next step starts from. For a 16-bit weight it is a new tensor."""
        stored = stored_master(self.state[weight])
        return weight.detach() if stored is None else read_master(weight.detach(), stored.to(weight.device))

    def master_to_save(self, weight: Tensor, as_remainder: bool = False) -> Tensor:
        """Return a master for a checkpoint. One that has to be rebuilt is returned in host memory.

        With `--async-save --ckpt-assume-constant-structure`, the writer keeps the GPU tensors of the first
        checkpoint and reads them again for each later one. It takes host tensors anew every time.
        """
        master = self.master(weight)
        if weight.dtype == torch.float32:
            return master
        return (split_master(master)[1] if as_remainder else master).cpu()

    @torch.no_grad()
    def set_master(self, weight: Tensor, value: Tensor) -> None:
        """Set a master from its fp32 value or its int16 remainder. Where it no longer rounds to the weight
        at the next step, the weight wins."""
        state = self.state[weight]
        if weight.dtype == torch.float32:
            weight.copy_(value)
        elif value.dtype == torch.int16:
            state.pop("master", None)
            state["remainder"].copy_(value)
        elif "remainder" in state:
            # The next step turns it into a remainder, as the weights may be loaded after us.
            state["master"] = value.to("cpu", torch.float32, copy=True)
        else:
            state["master"].copy_(value)

    def moments(self, weight: Tensor) -> dict[str, Tensor]:
        """Return the moments in fp32, as Megatron saves them. Narrow ones convert back exactly.

        Those are rebuilt for each checkpoint, so they are returned in host memory, as in `master_to_save`.
        """
        wide = widened(self.state[weight])
        return {
            moment.name: wide[moment.name] if dtype == torch.float32 else wide[moment.name].cpu()
            for moment, dtype in self.state_format.moments()
        }

    def set_moments(self, weight: Tensor, saved: Mapping[str, Tensor]) -> None:
        """Set the moments from saved ones, or to zero if there are none."""
        if not saved:
            for key in self.state_format.dtypes():
                self.state[weight][key].zero_()
        elif copy_moments(self.state[weight], saved):
            self.grads.warn_once(CONVERTED)

    def reset_master(self, weight: Tensor) -> None:
        """Make a master equal to its weight."""
        has_remainder = "remainder" in self.state[weight]
        self.set_master(weight, weight.new_zeros((), dtype=torch.int16) if has_remainder else weight)

    def state_dict(self) -> dict[str, Any]:
        """Return the moments and the groups. Megatron saves the masters apart from them."""
        groups, params = self.save_groups(), params_of(self)
        state = {index: self.moments(p) for index, p in enumerate(params)}
        for group in groups:
            del group["adam_w_mode"]
            for index in group["params"] if self._saves_step_per_param else ():
                state[index]["step"] = torch.tensor(float(group["step"]))
        return {"state": state, "param_groups": groups}

    def read_state(self, state_dict: dict[str, Any]) -> SavedState:
        """Check a state dict of torch's, apex's or Transformer Engine's Adam, and change nothing."""
        entries, saved_groups = state_dict["state"].values(), state_dict["param_groups"]
        # torch counts steps for each parameter. The others count them for each group that has parameters.
        steps = [e["step"] for e in entries if "step" in e] or [g.get("step") or 0 for g in saved_groups]
        step = int(max(steps, default=0))
        if not step and any(entry["exp_avg_sq"].any() for entry in entries):
            raise ValueError(
                "The checkpoint has Adam's moments but no step count. Load it with --no-load-optim"
            )
        # As with Megatron's own Adam, the config chooses between Adam and AdamW, and the checkpoint does not.
        groups = [
            {k: v for k, v in g.items() if k not in _DECAY_MODES} | {"step": step} for g in saved_groups
        ]
        saved = read_state_dict(
            state_dict | {"param_groups": groups},
            self.param_groups,
            lambda weight: f"parameter {self.sources[weight].name!r}",
        )
        return saved._replace(settings=[settings | {"step": step} for settings in saved.settings])

    def load_state(self, state_dict: dict[str, Any]) -> None:
        saved = self.read_state(state_dict)
        self.load_groups(saved.settings)
        for group in self.param_groups:
            for weight in group["params"]:
                state, entry = self.state[weight], saved.state.get(weight, {})
                state["step"].fill_(group["step"])
                self.set_moments(weight, entry)
                if "master" in entry:
                    self.set_master(weight, entry["master"])
                elif not entry:
                    self.reset_master(weight)


def _moment_dtype(value: torch.dtype | str) -> torch.dtype | str:
    """Megatron's flag says fp8 for 8 bits, which its parser turns into uint8."""
    return torch.uint8 if value == "fp8" else value
