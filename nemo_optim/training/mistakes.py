"""Checking composed settings against the schema, and Hydra's errors as short messages."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from nemo_optim.training.config.schema import Config
from nemo_optim.training.errors import ConfigError, suggest


def typed(settings: DictConfig) -> Config:
    """Check against the schema once more: `+key=value` and a user's own file get past Hydra's check."""
    try:
        plain = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain)))
    except OmegaConfBaseException as error:
        raise ConfigError(explain(error)) from None
    config.optim = _unquoted(config.optim)
    return config


def _unquoted(value: Any) -> Any:
    """The schema does this for other blocks. Left as text, a quoted "false" would count as true."""
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unquoted, value))
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def explain(error: BaseException) -> str:
    """Hydra's or OmegaConf's error as a line or two that name the key and the fix."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        fix = "Files go in data.path." if group == "data" else suggest(choice, error.options)
        return f"{group}={choice} is not known. {fix}"
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read '{error.override}'. Write key=value, and quote a value that has spaces or "
            "punctuation twice, as in \"data.path='my (1).txt'\"."
        )
    cause = error.__cause__ or error.__context__ if isinstance(error, HydraException) else error
    if not isinstance(cause, OmegaConfBaseException) or not cause.full_key:
        return str(error).strip()
    key, parent = str(cause.full_key), cause.parent_node
    if isinstance(cause, MissingMandatoryValue):
        return f"{key} is not set. To lay a file over the defaults, give it plainly: train.py my.yaml."
    if not isinstance(cause, AttributeError | KeyError) or not isinstance(parent, DictConfig):
        return f"{key}: {str(cause).splitlines()[0]}. --help lists each setting with its default."
    prefix = key[: key.rfind(".") + 1]
    siblings = [f"{prefix}{name!s}" for name in parent if name != "hydra"]
    if prefix.startswith("optim."):
        extra = f" To pass it to the optimizer or scheduler anyway, write +{key}=VALUE."
        return f"{key} is not a setting. {suggest(key, siblings)}{extra}"
    elsewhere = [name for name in _keys(parent._get_root()) if name.endswith(f".{cause.key}")]
    return f"{key} is not a setting. {suggest(key, elsewhere or siblings)}"


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    """The dotted name of every setting under `node`."""
    for name, child in node.items_ex(resolve=False):
        if not isinstance(child, DictConfig):
            yield f"{prefix}{name}"
        elif name != "hydra":
            yield from _keys(child, f"{prefix}{name}.")
