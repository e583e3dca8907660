"""Averages full gradients over the data-parallel ranks while the backward pass is still running."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from nemo_optim.parallel.backward import listen
from nemo_optim.parallel.gradients import BUCKET_CAP_MB, BucketedAverage


class OverlappedAverage:
    """Does what `reduce_data_parallel_grads` does, but starts each bucket as soon as its gradients are there.

    Run every backward pass of a step but the last inside `no_sync`, then call `finish`.

    Args:
        params: In the order of the forward pass. Any hook that fills a `main_grad` must be on them already.
    """

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params[::-1]
        self._syncing = True
        self._average: BucketedAverage | None = None
        self._arrived: set[Tensor] = set()
        listen(params, self)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._syncing = False
        try:
            yield
        finally:
            self._syncing = True

    def arrived(self, param: Tensor) -> None:
        if self._syncing:
            self._arrived.add(param)
            self._this_step().start_ready(self._arrived)

    def finish(self) -> None:
        """Average whatever the backward pass has not, and wait for the result."""
        self._this_step().finish()
        self._average, self._arrived = None, set()

    def _this_step(self) -> BucketedAverage:
        if self._average is None:
            self._average = BucketedAverage(self._params, None, BUCKET_CAP_MB)
        return self._average
