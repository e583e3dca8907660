"""Usage: python -m tests.support.simulated_cuda [--devices N] (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS]"""

import os
import sys

from tests.support.simulated_cuda.command import environment

devices, arguments = 1, sys.argv[1:]
if arguments[:1] == ["--devices"]:
    devices, arguments = int(arguments[1]), arguments[2:]
if not arguments:
    sys.exit(__doc__)
os.execve(sys.executable, [sys.executable, *arguments], os.environ | environment(devices))
