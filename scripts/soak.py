"""Kill a two-rank run that saves on every step, at seeded random moments. Compare it with a straight run.

python -m scripts.soak [--kills 50] [--seed 0] [--folder runs/soak] [train.py overrides]

The victims are the launcher, each rank, and all three, in turn. Linux only.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from nemo_optim.checkpoint.dcp import Chunk, read_chunks, read_metadata
from nemo_optim.training.checkpoints.store import CheckpointStore
from nemo_optim.training.reporting.metrics import MEASURED

TRAIN = Path(__file__).parents[1] / "train.py"
SETTINGS = {
    "optim": "distributed_fused_adam",
    "trainer.devices": 2,
    "trainer.precision": "bf16",
    "trainer.log_every_n_steps": 1,
    "trainer.limit_val_batches": 1,
    "model.num_layers": 1,
    "model.hidden_size": 32,
    "model.seq_length": 16,
    "model.micro_batch_size": 2,
    "model.global_batch_size": 8,
    "model.hidden_dropout": 0.1,
    "model.attention_dropout": 0.1,
    "checkpoint.every_n_steps": 1,
}
VICTIMS = ["the launcher", "rank 0", "rank 1", "everything"]
STEPS_A_LIFE, PATIENCE = 8, 60


def start(arguments: list[str]) -> subprocess.Popen:
    command = [sys.executable, str(TRAIN), *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(arguments: list[str]) -> None:
    with start(arguments) as launcher:
        output, _ = launcher.communicate()
    if launcher.returncode or "damaged" in output:
        sys.exit(f"a run failed:\n{output}")


def ranks_of(launcher: int) -> list[int]:
    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
    return sorted(
        map(int, children), key=lambda pid: b"\0RANK=1\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    )


def is_running(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def live_once(arguments: list[str], victim: str, chance: random.Random) -> None:
    """Let a few steps pass, then a random part of the time that the last one took, and kill."""
    with start(arguments) as launcher:
        lines, times, wanted = [], [], chance.randint(3, STEPS_A_LIFE - 3)
        for line in launcher.stdout:
            lines.append(line)
            times += [time.monotonic()] * line.startswith("step")
            if len(times) == wanted:
                break
        if len(times) < wanted or any("damaged" in line for line in lines):
            launcher.kill()
            sys.exit(f"a restart failed:\n{''.join(lines)}")
        ranks = ranks_of(launcher.pid)
        time.sleep(chance.uniform(0, 1.5) * (times[-1] - times[-2]))
        targets = dict(
            zip(VICTIMS, [[launcher.pid], ranks[:1], ranks[1:], [launcher.pid, *ranks]], strict=True)
        )
        for pid in targets[victim]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        launcher.wait(PATIENCE)
        deadline = time.monotonic() + PATIENCE
        while any(
            map(is_running, ranks)
        ):  # with their output still open, so that its closing is not the cause
            if time.monotonic() > deadline:
                sys.exit(f"ranks {ranks} outlived their launcher")
            time.sleep(0.05)


def outcome(folder: Path) -> tuple[list[dict], dict[str, bytes]]:
    rows = [json.loads(line) | dict.fromkeys(MEASURED) for line in (folder / "metrics.jsonl").open()]
    checkpoint = CheckpointStore(folder).complete()[0]
    metadata = read_metadata(checkpoint)
    entries = metadata.state_dict_metadata.items()
    blocks = [
        Chunk.of_tensor(key, torch.empty(entry.size, dtype=entry.properties.dtype)) for key, entry in entries
    ]
    read_chunks(checkpoint, metadata, blocks)
    return rows, {block.key: block.data.view(-1).view(torch.uint8).numpy().tobytes() for block in blocks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("runs/soak"))
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists. Delete it, or choose another --folder")
    settings = SETTINGS | {"trainer.max_steps": STEPS_A_LIFE * (args.kills + 3)}
    settings |= dict(override.split("=", 1) for override in args.overrides)

    def arguments(name: str, **changes: object) -> list[str]:
        merged = settings | changes | {"exp_manager.explicit_log_dir": f"'{args.folder / name}'"}
        return [f"{key}={value}" for key, value in merged.items()]

    finish(arguments("straight", **{"checkpoint.every_n_steps": 0}))
    chance, store, found = random.Random(args.seed), CheckpointStore(args.folder / "killed"), Counter()
    for kill in range(args.kills):
        live_once(arguments("killed"), victim := VICTIMS[kill % len(VICTIMS)], chance)
        left = sorted(os.listdir(store.root))
        found.update(Path(name).suffix for name in left)
        print(f"{kill + 1:3}: killed {victim}, leaving {' '.join(left)}", flush=True)
    finish(arguments("killed"))
    if outcome(args.folder / "killed") != outcome(args.folder / "straight"):
        sys.exit("the metrics or the final state differ from the straight run's")
    print(f"{found['.partial']} kills fell in a write and {found['.pruned']} in a prune.")
    print(f"After {args.kills} kills, the metrics and the final state equal the straight run's.")


if __name__ == "__main__":
    main()
