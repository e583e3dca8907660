"""The error that layers below the trainer raise for it to print without a traceback."""


class ConfigError(ValueError):
    """A setting is wrong. The message names the key and the fix."""
