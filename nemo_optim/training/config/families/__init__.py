"""The families of Transformers models that the trainer reads and writes. To add one, list it here."""

from nemo_optim.training.config.architecture import Architecture
from nemo_optim.training.config.families.family import Family
from nemo_optim.training.config.families.gpt2 import GPT2
from nemo_optim.training.config.families.llama import Llama
from nemo_optim.training.config.families.qwen2 import Qwen2
from nemo_optim.training.config.families.qwen3 import Qwen3

FAMILIES: dict[str, Family] = {family.model_type: family for family in (GPT2(), Llama(), Qwen2(), Qwen3())}


def family_of(architecture: Architecture) -> Family:
    """Return the family that a model came from, or else the one that it is closest to."""
    closest = min(FAMILIES.values(), key=lambda family: len(family.mismatches(architecture)))
    return FAMILIES.get(architecture.source.get("model_type", ""), closest)


def why_not_exportable(architecture: Architecture) -> str | None:
    """Explain why no family can hold a model, or return None if one can."""
    family = family_of(architecture)
    if not (needed := family.mismatches(architecture)):
        return None
    settings = " ".join(f"model.{key}={str(value).lower()}" for key, value in needed.items())
    return f"Transformers has no model with these settings. The closest is {family.title}, with {settings}"
