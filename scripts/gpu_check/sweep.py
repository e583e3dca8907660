"""The stage that times the bf16 step under other kernel settings, and checks each one's result.

A step updates in place, so every variant gets a fresh copy of one starting state. The search takes one group
of settings at a time, and keeps the best so far.
"""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from nemo_optim import MegatronFusedAdam
from nemo_optim.kernels.gpu import backend as triton_backend
from scripts.benchmark_step import TRAFFIC, memory_pass
from scripts.gpu_check.context import Context, require
from scripts.measuring import interleave
from scripts.recipes import MODELS, SETTINGS, make_params


class Variant(NamedTuple):
    num_warps: int
    maxnreg: int | None
    update_block: int
    update_chunk: int
    measure_block: int
    measure_chunk: int

    def constants(self) -> dict[str, dict[str, int | None]]:
        """The dictionaries of `triton_backend` that this variant changes, by name."""
        limit = {} if torch.version.hip else {"maxnreg": self.maxnreg}
        return {
            "MEASURE": {"CHUNK": self.measure_chunk, "BLOCK": self.measure_block},
            "UPDATE": {"CHUNK": self.update_chunk, "BLOCK": self.update_block},
            "OPTIONS": {"num_warps": self.num_warps, **limit},
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        changed = {name: getattr(triton_backend, name) | new for name, new in self.constants().items()}
        with patch.multiple(triton_backend, **changed):
            yield


def current_variant() -> Variant:
    options, update, measure = triton_backend.OPTIONS, triton_backend.UPDATE, triton_backend.MEASURE
    sizes = update["BLOCK"], update["CHUNK"], measure["BLOCK"], measure["CHUNK"]
    return Variant(options["num_warps"], options.get("maxnreg"), *sizes)


def searches() -> list[list[dict[str, int | None]]]:
    """The groups of changes to try. Each thread of the update gets 4, 8 or 16 elements of a block."""
    limits = (None,) if torch.version.hip else (64, 128, None)
    return [
        [
            {"num_warps": warps, "update_block": 32 * warps * elements, "maxnreg": limit}
            for warps, elements, limit in product((2, 4, 8), (4, 8, 16), limits)
        ],
        [{"update_chunk": 1 << power} for power in range(12, 18)],
        [
            {"measure_block": block, "measure_chunk": chunk}
            for block, chunk in product((2048, 4096, 8192), (1 << 14, 1 << 16, 1 << 18))
        ],
    ]


class _Trials:
    """Steps copies of one state, and compares each result with that of the current settings."""

    def __init__(self, context: Context) -> None:
        self._rounds = {"rounds": 1, "warmup": 0} if context.rehearsal else {"rounds": 9}
        self._params = make_params(MODELS[context.model], torch.bfloat16, "cuda")
        self._norm = math.hypot(*(float(p.grad.double().norm()) for p in self._params))
        # With no clipping the update does not depend on the order of the norm's sum, so its bits must match.
        self._start = MegatronFusedAdam(self._params, **SETTINGS, capturable=True)
        self._start.step()
        self._expected = _tensors(self._step_a_copy())
        copy, moved = memory_pass("cuda", 1 << 16) if context.rehearsal else memory_pass("cuda")
        copy_seconds = interleave({"copy": copy}, "cuda", **self._rounds)["copy"][0]
        self.ideal_seconds = TRAFFIC["bf16"] * sum(map(Tensor.numel, self._params)) * copy_seconds / moved

    def time(self, variant: Variant) -> float:
        """The seconds that a step takes. Raises if its result is wrong."""
        gc.collect()  # the previous copy
        with variant.applied():
            optimizer = self._step_a_copy()
            norm = float(optimizer.last_step.grad_norm)
            require(math.isclose(norm, self._norm, rel_tol=1e-5), f"the norm is {norm}, not {self._norm}")
            same = map(torch.equal, _tensors(optimizer), self._expected)
            require(all(same), "the weights or the state differ from those of the current settings")
            return interleave({"step": optimizer.step}, "cuda", **self._rounds)["step"][0]

    def _step_a_copy(self) -> MegatronFusedAdam:
        copies = [param.detach().clone().requires_grad_() for param in self._params]
        for copy, param in zip(copies, self._params, strict=True):
            copy.grad = param.grad  # a step only reads it
        optimizer = MegatronFusedAdam(copies, **SETTINGS, capturable=True)
        optimizer.load_state_dict(self._start.state_dict())
        optimizer.step()
        return optimizer


def _tensors(optimizer: MegatronFusedAdam) -> list[Tensor]:
    params = optimizer.param_groups[0]["params"]
    return [*params, *(value for param in params for _, value in sorted(optimizer.state[param].items()))]


def sweep(context: Context) -> None:
    trials, current = _Trials(context), current_variant()
    seconds: dict[Variant, float] = {}

    def measure(variant: Variant) -> float:
        taken = trials.time(variant)
        cells = "".join(f"{value!s:>15}" for value in variant)
        context.note(f"{cells}{taken * 1e3:10.3f}{trials.ideal_seconds / taken:9.1%}")
        return taken

    context.note(f"The bf16 step of the {context.model} model. The first row has the current settings.")
    context.note("".join(f"{name:>15}" for name in Variant._fields) + f"{'ms':>10}{'of copy':>9}")
    seconds[current], best = measure(current), current
    for changes in searches():
        for variant in [
            best._replace(**change) for change in (changes[:1] if context.rehearsal else changes)
        ]:
            if variant not in seconds:
                with context.attempt(str(variant)):
                    seconds[variant] = measure(variant)
        best = min(seconds, key=seconds.__getitem__)
    context.note("The current and the best settings again, since the fastest of many is partly luck:")
    speedup = measure(current) / measure(best)
    context.note(f"The best settings are {speedup:.3f} times as fast. In kernels/gpu/backend.py they are:")
    for name, values in best.constants().items():
        context.note(f"  {name}: {values}")
