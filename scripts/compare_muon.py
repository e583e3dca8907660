"""Compare Muon with Adam on the Shakespeare recipe, and draw docs/muon.png.

python -m scripts.compare_muon tinyshakespeare.txt [--folder runs/muon] [--limit N]

Each optimizer's learning rate is swept on one seed, and its best is then run on more seeds. Finished runs are
kept in the folder, so the command can be stopped and repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from scripts.chart import DOCS, OURS

RECIPE = (
    "model.num_layers=4 model.hidden_size=128 optim.sched.warmup_steps=100 optim.sched.min_lr=1e-4 "
    "optim.betas=[0.9,0.99] trainer.limit_val_batches=200 trainer.precision=32 trainer.log_every_n_steps=1"
)
LEARNING_RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)
SEEDS = (1234, 1, 2)
_SMOOTHING = 50


class Contender(NamedTuple):
    label: str
    optim: str
    steps: int
    color: str


CONTENDERS = (
    Contender("Adam", "megatron_fused_adam", 2000, "#c2571a"),
    Contender("Muon", "muon", 1200, OURS),
)


class Run(NamedTuple):
    contender: Contender
    lr: float
    seed: int
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / f"{self.contender.optim}_lr{self.lr:g}_seed{self.seed}"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        file = self.folder / "metrics.jsonl"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    @property
    def is_finished(self) -> bool:
        return any(row["step"] == self.contender.steps for row in self.metrics[-1:])

    @property
    def val_loss(self) -> float:
        return self.metrics[-1]["val_loss"]

    def train(self, text: Path) -> None:
        steps = self.contender.steps
        settings = {
            "optim": self.contender.optim,
            "optim.lr": self.lr,
            "model.seed": self.seed,
            "trainer.max_steps": steps,
            "trainer.val_check_interval": steps,
            "data.path": text,
            "exp_manager.explicit_log_dir": self.folder,
        }
        arguments = [*RECIPE.split(), *(f"{key}={value}" for key, value in settings.items())]
        command = [sys.executable, str(DOCS.parent / "train.py"), *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"{self.folder.name}: {self.val_loss:.4f}", flush=True)


def sweep(contender: Contender, root: Path) -> list[Run]:
    return [Run(contender, lr, SEEDS[0], root) for lr in LEARNING_RATES]


def best_runs(contender: Contender, root: Path) -> list[Run]:
    best = min(sweep(contender, root), key=lambda run: run.val_loss)
    return [best._replace(seed=seed) for seed in SEEDS]


def all_runs(root: Path) -> Iterator[Run]:
    """Yield the runs in order. The later ones depend on the results of the earlier."""
    for choose in (sweep, best_runs):
        for contender in CONTENDERS:
            yield from choose(contender, root)


def report(root: Path) -> None:
    for contender in CONTENDERS:
        swept, best = sweep(contender, root), best_runs(contender, root)
        losses = [run.val_loss for run in best]
        print(f"{contender.label}, {contender.steps} steps")
        print("  by learning rate: " + ", ".join(f"{run.lr:g}: {run.val_loss:.3f}" for run in swept))
        print(f"  at {best[0].lr:g}, by seed: " + ", ".join(f"{loss:.3f}" for loss in losses))
        print(f"  mean {statistics.mean(losses):.3f}, standard deviation {statistics.stdev(losses):.3f}")
        if best[0].lr in (LEARNING_RATES[0], LEARNING_RATES[-1]):
            print("  The best learning rate is at the edge of the sweep. Widen LEARNING_RATES.")


def plot(root: Path, file: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    by_lr, by_step = figure.subplots(1, 2)
    for contender in CONTENDERS:
        swept, best, color = sweep(contender, root), best_runs(contender, root), contender.color
        label = f"{contender.label}, {contender.steps:,} steps"
        by_lr.plot(LEARNING_RATES, [run.val_loss for run in swept], "o-", color=color, label=label)
        by_lr.plot([run.lr for run in best[1:]], [run.val_loss for run in best[1:]], "x", color=color)
        window = np.full(_SMOOTHING, 1 / _SMOOTHING)
        curves = np.array(
            [np.convolve([row["loss"] for row in run.metrics], window, "valid") for run in best]
        )
        steps = np.arange(_SMOOTHING, contender.steps + 1)
        by_step.plot(steps, curves.mean(0), color=color, label=f"{contender.label}, at {best[0].lr:g}")
        by_step.fill_between(steps, curves.min(0), curves.max(0), color=color, alpha=0.25, linewidth=0)
    by_lr.set(title="Final validation loss (crosses: other seeds)", xlabel="learning rate", xscale="log")
    by_lr.set_xticks(LEARNING_RATES, [f"{lr:g}" for lr in LEARNING_RATES])
    by_lr.minorticks_off()
    title = f"Smoothed training loss: mean and range of {len(SEEDS)} seeds"
    by_step.set(title=title, xlabel="step", ylim=(1.4, 2.6))
    for axes in (by_lr, by_step):
        axes.legend(frameon=False)
        axes.title.set_fontsize(11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="the Tiny Shakespeare text")
    parser.add_argument("--folder", type=Path, default=Path("runs/muon"))
    parser.add_argument("--limit", type=int, help="stop after this many new runs")
    args = parser.parse_args()
    for count, run in enumerate(run for run in all_runs(args.folder) if not run.is_finished):
        if count == args.limit:
            sys.exit("Runs are left. Repeat the command.")
        run.train(args.text)
    report(args.folder)
    plot(args.folder, DOCS / "muon.png")


if __name__ == "__main__":
    main()
