"""Logs to Weights & Biases, configured by NeMo's keys, which are the arguments of Lightning's logger."""

import inspect
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nemo_optim.checkpoint.atomic import replace_text
from nemo_optim.training.config.paths import WANDB_ID
from nemo_optim.training.config.schema import Config, ExpManagerConfig
from nemo_optim.training.errors import ConfigError, suggest
from nemo_optim.training.launch.console import warn
from nemo_optim.training.launch.log_filters import turn_telemetry_off
from nemo_optim.training.reporting.metrics import StepMetrics

_KEY = "exp_manager.wandb_logger_kwargs"
_LIGHTNING_KEYS = ("save_dir", "version", "offline", "log_model", "prefix")
# The arguments of `wandb.init` that `wandb.Settings` checks, and its names for them.
_SETTINGS = {key: key for key in ("project", "entity", "mode", "resume")}
_SETTINGS |= {key: f"run_{key}" for key in ("id", "name", "group", "job_type", "notes", "tags")}
# Its probes of the machine include a request to a cloud's metadata server.
_NO_PROBES = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}


def check_wandb(settings: ExpManagerConfig) -> None:
    """Raise `ConfigError` for whatever can be known to fail without asking a server."""
    if settings.create_wandb_logger:
        _read_options(settings)
    elif any(settings.wandb_logger_kwargs.values()):
        warn(f"{_KEY} has no effect without exp_manager.create_wandb_logger=true.")


class WandbLogger:
    def __init__(self, config: Config, folder: Path, resumed: bool) -> None:
        options, settings = _read_options(config.exp_manager)
        import wandb

        prefix = options.pop("prefix", "")
        self._prefix = f"{prefix}-" if prefix else ""
        shown = asdict(config)
        del shown["exp_manager"]["wandb_logger_kwargs"]  # it may hold an API key
        options["config"] = shown | options.get("config", {})
        defaults = {"project": "nemo-optim", "name": folder.resolve().name}
        options |= {key: value for key, value in defaults.items() if not getattr(settings, _SETTINGS[key])}
        # With `create_new`, a run that could not be finished is not handed to a sweep's next job.
        for key, value in {"dir": folder, "allow_val_change": True, "reinit": "create_new"}.items():
            options.setdefault(key, value)
        # The other ranks wait for this one, so a lost connection must not hold up the end for long.
        timeout = min(120.0, config.trainer.distributed_timeout_minutes * 30)
        ours = {"console": "off", "finish_timeout": timeout} | (_NO_PROBES if _is_local(settings) else {})
        options["settings"] = ours | options.get("settings", {})
        try:
            if resumed and (folder / WANDB_ID).exists():
                earlier = (folder / WANDB_ID).read_text().strip()
                if settings.run_id in (None, earlier):
                    options |= {"id": earlier, "resume": "allow", "resume_from": None, "fork_from": None}
            elif settings.run_id and not options.keys() & {"resume", "resume_from", "fork_from"}:
                options["resume"] = "allow"
            Path(options["dir"]).mkdir(parents=True, exist_ok=True)  # or wandb would choose a temporary one
            self._run = wandb.init(**options)
            self._next = self._run.step
            replace_text(folder / WANDB_ID, f"{self._run.id}\n")
        except Exception as error:
            with suppress(Exception):
                wandb.teardown(exit_code=1)
            raise ConfigError(
                f"Weights & Biases did not start: {_one_line(error)}. Check {_KEY} and `wandb login`, or set "
                f"+{_KEY}.offline=true."
            ) from None

    def add(self, record: StepMetrics) -> None:
        if record.step >= self._next:  # A server refuses the steps that it has from before a kill.
            scalars = {self._prefix + key: value for key, value in record.as_scalars().items()}
            self._run.log(scalars, step=record.step, commit=True)

    def close(self, failed: bool) -> None:
        import wandb

        try:
            self._run.finish(exit_code=int(failed))
        finally:
            wandb.teardown()  # ends its helper process, so that a sweep's next job starts afresh


