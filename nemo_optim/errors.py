"""The error for a wrong setting, which the trainer prints without a traceback."""


class ConfigError(ValueError):
    """A setting is wrong. The message names the key and the fix."""
