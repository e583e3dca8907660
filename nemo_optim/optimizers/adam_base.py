"""The base class of both fused Adams: it checks, saves and loads their hyperparameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nemo_optim.kernels.formats import StateFormat
from nemo_optim.kernels.interface import is_capturing
from nemo_optim.optimizers.base import ClippingOptimizer
from nemo_optim.optimizers.hyperparameters import DeviceGroup, check_settings
from nemo_optim.optimizers.masters import MASTER_KEYS, MasterPolicy


class AdamBase(ClippingOptimizer):
    state_format = StateFormat()
    """The dtypes of the moments. This default serves pickles from before there was a choice."""
    has_muon = False
    """Whether Muon steps the groups that have `use_muon=True`."""
    _masters: MasterPolicy

    def _add_groups(
        self,
        params: ParamsT,
        lr: float | Tensor,
        bias_correction: bool,
        betas: Sequence[float],
        eps: float,
        adam_w_mode: bool,
        weight_decay: float,
        amsgrad: bool,
        capturable: bool,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "adam_w_mode": adam_w_mode,
            "weight_decay": weight_decay,
        }
        check_settings(defaults | {"amsgrad": amsgrad})
        self.capturable = bool(capturable)
        super().__init__(params, defaults | {"betas": tuple(betas)})

    def state_bytes(self, dtype: torch.dtype) -> float:
        """Return the bytes of moments and master that one element of a weight of this dtype takes."""
        master = self._masters.key(dtype)
        return self.state_format.bytes_per_element + (MASTER_KEYS[master].itemsize if master else 0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group["betas"] = tuple(param_group["betas"])  # weights_only=True refuses OmegaConf's lists
        self._mirror_groups()

    def _check_group(self, group: dict[str, Any]) -> None:
        check_settings(group)
        super()._check_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mirror_groups()

    def _mirror_groups(self) -> None:
        if self.capturable:
            device = self.grads.device
            if device.type == "meta":  # until the weights have storage
                device = torch.device("cpu")
            self.param_groups[:] = [
                group if isinstance(group, DeviceGroup) else DeviceGroup(group, device, self.param_groups)
                for group in self.param_groups
            ]

    def before_step(self) -> None:
        if is_capturing(self.grads.device) and not all(isinstance(g, DeviceGroup) for g in self.param_groups):
            fix = "Do not replace param_groups" if self.capturable else "Pass capturable=True"
            raise RuntimeError(f"A CUDA graph of this step would freeze the learning rate. {fix}")

    def save_groups(self) -> list[dict[str, Any]]:
        """Return `param_groups` as torch saves them, with each learning rate as a number."""
        saved, start = [], 0
        for group in self.param_groups:
            end = start + len(group["params"])
            saved.append(_plain({**group, "lr": float(group["lr"]), "params": list(range(start, end))}))
            start = end
        return saved

    def load_groups(self, settings: list[dict[str, Any]]) -> None:
        """Apply the settings that `read_settings` has found in saved groups."""
        modes = zip(self.param_groups, (saved.get("adam_w_mode") for saved in settings), strict=True)
        if changed := [mode for group, mode in modes if mode not in (None, group["adam_w_mode"])]:
            self.grads.warn_once(
                f"The state dict sets adam_w_mode={changed[0]}, so weight decay is now "
                f"{'decoupled, as in AdamW' if changed[0] else 'added to the gradient, as in Adam'}. To keep "
                "this optimizer's own mode, set it in param_groups after loading."
            )
        rows = [(group, group["lr"], saved) for group, saved in zip(self.param_groups, settings, strict=True)]
        for group, lr, saved in rows:
            lrs = {wanted.get("lr") for _, other, wanted in rows if other is lr}
            if isinstance(lr, Tensor) and "lr" in saved and len(lrs) == 1:
                # The caller may go on setting the learning rate through this tensor.
                group.update(saved | {"lr": lr.fill_(saved["lr"])})
            else:
                group.update(saved)


def _plain(group: dict[str, Any]) -> dict[str, Any]:
    """Convert NumPy's scalars, which `weights_only=True` refuses to load."""

    def plain(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic) else value

    return {key: plain(value) for key, value in group.items()} | {"betas": tuple(map(plain, group["betas"]))}
