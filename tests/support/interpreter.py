"""Makes Triton's interpreter more than twice as fast, by leaving out work that has no effect."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


@cache
def speed_up_interpreter():
    """Call it before anything else wraps the interpreter's launch. A second call does nothing."""
    _patch_the_language_once_per_launch()
    # The interpreter tests each integer operation for overflow, and drops the result unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """The interpreter replaces the functions of `triton.language` at a launch, and at each call in a kernel.

    What it replaces depends only on the module of the called function, so once for each module is enough.
    """
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(executor, *args, **kwargs):
        scopes.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
