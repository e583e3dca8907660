"""Check the package on a GPU, in stages, and write one report.

python -m scripts.gpu_check [STAGE ...] [--output FOLDER]
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from scripts.gpu_check.context import ROOT
from scripts.gpu_check.report import Report
from scripts.gpu_check.runner import run_stages
from scripts.gpu_check.stages import STAGES, Stage
from scripts.measuring import describe
from scripts.recipes import MODELS


def main(argv: Sequence[str] | None = None, stages: Sequence[Stage] = STAGES) -> int:
    """Returns 0 if every chosen stage passed, and 1 if any failed. A refusal exits with 2."""
    parser, known = _parser(), {stage.name: stage for stage in stages}
    args = parser.parse_intermixed_args(argv)
    if unknown := [name for name in args.stages if name not in known]:
        parser.error(f"there is no stage {unknown[0]}. Choose from {', '.join(known)}")
    if args.list:
        for stage in stages:
            print(f"{stage.name:12}{stage.limit:5g} s  {stage.summary}")
        return 0
    if not args.rehearse and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} sees no GPU, so nothing was checked. To try the script itself on a "
            "simulated device, pass --rehearse"
        )
    folder = args.output or ROOT / "runs" / ("gpu_check_rehearsal" if args.rehearse else "gpu_check")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        report = Report(folder / "report.md", args.rehearse, list(known))
    except OSError as error:
        parser.error(str(error))
    device = f"a simulated device ({describe('cpu')})" if args.rehearse else describe("cuda")
    model = args.model or ("rehearsal" if args.rehearse else "1b")
    passed = run_stages([known[name] for name in args.stages or known], report, device, args.rehearse, model)
    print(f"{report.overview()}\nThe report is {report.path}")
    return int(not passed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m scripts.gpu_check", description=__doc__.partition("\n")[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all of them")
    parser.add_argument("--list", action="store_true", help="print the stages and their time limits")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="for the report and the logs. A report that is already there is added to (default: "
        "runs/gpu_check, or runs/gpu_check_rehearsal)",
    )
    parser.add_argument(
        "--model", choices=MODELS, help="the size at which steps are timed (default: 1b, which needs 45 GiB)"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run at tiny sizes on a simulated device, with no GPU"
    )
    return parser


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
