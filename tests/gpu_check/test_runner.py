"""The command around the stages: choosing them, outliving them, and the report."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from scripts.gpu_check import __main__ as command
from scripts.gpu_check.report import Report
from scripts.gpu_check.stages import STAGES, Stage

pytestmark = pytest.mark.slow
NAMES = ["raises", "crashes", "hangs", "fails_in_part", "reads_the_report", "passes"]
SAMPLES = [
    Stage(name, f"tests.gpu_check.sample_stages:{name}", 5 if name == "hangs" else 120, "") for name in NAMES
]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs sample stages, which use no device, as if there were a GPU. Returns the status and the report."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(command, "describe", lambda device: "a test's device")
    monkeypatch.setenv("REPORT", str(tmp_path / "report.md"))

    def run(*arguments):
        code = command.main([*arguments, "--output", str(tmp_path)], SAMPLES)
        return code, (tmp_path / "report.md").read_text()

    return run


def results(report):
    return dict(re.findall(r"^\| (\w+) \| ([^(|]+?) [(|]", report, re.MULTILINE)[1:])


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] not in "ZX"
    return False


def test_no_failure_crash_or_hang_stops_the_later_stages(check, tmp_path):
    code, report = check()
    assert code == 1
    assert results(report) == {
        "raises": "FAILED",
        "crashes": "FAILED, killed by SIGKILL",
        "hangs": "FAILED, timed out",
        "fails_in_part": "FAILED",
        "reads_the_report": "passed",
        "passes": "passed",
    }
    for line in ("found before the error", "RuntimeError: CUDA error", "the second part ran"):
        assert line in report
    assert " in hangs\n" in (tmp_path / "hangs.log").read_text()  # where it hung
    assert not is_running(re.search(r"child (\d+)", report)[1])
    assert {path.name for path in tmp_path.iterdir()} == {"report.md", *(f"{name}.log" for name in NAMES)}


def test_the_report_is_current_while_a_stage_runs(check):
    _, report = check("passes", "reads_the_report")
    assert "    | passes | passed (" in report
    assert "    | reads_the_report | did not finish |" in report


def test_a_later_call_adds_to_the_report_and_a_repeat_replaces_its_section(check):
    first = check("passes", "raises")[1]
    code, report = check("reads_the_report", "passes")
    assert code == 0
    expected = {"raises": "FAILED", "reads_the_report": "passed", "passes": "passed"}
    assert results(report) == dict.fromkeys(NAMES, "not run") | expected
    assert first[first.index("\n## raises") : first.index("\n## passes")] in report
    assert report.count("a line that looks like a heading") == 1


def test_a_rehearsal_and_a_gpu_run_never_share_a_report(check, tmp_path, capsys):
    Report(tmp_path / "report.md", True, NAMES).record("passes", "passed", "rehearsed")
    with pytest.raises(SystemExit, match="2"):
        check("passes")
    assert "is not the report of a GPU run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "sees no GPU, so nothing was checked"), (["docter"], "no stage docter")]
)
def test_refusals_write_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        command.main([*arguments, "--output", str(tmp_path / "out")])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_every_stage_is_listed_documented_and_limited_to_under_8_minutes(capsys):
    assert command.main(["--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [s.name for s in STAGES]
    page = (command.ROOT / "docs/gpu.md").read_text()
    for stage in STAGES:
        assert stage.limit < 8 * 60
        assert f"`{stage.name}`" in page
