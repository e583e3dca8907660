"""Shows sharded state as `optimizer.state`, where torch's tools and users' code look for it."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from nemo_optim.kernels.formats import length_of, shape_of
from nemo_optim.optimizers.sharded.state import ShardedState
from nemo_optim.torch_internals import without_subclass_overrides

_CANNOT_MOVE = "Sharded state cannot be copied, moved or put back. Use state_dict() and load_state_dict()"
_IN_PLACE = ("zero_", "fill_", "mul_", "div_", "add_", "sub_", "clamp_")
_MOVES = ("to", "cpu", "cuda", "detach", "data")
_METADATA = ("shape", "size", "dim", "ndim", "numel", "dtype", "element_size", "is_floating_point")


class ShardedValue(Tensor):
    """Stands for a state tensor that is split over ranks or buckets.

    In-place arithmetic with numbers reaches every part, and a move to a device leaves the state where it is.
    Anything that would read its values is refused.
    """

    entry: "ParamState"
    key: str

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded {self.key}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        own, *others = args or [None]
        if isinstance(own, cls):
            if name in _METADATA:
                with without_subclass_overrides():
                    return func(*args, **kwargs or {})
            if name in ("device", "is_cuda", "is_cpu", "is_meta"):
                return getattr(own.entry.param, name)
            if name in _MOVES:
                return own
            if name in _IN_PLACE and not any(isinstance(other, Tensor) and other.dim() for other in others):
                for _, part in own.entry.parts(own.key):
                    func(part, *others, **kwargs or {})
                return own
        raise RuntimeError(  # not TypeError, which torch's comparisons would swallow
            f"This state is split over ranks or buckets, so it has no {name}. Read it from the optimizer's "
            "state_dict(). To change it, assign a full tensor on every rank"
        )


class ParamState(MutableMapping[str, Any]):
    """One parameter's entry. Assigning a full tensor copies this rank's parts of it into the state."""

    def __init__(self, state: ShardedState, param: Tensor) -> None:
        self._state, self.param, self._resets = state, param, state.resets[param]

    def is_current_for(self, param: Tensor) -> bool:
        """Whether this is that parameter's entry, and its state has not been reset since."""
        return param is self.param and self._resets == self._state.resets[param]

    def parts(self, key: str) -> list[tuple[int, Tensor]]:
        """Return this rank's parts of one tensor, with their offsets."""
        shards = self._state.shards_of(self.param)
        return [(length_of(key, s.offset), s.step if key == "step" else s.tensors[key]) for s in shards]  # type: ignore[misc]

    def _dtypes(self) -> dict[str, torch.dtype]:
        return self._state.dtypes_of(self.param) if self.param in self._state.started else {}

    def __iter__(self) -> Iterator[str]:
        return iter([*self._dtypes(), *self._state.extras.get(self.param, ())])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, key: str) -> Any:
        if (dtype := self._dtypes().get(key)) is None:
            return self._state.extras.get(self.param, {})[key]
        (bucket, _), *others = self._state.layout.places[self.param]
        shape = () if key == "step" else shape_of(key, self.param.shape)
        if not others and bucket.sharding.size == 1:
            return self.parts(key)[0][1].view(shape)
        value = torch.empty(shape, dtype=dtype, device="meta").as_subclass(ShardedValue)
        value.entry, value.key = ParamState(self._state, self.param), key
        return value

    @torch.no_grad()
    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, ShardedValue):  # as after `entry[key] = entry[key].to(device)`
            if value.key != key or not value.entry.is_current_for(self.param):
                raise ValueError(_CANNOT_MOVE)
        elif key not in ("step", *self._state.tensor_keys):
            self._state.extras.setdefault(self.param, {})[key] = value
        elif key not in self._state.dtypes_of(self.param):
            raise ValueError(
                f"This parameter has no {key} to assign to. If it is new to the optimizer, is frozen or has "
                "moments of another dtype, give it its state through load_state_dict()"
            )
        else:
            self._assign(key, torch.as_tensor(value))

    def _assign(self, key: str, value: Tensor) -> None:
        if value.shape != (needed := () if key == "step" else shape_of(key, self.param.shape)):
            raise ValueError(f"{key} must have the shape {tuple(needed)}, not {tuple(value.shape)}")
        self._state.started.add(self.param)
        for offset, part in self.parts(key):
            part.copy_(value if key == "step" else value.reshape(-1)[offset : offset + len(part)])

    def __delitem__(self, key: str) -> None:
        if key in self._dtypes():
            raise TypeError(f"{key} cannot be removed alone. `del optimizer.state[param]` resets it all")
        del self._state.extras.get(self.param, {})[key]

    def __reduce__(self) -> NoReturn:
        raise TypeError(_CANNOT_MOVE)

    def clear(self) -> None:
        self._state.forget(self.param)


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
        if isinstance(value, ParamState):
            if not value.is_current_for(key):
                raise ValueError(_CANNOT_MOVE)
            return
        entry = _copied(value)
        if not any(isinstance(item, ShardedValue) for item in entry.values()):
            self._state.forget(key)
        self[key].update(entry)

    def replace(self, value: Mapping[Any, Any]) -> "StateView":
        """Do what `optimizer.state = value` does, and return the view to use from then on."""
        if isinstance(value, StateView):
            if value is not self:
                raise ValueError(_CANNOT_MOVE)
            return self
        for key in self.keys() - value.keys():
            del self[key]
        self.update(value)
        return StateView(self._state)

    def __reduce__(self) -> NoReturn:
        raise TypeError(_CANNOT_MOVE)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if isinstance(key, Tensor):
            self._state.forget(key)
        else:
            del self._state.other[key]


def _copied(entry: Any) -> dict[str, Any]:
    """Copy an entry's tensors, which may be views of state that is about to be reset."""
    return {key: value.clone() if type(value) is Tensor else value for key, value in entry.items()}
