"""`train.py my.yaml key=value`: a file of settings that lies over the defaults and under the command line."""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from nemo_optim.training.checkpoints.run_folder import digest
from nemo_optim.training.config.hydra_glue import SUFFIXES, read_yaml
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.keys import flatten

_GROUPS = ("optim", "model", "data")
_OTHER_NAMES = {
    "optim": [("optim", "name")],
    "optim.max_norm": [("trainer", "gradient_clip_val")],
    "trainer.gradient_clip_val": [("optim", "max_norm")],
}
_OPTIONS_WITH_A_FILE = ("--config-name", "-cn")


def take_own_file(arguments: list[str], conf: Path) -> tuple[list[str], set[str]]:
    """The arguments with any such file made Hydra's primary config, and the keys that the file sets."""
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
    choices = _take_choices(settings, path, conf)
    _give_way(settings, rest, conf)
    optim = settings.get("optim")
    if isinstance(optim, dict) and isinstance(sched := optim.get("sched"), dict) and "name" in sched:
        optim["sched"] = {"warmup_steps": None, "min_lr": None} | sched  # not the default schedule's
    defaults = ["config", "_self_", *({f"override {group}": name} for group, name in choices.items())]
    stored = f"file_{digest(names)}"  # The default run folder is named after this, so an edit keeps it.
    ConfigStore.instance().store(name=stored, node={"defaults": defaults, **settings})
    return [f"--config-name={stored}", *rest], set(flatten(settings))


def _nest(settings: dict[Any, Any], path: Path) -> dict[str, Any]:
    """`trainer.max_steps: 5` means what it means on the command line."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, last = str(key).split(".")
        if isinstance(value, dict) and last != "wandb_logger_kwargs":  # whose keys are wandb's business
            value = _nest(value, path)
        place = nested
        for parent in parents:
            place = place.setdefault(parent, {})
            if not isinstance(place, dict):
                raise ConfigError(f"{path} has {key}, but {parent} is not a block of settings there.")
        if isinstance(value, dict) and isinstance(place.get(last), dict) and not place[last].keys() & value:
            place[last] |= value
        elif last in place:
            raise ConfigError(f"{path} sets {key} twice. Keep one.")
        else:
            place[last] = value
    return nested


def _give_way(settings: dict[str, Any], arguments: list[str], conf: Path) -> None:
    """Remove from the file what the command line sets by another name, which Hydra would let lose."""
    for key, _, value in (word.lstrip("+").partition("=") for word in arguments):
        losers = _OTHER_NAMES.get(key, [])
        if key == "model":
            files = filter(Path.is_file, (conf / "model" / f"{name}.yaml" for name in value.split(",")))
            losers = [("model", name) for file in files for name in read_yaml(file)[0]]
        for block, name in losers:
            if isinstance(settings.get(block), dict):
                settings[block].pop(name, None)


def _take_choices(settings: dict[str, Any], path: Path, conf: Path) -> dict[str, str]:
    """Remove what picks a group's file: `model: tiny`, or the same in Hydra's list of defaults."""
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
    if (conf / "optim" / f"{name}.yaml").is_file():
        choices.setdefault("optim", str(name))
    return choices
