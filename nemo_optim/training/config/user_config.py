"""Supports `train.py my.yaml key=value`: the file overrides the defaults, and the command line the file."""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from nemo_optim.training.config.hydra_glue import CONF, SUFFIXES, read_yaml
from nemo_optim.training.config.keys import flatten
from nemo_optim.training.config.paths import digest
from nemo_optim.training.errors import ConfigError

_GROUPS = ("optim", "model", "data")
_ALIASES = {
    "optim": [("optim", "name")],
    "optim.max_norm": [("trainer", "gradient_clip_val")],
    "trainer.gradient_clip_val": [("optim", "max_norm")],
}
_OPTIONS_WITH_A_FILE = ("--config-name", "-cn")


def load_user_config(arguments: list[str]) -> tuple[list[str], set[str]]:
    """Hand a YAML file among the arguments to Hydra. Returns the new arguments and the file's keys."""
    names = [
        argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
        if argument.lower().endswith(SUFFIXES)
        and before not in _OPTIONS_WITH_A_FILE
        and ("=" not in argument or Path(argument).is_file())
    ]
    if not names:
        return arguments, set()
    if len(names) > 1 or any(word.startswith(_OPTIONS_WITH_A_FILE) for word in arguments):
        raise ConfigError(f"{names[0]} is not the only file of settings on the command line. Give one.")
    path, rest = Path(names[0]).expanduser(), [word for word in arguments if word != names[0]]
    # A heading with nothing under it is null.
    settings = {key: value for key, value in _nest(read_yaml(path)[0], path).items() if value is not None}
    if not settings:
        raise ConfigError(f"{path} is empty. Write some settings into it, or leave it out.")
    choices = _take_choices(settings, path)
    _drop_overridden(settings, rest)
    optim = settings.get("optim")
    if isinstance(optim, dict) and isinstance(sched := optim.get("sched"), dict) and "name" in sched:
        optim["sched"] = {"warmup_steps": None, "min_lr": None} | sched  # not the default schedule's
    defaults = ["config", "_self_", *({f"override {group}": name} for group, name in choices.items())]
    stored = f"file_{digest(names)}"  # The default run folder depends on this: the path, not the contents.
    ConfigStore.instance().store(name=stored, node={"defaults": defaults, **settings})
    return [f"--config-name={stored}", *rest], set(flatten(settings))


def _nest(settings: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Expand dotted keys, so that `trainer.max_steps: 5` means what it means on the command line."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, last = str(key).split(".")
        if isinstance(value, dict) and last != "wandb_logger_kwargs":  # W&B's keys may hold dots
            value = _nest(value, path)
        block = nested
        for parent in parents:
            block = block.setdefault(parent, {})
            if not isinstance(block, dict):
                raise ConfigError(f"{path} has {key}, but {parent} is not a block of settings there.")
        if isinstance(value, dict) and isinstance(block.get(last), dict) and not block[last].keys() & value:
            block[last] |= value
        elif last in block:
            raise ConfigError(f"{path} sets {key} twice. Keep one.")
        else:
            block[last] = value
    return nested


def _drop_overridden(settings: dict[str, Any], arguments: list[str]) -> None:
    """Drop the file's settings that the command line sets under another name, or Hydra would keep them."""
    for key, _, value in (word.lstrip("+").partition("=") for word in arguments):
        overridden = _ALIASES.get(key, [])
        if key == "model":
            files = filter(Path.is_file, (CONF / "model" / f"{name}.yaml" for name in value.split(",")))
            overridden = [("model", name) for file in files for name in read_yaml(file)[0]]
        for block, name in overridden:
            if isinstance(settings.get(block), dict):
                settings[block].pop(name, None)


def _take_choices(settings: dict[str, Any], path: Path) -> dict[str, str]:
    """Remove and return the file's config group choices: `model: tiny`, or the same under `defaults`."""
    choices = {group: settings.pop(group) for group in _GROUPS if isinstance(settings.get(group), str)}
    listed = settings.pop("defaults", [])
    for entry in listed if isinstance(listed, list) else [listed]:
        if isinstance(entry, dict):
            choices |= {
                str(group).removeprefix("override ").lstrip("/"): name for group, name in entry.items()
            }
        elif entry not in ("config", "schema", "_self_"):
            raise ConfigError(
                f"{path} has {entry} among its defaults. To build on other files, give it as Hydra's "
                f"--config-dir {path.parent} --config-name {path.stem}."
            )
    name = settings["optim"].get("name") if isinstance(settings.get("optim"), dict) else None
    if (CONF / "optim" / f"{name}.yaml").is_file():
        choices.setdefault("optim", str(name))
    return choices
