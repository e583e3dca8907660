"""Python imports this as it starts, when this folder is on PYTHONPATH."""

import os
import traceback

try:
    import tests.support.startup.sitecustomize  # noqa: F401  This file hides that one from Python.
    from tests.support.simulated_cuda.command import simulate_until_exit

    simulate_until_exit()
except Exception:  # Python would print one line, and run the command on the CPU.
    traceback.print_exc()
    os._exit(1)
