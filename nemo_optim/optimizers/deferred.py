"""An unscale and a clip that were asked for before the step, which folds them into its one factor."""

import torch
from torch import Tensor


class Deferred:
    def __init__(self) -> None:
        self.unscale: Tensor | None = None
        self.clipped: list[Tensor] | None = None
        """The parameters whose norm decides the clip, if not all."""
        self._limit: Tensor | None = None
        """On the gradients as they are stored, whatever is unscaled before or after."""
        self._version = -1

    def add_unscale(self, inv_scale: Tensor, version: int) -> None:
        """Factors for the same gradients multiply. One that is repeated after more gradients counts once."""
        self.unscale = self.unscaled(inv_scale) if version == self._version else inv_scale
        self._version = version

    def unscaled(self, inverse: Tensor) -> Tensor:
        return inverse if self.unscale is None else inverse * self.unscale

    def set_clip(self, limit: float, params: list[Tensor] | None, device: torch.device) -> None:
        stored = torch.full((), limit, dtype=torch.float32, device=device)
        self._limit = (stored if self.unscale is None else stored / self.unscale) if limit else None
        self.clipped = params

    def take_limit(self, inverse: Tensor) -> Tensor | None:
        """The limit on the gradients once a scaler's `inverse` is applied too. It serves one step."""
        limit, self._limit = self._limit, None
        return None if limit is None else limit * self.unscaled(inverse)
