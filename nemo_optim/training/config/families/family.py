"""What a family of Transformers models must tell the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from nemo_optim.training.config.architecture import Architecture


class Family(ABC):
    """Translates a family's config, and names its tensors. Every `config` is Transformers'."""

    model_type: ClassVar[str]
    title: ClassVar[str]
    keys: ClassVar[dict[str, str]]
    """Maps fields of `Architecture` to the config's keys that hold the same values."""
    prefix: ClassVar[str]
    """What the names of the base model's tensors start with. Some files leave it out."""
    modules: ClassVar[dict[str, str]]
    """Maps megatron-core's modules outside the layers to the family's."""
    layers: ClassVar[str]
    layer_modules: ClassVar[dict[str, str]]
    """The same within a layer. A fused module maps to several names, between spaces."""
    transposed: ClassVar[bool] = False
    """Whether a layer's matrices are stored as [inputs, outputs]."""

    @abstractmethod
    def requires(self, architecture: Architecture) -> dict[str, Any]:
        """Return the settings that a model needs in order to be of this family."""

    @abstractmethod
    def unsupported(self, config: Any) -> Iterator[str]:
        """Name the features in a config that the trainer lacks."""

    def read(self, config: Any) -> dict[str, Any]:
        """Return the arguments of `Architecture.create`."""
        return {ours: getattr(config, theirs, None) for ours, theirs in self.keys.items()}

    def write(self, architecture: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of the config. `settings` is the run's `model` block."""
        return {theirs: getattr(architecture, ours) for ours, theirs in self.keys.items()}

    def mismatches(self, architecture: Architecture) -> dict[str, Any]:
        """Return the required settings that a model lacks."""
        actual = architecture.settings()
        return {key: value for key, value in self.requires(architecture).items() if actual[key] != value}
