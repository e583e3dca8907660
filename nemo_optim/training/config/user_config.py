"""Supports `train.py my.yaml key=value`: the file overrides the defaults, and the command line the file."""

from argparse import ArgumentParser
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from nemo_optim.training.config.hydra_glue import CONF, OPTIMIZER_NAME, SUFFIXES, read_yaml
from nemo_optim.training.config.keys import flatten
from nemo_optim.training.config.nemo.table import NoEffect, find_rule
from nemo_optim.training.config.nemo.translation import translate
from nemo_optim.training.config.overrides import Override, has_own_configs
from nemo_optim.training.config.paths import digest
from nemo_optim.training.errors import ConfigError

_GROUPS = ("optim", "model", "data")
_ALIASES = {
    "optim": [("optim", "name")],
    "optim.max_norm": [("trainer", "gradient_clip_val")],
    "trainer.gradient_clip_val": [("optim", "max_norm")],
}
_OPTIONS_WITH_A_FILE = ("--config-name", "-cn")
_WANDB = "exp_manager.wandb_logger_kwargs"  # Its keys may hold dots.
_DEFAULT_OPTIMIZER = "megatron_fused_adam"
_CONTAINER = "file:///opt/"


def load_user_config(arguments: list[str]) -> tuple[list[str], set[str]]:
    """Hand a YAML file among the arguments to Hydra, and translate NeMo's spellings in both.

    Returns the new arguments and the file's keys.
    """
    if has_own_configs(arguments):
        arguments = _with_nemos_file(arguments)
    names = [
        argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
        if argument.lower().endswith(SUFFIXES)
        and before not in _OPTIONS_WITH_A_FILE
        and ("=" not in argument or Path(argument).is_file())
    ]
    if not names:
        arguments = translate({}, arguments)[1]
        if wanted := _wanted_optimizers(arguments, _DEFAULT_OPTIMIZER, ()):
            arguments = [
                f"optim={','.join(wanted)}" if _names_optimizer(word) else word for word in arguments
            ]
        return arguments, set()
    if len(names) > 1 or any(word.startswith(_OPTIONS_WITH_A_FILE) for word in arguments):
        raise ConfigError(f"{names[0]} is not the only file of settings on the command line. Give one.")
    path, rest = Path(names[0]).expanduser(), [word for word in arguments if word != names[0]]
    # A heading with nothing under it is null.
    settings = {key: value for key, value in _nest(read_yaml(path)[0], path).items() if value is not None}
    if not settings:
        raise ConfigError(f"{path} is empty. Write some settings into it, or leave it out.")
    choices = _take_choices(settings, path)
    flat, rest = translate(flatten(settings, leaves=[_WANDB]), rest)
    _drop_absent_folders(flat)
    settings = _nest(flat, path)
    if isinstance(optim := settings.get("optim"), dict) and _has_defaults(optim.get("name")):
        choices.setdefault("optim", optim["name"])
    # The arguments stay as they were typed, because the default run folder is named after them.
    wanted, swept = _wanted_optimizers(rest, choices.get("optim", _DEFAULT_OPTIMIZER), flat), []
    if len(wanted) == 1:
        choices["optim"] = wanted[0]
    elif wanted:
        choices["optim"], swept = None, [_store_optimizers(wanted)]
        rest = [word.lstrip("+") if _names_optimizer(word) else word for word in rest]
        if isinstance(optim, dict):
            optim.pop("name", None)
    _drop_overridden(settings, rest)
    if isinstance(optim, dict) and isinstance(sched := optim.get("sched"), dict) and "name" in sched:
        optim["sched"] = {"warmup_steps": None, "min_lr": None} | sched  # not the default schedule's
    # The schema admits no new block, so the one for NeMo's keys must be there before it.
    ConfigStore.instance().store(name="nemo_block", node={"nemo": {}})
    bases = ["nemo_block", "config"] if "nemo" in settings else ["config"]
    defaults = [*bases, *swept, "_self_", *({f"override {group}": name} for group, name in choices.items())]
    stored = f"file_{digest(names)}"  # The default run folder depends on this: the path, not the contents.
    ConfigStore.instance().store(name=stored, node={"defaults": defaults, **settings})
    return [f"--config-name={stored}", *rest], set(flatten(settings))


