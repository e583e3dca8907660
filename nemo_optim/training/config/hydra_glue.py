"""Reading settings from YAML as people save it, for every file that Hydra opens."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

from nemo_optim.training.errors import ConfigError

SUFFIXES = (".yaml", ".yml")


def read_yaml(path: Path) -> tuple[dict[Any, Any], str]:
    """A file's settings, and its text. Raises `ConfigError` with the line and the cause."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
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


def use_for_hydra() -> None:
    Plugins.instance()  # which registers Hydra's own source
    SourcesRegistry.instance().types["file"] = _FileSource


def _loader() -> type:
    """OmegaConf's, but YAML 1.1 would read 010 as 8, and the time 1:00:00:00 in base 60."""
    loader = get_yaml_loader()

    def number(self: Any, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        if re.fullmatch(r"[-+]?\d+", node.value):
            return int(node.value)
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)

    for kind in ("int", "float"):
        loader.add_constructor(f"tag:yaml.org,2002:{kind}", number)
    return loader


class _FileSource(FileConfigSource):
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