def _read_options(manager: ExpManagerConfig) -> tuple[dict[str, Any], Any]:
    """Check the options. Returns the arguments for `wandb.init`, with any `prefix`, and wandb's settings."""
    turn_telemetry_off()
    try:
        import wandb
    except ImportError:
        raise ConfigError(
            "exp_manager.create_wandb_logger=true needs the wandb package: pip install 'nemo-optim[wandb]'."
        ) from None
    options = {key: value for key, value in manager.wandb_logger_kwargs.items() if value is not None}
    known = {*inspect.signature(wandb.init).parameters, *_LIGHTNING_KEYS}
    for key, value in options.items():
        if key not in known:
            raise ConfigError(f"{_KEY}.{key} is not an option of Weights & Biases. {suggest(key, known)}")
        kind, words = _kind(key)
        if not isinstance(value, kind):
            raise ConfigError(f"{_KEY}.{key}={value} must be {words}.")
    options = _in_wandb_terms(options)
    settings = _resolve_settings(options)
    if not _is_local(settings) and not _has_login(settings):
        raise ConfigError(
            "Weights & Biases has no login here. Run `wandb login`, set WANDB_API_KEY, or log to disk with "
            f"+{_KEY}.offline=true."
        )
    return options, settings


def _kind(key: str) -> tuple[type, str]:
    if key in ("config", "settings"):
        return dict, "a mapping"
    if key == "tags":
        return list, "a list, as in [small,bf16]"
    return (bool, "true or false") if key == "offline" else (object, "")


def _in_wandb_terms(options: dict[str, Any]) -> dict[str, Any]:
    if options.pop("log_model", False):
        raise ConfigError(f"{_KEY}.log_model is not supported: checkpoints are not uploaded. Remove it.")
    translated = {"dir": options.pop("save_dir", None), "id": options.pop("version", None)}
    translated["mode"] = "offline" if options.pop("offline", False) else None
    for (key, value), alias in zip(translated.items(), ("save_dir", "version", "offline"), strict=True):
        if value is not None and options.setdefault(key, value) != value:
            raise ConfigError(f"{_KEY}.{alias} and {_KEY}.{key} disagree. Set only one of them.")
    # Hydra reads `name=7` as a number.
    for key in options.keys() & {"project", "entity", "id", "name", "group", "job_type", "notes", "dir"}:
        if isinstance(options[key], int | float):
            options[key] = str(options[key])
    if "tags" in options:
        options["tags"] = tuple(map(str, options["tags"]))
    if "dir" in options:
        options["dir"] = os.path.expanduser(str(options["dir"]))
    return options


def _resolve_settings(options: dict[str, Any]) -> Any:
    """Merge wandb's files, then its variables, then the options, as `wandb.init` will."""
    import wandb

    settings, source = wandb.Settings(silent=True), "a WANDB_* variable"
    try:
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
        source = f"{_KEY}.settings"
        settings.update_from_settings(wandb.Settings(**options.get("settings", {})))
        for key in options.keys() & _SETTINGS.keys():
            source = f"{_KEY}.{key}={options[key]}"
            setattr(settings, _SETTINGS[key], options[key])
    except (ValueError, TypeError, wandb.Error) as error:
        raise ConfigError(f"Weights & Biases refused {source}: {_one_line(error)}.") from None
    return settings


def _is_local(settings: Any) -> bool:
    return settings.mode in ("offline", "dryrun", "disabled")


def _has_login(settings: Any) -> bool:
    """Look for credentials. Without any, `wandb.init` would prompt while the other ranks wait."""
    from requests.utils import get_netrc_auth

    return bool(settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))


def _one_line(error: Any) -> str:
    if callable(getattr(error, "errors", None)):  # pydantic's, whose text runs to several lines
        return "; ".join(f"{'.'.join(map(str, part['loc']))}: {part['msg']}" for part in error.errors())
    return " ".join(str(error).split()).rstrip(".")
