"""Connects the config to Hydra: reads YAML files, applies the schema, and shortens Hydra's errors.

Only this file uses private names of Hydra and OmegaConf. They have no public way to replace the YAML loader,
or to reach the root of a config from an error.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from nemo_optim.training.config.keys import flatten, unquoted
from nemo_optim.training.config.nemo.translation import convert
from nemo_optim.training.config.schema import Config
from nemo_optim.training.config.typed_paths import retag_paths
from nemo_optim.training.errors import ConfigError, file_errors, suggest

# In a checkout this is a link to conf/ at the top; a wheel holds the files themselves.
CONF = Path(__file__).resolve().parents[2] / "conf"
SUFFIXES = (".yaml", ".yml")
OPTIMIZER_NAME = "optim.name"


def read_yaml(path: Path) -> tuple[dict[Any, Any], str]:
    """Read a file's settings and its text. Raises `ConfigError` with the line and the cause."""
    with file_errors("{path} cannot be read: {reason}.", path):
        data = path.read_bytes()
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        text = data.decode(encoding)
        settings = yaml.load(text, _loader())
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigError(f"{path}, line {line}: the encoding is not known. Save it as UTF-8.") from None
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count("\n") + 1
        cause = f"it holds the control character {error.character:#04x}"
        raise ConfigError(f"{path}, line {line}: {cause}. Save it as plain text in UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        fix = " Indent with spaces, not tabs." if "'\\t'" in cause else ""
        fix += " The file has non-breaking spaces. Use plain ones." if "\xa0" in text else ""
        raise ConfigError(f"{path}, line {error.problem_mark.line + 1}: {cause}.{fix}") from None
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{path} must hold lines of `key: value`, with a space after the colon.")
    try:
        OmegaConf.create(settings or {})
    except OmegaConfBaseException as error:
        raise ConfigError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}.") from None
    return settings or {}, text


def set_up_hydra() -> None:
    """Register the schema and NeMo's resolvers, and make Hydra read every file through `read_yaml`."""
    OmegaConf.register_new_resolver("multiply", lambda x, y: x * y, replace=True)
    OmegaConf.register_new_resolver("sum", lambda x, y: x + y, replace=True)
    ConfigStore.instance().store(name="schema", node=Config)
    ConfigStore.instance().repo.pop(OPTIMIZER_NAME, None)  # An earlier sweep may have made it a group.
    Plugins.instance()  # registers Hydra's own file source, which the next line replaces
    SourcesRegistry.instance().types["file"] = FileConfigSource


def compose_config(overrides: list[str]) -> Config:
    """Compose an unresolved config without a command line, for benchmarks and tests."""
    set_up_hydra()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return to_config(compose("config", overrides))


def _loader() -> type:
    """Build OmegaConf's loader, but read paths as text, and neither 010 in octal nor 1:00:00 in base 60."""
    loader = get_yaml_loader()

    def number(self: Any, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        if re.fullmatch(r"[-+]?\d+", node.value):
            return int(node.value)
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)

    def document(self: Any, node: yaml.Node) -> Any:
        retag_paths(node)
        return yaml.SafeLoader.construct_document(self, node)

    loader.construct_document = document
    for kind in ("int", "float"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", number)
    return loader


class FileConfigSource(file_config_source.FileConfigSource):
    """Reads files through `read_yaml`. Under any other name, Hydra would refuse it in a launcher's job."""

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := self._find(config_path)) is None:
            return super().load_config(config_path)  # for its error
        settings, text = read_yaml(path)
        header = self._get_header_dict(text[:512])
        return ConfigResult(self.provider, f"file://{self.path}", OmegaConf.create(settings), header)

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def _find(self, name: str) -> Path | None:
        endings = [""] if name.lower().endswith(SUFFIXES) else [*SUFFIXES, *map(str.upper, SUFFIXES)]
        return next(filter(Path.is_file, (Path(self.path, name + ending) for ending in endings)), None)


def to_config(
    settings: DictConfig, in_file: Collection[str] = (), overridden: Collection[str] = ()
) -> Config:
    """Convert to a `Config`, and check the schema: `+key=value` and a user's file bypass Hydra's check.

    `in_file` and `overridden` are the keys that the user's file and the command line set.
    """
    try:
        plain: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
        convert(plain, in_file, overridden)
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain)))
    except OmegaConfBaseException as error:
        raise ConfigError(explain_error(error)) from None
    config.optim = unquoted(config.optim)
    return config


def explain_error(error: BaseException) -> str:
    """Rewrite an error of Hydra or OmegaConf as a line or two that name the key and the fix."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        fix = "Files go in data.path." if group == "data" else suggest(choice, error.options)
        return f"{group}={choice} is not known. {fix}"
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read '{error.override}'. Write key=value, and quote a value that has spaces or "
            "punctuation twice, as in \"data.text_key='my text (1)'\"."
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
    names = flatten(cast(Any, OmegaConf.to_container(parent._get_root())))
    elsewhere = [name for name in names if name.endswith(f".{cause.key}") and not name.startswith("hydra.")]
    return f"{key} is not a setting. {suggest(key, elsewhere or siblings)}"
