"""The stages that run existing checks: the doctor, and the tests marked `gpu`."""

import io
import os
from collections import Counter
from contextlib import redirect_stdout

import pytest

from nemo_optim import cli
from scripts.gpu_check.context import Context, require

_NCCL_TESTS = "tests/parallel/test_one_rank.py"
_FSDP_TESTS = "tests/fsdp/test_gpu.py"
_REHEARSED_TESTS = "tests/scaling/test_grad_scaler.py"


def doctor(context: Context) -> None:
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            code = cli.main(["doctor", "--device", "cuda"])
    finally:
        context.note(output.getvalue().rstrip())
    require(code == 0, "the doctor found a problem")


def nccl(context: Context) -> None:
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    _run_pytest(context, _NCCL_TESTS)


def fsdp(context: Context) -> None:
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    _run_pytest(context, _FSDP_TESTS)


def gpu_tests(context: Context) -> None:
    elsewhere = [f"--ignore={path}" for path in (_NCCL_TESTS, _FSDP_TESTS)]
    _run_pytest(context, _REHEARSED_TESTS if context.rehearsal else "tests", *elsewhere)


def _run_pytest(context: Context, *arguments: str) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # GPU images come with many plugins
    options = ["-m", "gpu", "-v", "--tb=short", "--durations=10", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", "-o", "faulthandler_timeout=120"]
    tally = _Tally(context)
    code = pytest.main([*options, f"--basetemp={context.scratch / 'pytest'}", *arguments], plugins=[tally])
    context.note(f"{tally.passed} passed, {tally.failed} failed, {tally.skipped.total()} skipped")
    for reason, count in tally.skipped.most_common():
        context.note(f"  {count} skipped: {reason}")
    require(code == pytest.ExitCode.OK, f"pytest exited with status {int(code)}")
    require(tally.passed, "every test was skipped")


class _Tally:
    """A pytest plugin that counts results, and reports each failure as soon as it happens."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.passed = self.failed = 0
        self.skipped = Counter[str]()

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed:
            self.failed += 1
            errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            self._context.fail(": ".join([report.nodeid, *errors[:1]]))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self.skipped[reason.removeprefix("Skipped: ")] += 1
        elif report.when == "call":
            self.passed += 1

    pytest_collectreport = pytest_runtest_logreport
