"""The `nemo-optim` command."""

import argparse
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nemo-optim", description="Tools that come with the optimizers.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "print versions, device and back end, and check that back end against the reference"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    doctor.add_argument("--backend", choices=["auto", "numba", "triton", "torch"], default="auto")
    args = parser.parse_args(argv)

    from nemo_optim.doctor import diagnose  # after parsing, so that --help does not wait for torch

    return 0 if diagnose(args.device, args.backend) else 1


if __name__ == "__main__":
    raise SystemExit(main())
