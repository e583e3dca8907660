"""The process of one stage."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from nemo_optim.training.launch.signals import exit_with_parent
from scripts.gpu_check.context import Context

DUMP_STACKS = signal.SIGUSR2


def main() -> int:
    job = json.loads(sys.argv[1])
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    exit_with_parent(job["parent"], clean_up=lambda: os.killpg(os.getpid(), signal.SIGKILL))
    context = Context(Path(job["scratch"]), job["rehearsal"], job["model"])
    with context.attempt("the stage"), ExitStack() as stack:
        if context.rehearsal:
            from scripts.gpu_check.rehearsal import rehearsing

            stack.enter_context(rehearsing())
        pkgutil.resolve_name(job["function"])(context)
    return int(context.failed)


if __name__ == "__main__":
    sys.exit(main())
