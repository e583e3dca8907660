"""Stages that end in each way that a real one can."""

import os
import signal
import subprocess
import sys
import time


def passes(context):
    context.note("## a line that looks like a heading")


def raises(context):
    context.note("found before the error")
    raise RuntimeError("CUDA error: an illegal memory access\nand a second line")


def fails_in_part(context):
    with context.attempt("first part"):
        raise ValueError("wrong")
    context.note("the second part ran")


def crashes(context):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(context):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    context.note(f"child {child.pid}")
    time.sleep(600)


def reads_the_report(context):
    with open(os.environ["REPORT"]) as report:
        context.note("".join(line for line in report if line.startswith("|")))
