"""Refuses saved state that a later release wrote."""

from nemo_optim.errors import ConfigError


def check_format_version(what: object, found: int, newest: int) -> None:
    """Raise unless this release can read the format `found`. `what` names the file or state dict."""
    if found > newest:
        raise ConfigError(
            f"{what} has format {found}, and this release reads up to {newest}. Upgrade nemo-optim."
        )
