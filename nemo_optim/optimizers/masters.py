"""Stores a weight's fp32 master as a copy or as a 16-bit remainder, and converts between the two."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_optim.kernels.bits import read_master, split_master
from nemo_optim.kernels.cpu.huge_pages import with_huge_pages

MASTER_KEYS = {"master": torch.float32, "remainder": torch.int16}
"""The two forms of a master: each one's key in a parameter's state, and its dtype."""


@dataclass(frozen=True)
class MasterPolicy:
    enabled: bool
    remainders: bool

    @classmethod
    def from_options(cls, master_weights: bool, store_param_remainders: bool | None) -> "MasterPolicy":
        if store_param_remainders and not master_weights:
            raise ValueError("store_param_remainders=True stores masters, which master_weights=False forbids")
        return cls(bool(master_weights), store_param_remainders is None or bool(store_param_remainders))

    def key(self, dtype: torch.dtype) -> str | None:
        """Return the state key of the master for a weight of this dtype, or None if it has no master."""
        if not self.enabled or dtype == torch.float32:
            return None
        return "remainder" if self.remainders and dtype == torch.bfloat16 else "master"


def empty_state(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return with_huge_pages(torch.empty_like(weight, dtype=dtype))


def master_form(keys: Container[str]) -> str | None:
    return next((form for form in MASTER_KEYS if form in keys), None)


def stored_master(state: dict[str, Tensor]) -> Tensor | None:
    return state.get("master", state.get("remainder"))


def convert_master(weight: Tensor, stored: Tensor | None, key: str) -> Tensor:
    """Return a weight's master in the form `key`, from the stored master or else from the weight.

    Turning an fp32 master into a remainder rewrites the weight where the master lies exactly halfway
    between two bf16 values, because the two forms break that tie differently.
    """
    if stored is not None and stored.dtype == MASTER_KEYS[key]:
        return stored.to(weight.device)
    if stored is None or (stored.dtype == torch.int16 and weight.dtype != torch.bfloat16):
        fresh = empty_state(weight, MASTER_KEYS[key])
        return fresh.copy_(weight.detach()) if key == "master" else fresh.zero_()
    value = read_master(weight.detach(), stored.to(weight.device))
    if key == "master":
        return value
    rounded, remainder = split_master(value)
    weight.detach().copy_(rounded)
    return remainder