def _with_nemos_file(arguments: list[str]) -> list[str]:
    """Replace `--config-path FOLDER --config-name NAME` with the file, if that has NeMo's layout."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", dest="folder", nargs="?")
    parser.add_argument(*_OPTIONS_WITH_A_FILE, dest="name", nargs="?")
    given, rest = parser.parse_known_args([word if word != "-c" else "--cfg" for word in arguments])
    if given.folder and given.name:
        path = Path(given.folder, given.name if given.name.endswith(SUFFIXES) else f"{given.name}.yaml")
        if path.is_file() and isinstance(model := read_yaml(path)[0].get("model"), dict) and "optim" in model:
            return [str(path), *rest]
    return arguments


def _has_defaults(optimizer: Any) -> bool:
    return (CONF / "optim" / f"{optimizer}.yaml").is_file()


def _defaults_of(optimizer: str) -> dict[str, Any]:
    return read_yaml(CONF / "optim" / f"{optimizer}.yaml")[0] if _has_defaults(optimizer) else {}


def _names_optimizer(argument: str) -> bool:
    return argument.lstrip("+").startswith(f"{OPTIMIZER_NAME}=")


def _wanted_optimizers(arguments: list[str], current: str, in_file: Collection[str]) -> list[str]:
    """List the optimizers whose defaults `optim.name=...` brings. Empty if those of `current` stay."""
    overrides = [found for argument in arguments if (found := Override.parse(argument))]
    naming = [found for found in overrides if _names_optimizer(str(found))]
    if not naming or any(found.key == "optim" for found in overrides) or has_own_configs(arguments):
        return []
    wanted = [str(name) for name in naming[-1].values()]
    if wanted == [current] or not all(map(_has_defaults, wanted)):
        return []
    # A command line that deletes the present optimizer's defaults by hand needs them to be there.
    options = _defaults_of(current).keys() - set.intersection(*(set(_defaults_of(name)) for name in wanted))
    defaults = {f"optim.{option}" for option in options} - set(in_file)
    return [] if any(f"~{key}" in arguments for key in defaults) else wanted


def _store_optimizers(names: list[str]) -> dict[str, str]:
    """Make `optim.name` a config group, so that each job of a sweep gets its own optimizer's defaults.

    Returns the group's entry for a defaults list.
    """
    for name in names:
        ConfigStore.instance().store(name, _defaults_of(name), group=OPTIMIZER_NAME, package="optim")
    return {OPTIMIZER_NAME: names[0]}


def _drop_absent_folders(settings: dict[str, Any]) -> None:
    """Drop the search path that NeMo's launcher gives for its container, or Hydra would warn of it."""
    if isinstance(entries := settings.get("hydra.searchpath"), list):
        absent = [
            entry for entry in entries if str(entry).startswith(_CONTAINER) and not Path(entry[7:]).is_dir()
        ]
        settings["hydra.searchpath"] = [entry for entry in entries if entry not in absent]


def _nest(settings: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Expand dotted keys, so that `trainer.max_steps: 5` means what it means on the command line."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, last = str(key).split(".")
        if isinstance(value, dict) and last != _WANDB.rpartition(".")[2]:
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


def _take_choices(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Remove and return the file's config group choices: `model: tiny`, or the same under `defaults`."""
    choices = {group: settings.pop(group) for group in _GROUPS if isinstance(settings.get(group), str)}
    listed = settings.pop("defaults", [])
    for entry in listed if isinstance(listed, list) else [listed]:
        if isinstance(entry, dict):
            choices |= {
                str(group).removeprefix("override ").lstrip("/"): name
                for group, name in entry.items()
                if not _is_idle(str(group), name)
            }
        elif entry not in ("config", "schema", "_self_"):
            raise ConfigError(
                f"{path} has {entry} among its defaults. To build on other files, give it as Hydra's "
                f"--config-dir {path.parent} --config-name {path.stem}."
            )
    return choices


def _is_idle(group: str, choice: Any) -> bool:
    """Whether an entry of `defaults` is optional, and either empty or for a NeMo key that has no effect."""
    rule = find_rule(group.partition("@")[2])[1]
    return group.startswith("optional ") and (choice is None or isinstance(rule, NoEffect))
