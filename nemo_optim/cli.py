"""The `nemo-optim` command. Each subcommand imports what it needs, so that --help does not wait for torch."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nemo_optim.training.errors import user_message


def train() -> None:
    """Run the trainer, as `train.py` and `nemo-optim-train` do."""
    try:
        from nemo_optim.training import main as trainer
    except ModuleNotFoundError as error:
        sys.exit(_report_error(error))
    trainer.main()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["prepare"] and words[1:] not in (["-h"], ["--help"]):
            return _prepare(words[1:])  # Hydra's arguments, some of which argparse would take for its own
        args = _parser().parse_args(words)
        return args.action(args)
    except BrokenPipeError:  # as after `| head`
        from nemo_optim.training.launch.console import discard_output

        discard_output()
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        return _report_error(error)


def _report_error(error: Exception) -> int:
    if (message := user_message(error)) is None:
        raise error
    print(f"error: {message}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nemo-optim", description="Tools for the optimizers and the trainer."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, action: Callable[..., int] | None, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(action=action)
        return command

    doctor = add(
        "doctor",
        _doctor,
        "print versions, device and backend, and check that backend against the reference",
    )
    doctor.add_argument("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    doctor.add_argument("--backend", choices=["auto", "numba", "triton", "torch"], default="auto")

    prepare = add("prepare", None, "tokenize the data ahead of a job")
    prepare.add_argument("settings", nargs="*", metavar="key=value", help="the job's own settings")

    report = add("report", _report, "plot runs together, and summarize each")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    report.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .png, .svg or .pdf (default: report.png, in the run's folder or, for several runs, here)",
    )

    inspect = add("inspect", _inspect, "print a checkpoint's step, layout, sizes and integrity")
    inspect.add_argument("path", type=Path, metavar="CHECKPOINT", help="or a run folder, for its newest")

    export = add("export", _export, "write a checkpoint as a Transformers folder")
    export.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one of its checkpoints")
    export.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    export.add_argument(
        "--dtype", choices=["fp32", "bf16"], default="fp32", help="of the weights (default: fp32)"
    )

    generate = add("generate", _generate, "continue a prompt with a checkpoint")
    generate.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one of its checkpoints")
    generate.add_argument("prompt", metavar="PROMPT")
    generate.add_argument("--max-new-tokens", type=int, metavar="N", help="(default: 100, or as many as fit)")
    generate.add_argument(
        "--temperature",
        type=float,
        default=0.8,
        metavar="T",
        help="0 takes the likeliest tokens (default: 0.8)",
    )
    generate.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    return parser


def _doctor(args: argparse.Namespace) -> int:
    from nemo_optim.doctor import diagnose

    return 0 if diagnose(args.device, args.backend) else 1


def _prepare(arguments: list[str]) -> int:
    from nemo_optim.training.main import prepare

    prepare(arguments)
    return 0


def _report(args: argparse.Namespace) -> int:
    from nemo_optim.training.reporting.summary import report

    print(report(args.runs, args.output), flush=True)
    return 0


def _inspect(args: argparse.Namespace) -> int:
    from nemo_optim.training.checkpoints.inspection import inspect

    text, intact = inspect(args.path)
    print(text, flush=True)
    return 0 if intact else 1


def _export(args: argparse.Namespace) -> int:
    from nemo_optim.training.checkpoints.export import export

    print(export(args.run, args.out, args.dtype))
    return 0


def _generate(args: argparse.Namespace) -> int:
    from nemo_optim.training.checkpoints.generate import generate

    print(generate(args.run, args.prompt, args.max_new_tokens, args.temperature, args.seed), flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
