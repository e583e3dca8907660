"""Shows sharded state as `optimizer.state`, where torch's tools and users' code look for it."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from nemo_optim.optimizers.base import StateShard
from nemo_optim.optimizers.sharded.state import ShardedState


class ShardedValue:
    """A placeholder for a state tensor that is split over ranks or buckets. Using it as a tensor raises."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __repr__(self) -> str:
        return f"<sharded {self._key}>"

    def _why(self) -> str:
        return (
            f"This parameter's {self._key} is split over ranks or buckets. Read it from the optimizer's "
            "state_dict(). To change it, assign a full tensor on every rank"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._why())

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self._why())

    __float__ = __int__ = __bool__ = __add__ = __sub__ = __mul__ = __truediv__ = __eq__ = _refuse


class ParamState(MutableMapping[str, Any]):
    """One parameter's entry. Assigning a full tensor copies this rank's parts of it into the state."""

    def __init__(self, state: ShardedState, param: Tensor) -> None:
        self._state, self._param = state, param

    def _keys(self) -> list[str]:
        return self._state.keys_of(self._param) if self._param in self._state.started else []

    def _shards(self) -> list[StateShard]:
        return self._state.shards_of(self._param)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._keys(), *self._state.extras.get(self._param, ())])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys():
            return self._state.extras.get(self._param, {})[key]
        (bucket, _), *others = self._state.layout.places[self._param]
        if others or bucket.sharding.size > 1:
            return ShardedValue(key)
        (shard,) = self._shards()
        return shard.step if key == "step" else shard.tensors[key].view(self._param.shape)

    @torch.no_grad()
    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, ShardedValue):  # as when a trainer moves each value to a device
            return
        if key not in self._state.keys_of(self._param):
            self._state.extras.setdefault(self._param, {})[key] = value
            return
        value = torch.as_tensor(value)
        if value.shape != (needed := () if key == "step" else self._param.shape):
            raise ValueError(f"{key} must have the shape {tuple(needed)}, not {tuple(value.shape)}")
        self._state.started.add(self._param)
        for shard in self._shards():
            if key == "step":
                shard.step.copy_(value)  # type: ignore[union-attr]
            else:
                part = shard.tensors[key]
                part.copy_(value.reshape(-1)[shard.offset : shard.offset + len(part)])

    def __delitem__(self, key: str) -> None:
        if key in self._keys():
            raise TypeError(
                f"{key} cannot be removed alone. Use `del optimizer.state[param]` to reset it all"
            )
        del self._state.extras.get(self._param, {})[key]

    def clear(self) -> None:
        self._state.forget(self._param)


class StateView(MutableMapping[Any, Any]):
    """Acts as torch's `defaultdict(dict)`. Deleting a parameter's entry resets its state."""

    def __init__(self, state: ShardedState) -> None:
        self._state = state

    def __contains__(self, key: Any) -> bool:
        state = self._state
        return key in state.started or bool(state.extras.get(key)) or key in state.other

    def __iter__(self) -> Iterator[Any]:
        return iter([*filter(self.__contains__, self._state.layout.params), *self._state.other])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __bool__(self) -> bool:
        """Whether there is state or a gradient. If not, torch's `get_state_dict` steps to create state."""
        return len(self) > 0 or self._state.has_gradients

    def __getitem__(self, key: Any) -> Any:
        return (
            ParamState(self._state, key) if isinstance(key, Tensor) else self._state.other.setdefault(key, {})
        )

    def get(self, key: Any, default: Any = None) -> Any:
        return default if key not in self else self[key]  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        value = _copied(self[key]) if isinstance(key, Tensor) else self[key]
        del self[key]
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, Tensor):
            self._state.other[key] = value
            return
        entry = _copied(value)
        if not any(isinstance(item, ShardedValue) for item in entry.values()):
            self._state.forget(key)
        elif key not in self._state.started:
            raise ValueError(
                "Sharded state cannot be moved or put back. Use state_dict() and load_state_dict()"
            )
        self[key].update(entry)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if isinstance(key, Tensor):
            self._state.forget(key)
        else:
            del self._state.other[key]


def _copied(entry: Any) -> dict[str, Any]:
    """Copy an entry's tensors, which may be views of state that is about to be reset."""
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in entry.items()}
