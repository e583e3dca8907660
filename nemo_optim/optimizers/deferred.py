"""An unscale and a clip that were asked for before the step, which folds them into its one factor."""

import math

import torch
from torch import Tensor


class Deferred:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """In place: Lightning runs the optimizer's methods on a proxy, which would keep any new attribute."""
        self.stepped = False
        self.known_norm: tuple[int, Tensor] | None = None
        """With the version of the gradients that it was measured on."""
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

    def add_clip(self, limit: float, params: list[Tensor] | None, device: torch.device) -> None:
        """The tightest limit holds. 0 and infinity ask for none."""
        if not 0 < limit < math.inf:
            return
        if self._limit is not None and _identify(params) != _identify(self.clipped):
            raise ValueError(
                "This step is already clipped by the norm of other parameters, and there is one clip for all "
                "gradients. Call clip_grad_norm with the same parameters, or use grad_norm to only measure"
            )
        stored = torch.full((), limit, dtype=torch.float32, device=device)
        stored = stored if self.unscale is None else stored / self.unscale
        self._limit, self.clipped = stored if self._limit is None else stored.minimum(self._limit), params

    def take_limit(self, inverse: Tensor) -> Tensor | None:
        """The limit on the gradients once a scaler's `inverse` is applied too. It serves one step."""
        limit, self._limit = self._limit, None
        return None if limit is None else limit * self.unscaled(inverse)


def _identify(params: list[Tensor] | None) -> set[int] | None:
    return None if params is None else set(map(id, params))
