"""A run that began under checkpoint format 1 goes on with the samples that it would have seen."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from nemo_optim.training.checkpoints.resume import find_checkpoint
from nemo_optim.training.checkpoints.store import CHECKSUMS, MANIFEST, CheckpointStore, checksum
from nemo_optim.training.data import load_corpus
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.device import pick_device
from nemo_optim.training.launch.process_groups import process_group
from nemo_optim.training.launch.world import World
from tests.training.data.helpers import settings, write
from tests.training.small import small_config

FIXTURE = Path(__file__).parents[2] / "fixtures/format1/run"
RECIPE = ("model.hidden_size=8", "model.num_attention_heads=2", "trainer.precision=bf16")
NUMBERS = "".join(f"{number:03d}\r\n" for number in range(80)).encode()
STARTS = [191, 47, 127, 175, 111, 79, 239, 31, 319, 2, 66, 18]
"""Of samples 12 to 23 in 400 bytes, as the first release draws them with the fixture's settings."""


def released_run(content):
    """The fixture, as if it had been trained on this text."""
    checkpoint = CheckpointStore(shutil.copytree(FIXTURE, Path("run"))).complete()[0]
    manifest, old = json.loads((checkpoint / MANIFEST).read_text()), checksum(checkpoint / MANIFEST)
    manifest["data"]["sha256"] = hashlib.sha256(content).hexdigest()
    write(checkpoint / MANIFEST, json.dumps(manifest))
    write(
        checkpoint / CHECKSUMS,
        (checkpoint / CHECKSUMS).read_text().replace(old, checksum(checkpoint / MANIFEST)),
    )


@pytest.mark.parametrize(
    ("name", "content", "stops"),
    [
        ("crlf.txt", NUMBERS, [4, 6]),
        ("latin.txt", NUMBERS.replace(b"\r", b"\xe9"), [6]),
        ("no-records.jsonl", NUMBERS, [6]),
    ],
    ids=["crlf", "latin-1", "jsonl"],
)
def test_through_later_saves_and_resumes(train, monkeypatch, name, content, stops):
    from nemo_optim.training import trainer

    seen, forward = [], trainer.forward_step

    def watch(batches, model, **options):
        batch = next(batches)
        seen.extend(bytes(sample) for sample in batch.tolist())
        return forward(iter([batch]), model, **options)

    monkeypatch.setattr(trainer, "forward_step", watch)
    released_run(content)
    job = (*RECIPE, f"data.path={write(Path(name), content)}", "exp_manager.explicit_log_dir=run")
    for steps in stops:
        out = train(*job, f"trainer.max_steps={steps}", "trainer.limit_val_batches=0").out
        assert not [line for line in out.splitlines() if "data." in line and "data.path" not in line]
    assert seen == [content[start : start + 17] for start in STARTS]


def test_a_rank_that_does_not_know_the_run_folder_gets_the_same_corpus(tmp_path):
    released_run(NUMBERS)
    config = small_config(*RECIPE, f"data.path={write(Path('a.txt'), NUMBERS)}")
    with process_group(World(), pick_device(World()), "auto", 10):
        found = find_checkpoint(CheckpointStore(Path("run")), config, load_corpus(config))
        config.data.path = ["a.txt"]
        with pytest.raises(ConfigError, match=r"was 400 bytes, sha256 \w+ and is now 321 tokens"):
            find_checkpoint(CheckpointStore(Path("run")), config, load_corpus(config))
    expected = np.frombuffer(NUMBERS, np.uint8)[np.add.outer(STARTS, np.arange(17))]
    assert (found.corpus.train_samples(1234, range(12, 24)) == expected).all()
    assert bytes(found.corpus.val_samples(3, [1])[0].tolist()) == NUMBERS[371:388]


def start_on(configs, folder):
    config = configs[dist.get_rank()]
    with pytest.raises(ConfigError, match="ranks 0 and 1 have different tokens"):
        find_checkpoint(CheckpointStore(folder), config, load_corpus(config))


def test_ranks_with_different_data_are_refused(ranks, tmp_path):
    files = [write(tmp_path / "a.txt", NUMBERS), write(tmp_path / "b.txt", NUMBERS.replace(b"7", b"8"))]
    ranks.run(2, start_on, [settings(path) for path in files], tmp_path)
