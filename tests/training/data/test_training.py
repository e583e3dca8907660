"""Document masks, validation and reading in whole runs. The oracle is Transformers, a document at a time."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from nemo_optim.training.data import load_corpus
from nemo_optim.training.errors import TrainingError
from tests.training.checkpoints.jobs import FUSED, SHARDED, metrics, run_job
from tests.training.data.helpers import STUB, TEXT, write
from tests.training.models.test_pretrained import exported, save_gpt2, starting_from
from tests.training.small import SMALL, Layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

ATTENTION, POSITIONS, LOSS = MASKS = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
# Runs of empty documents give micro-batches and ranks very different numbers of unmasked tokens.
DOCUMENTS = [text for n in range(1, 12) for text in (TEXT[n : 4 * n], "ab", *[""] * (n % 3 * 9), "xyz" * n)]
SHAPE = ("model.num_layers=2", "model.hidden_size=24", "data.tokenizer=bytes", "model.init_from=in")


def write_documents(path, documents=DOCUMENTS):
    return write(path, "".join(json.dumps({"text": text}) + "\n" for text in documents))


def token_losses(model, sample, masks):
    """Run each document of a sample on its own, or with only the positions or the attention of one."""
    tokens, labels = sample[:-1], sample[1:]
    ends = [place + 1 for place, token in enumerate(tokens[:-1]) if token == 0]
    documents = [range(start, stop) for start, stop in zip([0, *ends], [*ends, len(tokens)], strict=True)]
    positions = [p - d.start * (POSITIONS in masks) for d in documents for p in d]
    logits = []
    for part in documents if ATTENTION in masks else [range(len(tokens))]:
        ids, places = (torch.tensor([values[part.start : part.stop]]) for values in (tokens, positions))
        logits.append(model(ids, position_ids=places, attention_mask=torch.ones_like(ids)).logits[0])
    losses = F.cross_entropy(torch.cat(logits), torch.tensor(labels), reduction="none")
    return losses[torch.tensor(tokens) != 0] if LOSS in masks else losses


def mean_loss(model, samples, masks=()):
    return torch.cat([token_losses(model, sample, masks) for sample in samples]).mean()


def windows(documents):
    stream = list("".join(f"{text}\0" for text in documents).encode())
    return [stream[start : start + 17] for start in range(0, len(stream) - 1, 16)]


@pytest.mark.parametrize(
    ("layout", "optim", "masks"),
    [
        *((Layout(), FUSED, (mask,)) for mask in MASKS),
        (Layout(data=2), FUSED, MASKS),
        (Layout(tensor=2, pipeline=2, sequence=True), SHARDED, MASKS),
        (Layout(pipeline=2, data=2), SHARDED, MASKS),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "+".join(value) * (value[0] in MASKS),
)
def test_masks_give_each_document_run_on_its_own(ranks, tmp_path, layout, optim, masks):
    model = save_gpt2(tmp_path / "in").double()
    config = starting_from(
        tmp_path / "in",
        tmp_path / "run",
        layout,
        *optim,
        *("optim.sched=null", "optim.eps=1e-4", "optim.weight_decay=0", "trainer.max_steps=2"),
        *("model.micro_batch_size=2", "model.global_batch_size=8", "trainer.limit_val_batches=1.0"),
        f"data.path='{write_documents(tmp_path / 'train.jsonl')}'",
        f"data.val_path='{write_documents(tmp_path / 'val.jsonl', DOCUMENTS[:50])}'",
        f"data.cache_dir='{tmp_path / 'cache'}'",
        *(f"data.{mask}=true" for mask in masks),
    )
    ranks.run(layout.size, run_job, config)
    before, *steps = metrics(tmp_path / "run")
    val = windows(DOCUMENTS[:50])
    assert len(val) % 8 % 2, "the last global batch and the last micro-batch must be short"
    assert before["val_loss"] == pytest.approx(mean_loss(model, val, masks).item(), rel=1e-5)
    assert before["val_loss"] != pytest.approx(mean_loss(model, val).item(), rel=1e-3)
    adam = torch.optim.Adam(model.parameters(), 1e-3, (0.9, 0.95), 1e-4)
    for step, row in enumerate(steps):
        samples = load_corpus(config).train_samples(config.model.seed, range(8 * step, 8 * step + 8))
        assert len(set((samples[:, :-1] == 0).reshape(4, -1).sum(1))) > 2
        adam.zero_grad()
        (loss := mean_loss(model, samples.tolist(), masks)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    result = exported(tmp_path / "run", tmp_path / "out").double()
    torch.testing.assert_close(result.state_dict(), model.state_dict(), rtol=0, atol=1e-6)


def test_a_step_in_which_every_token_is_masked_has_no_gradient(train):
    path = write_documents(Path("a.jsonl"), [""] * 400 + ["a"])
    row = train(f"data.path={path}", "data.eod_mask_loss=true", "trainer.max_steps=1").metrics[0]
    assert (row["loss"], row["grad_norm"], row["skipped"]) == (0, 0, False)


def test_no_steps_score_the_whole_validation_path(train, monkeypatch):
    model, path = save_gpt2(Path("in")).double(), write_documents(Path("a.jsonl"))
    job = (*SHAPE, f"data.val_path={path}", "trainer.max_steps=0", "model.global_batch_size=4")
    monkeypatch.delitem(SMALL, "trainer.limit_val_batches")
    (whole,) = train(*job).column("val_loss")
    assert whole == pytest.approx(mean_loss(model, windows(DOCUMENTS)).item(), rel=1e-5)
    half = len(windows(DOCUMENTS)) // 2 // 4
    for fraction, batches in [(0.5, half), (1e-9, 1)]:
        losses = [
            train(*job, f"trainer.limit_val_batches={n}").column("val_loss") for n in (fraction, batches)
        ]
        assert losses[0] == losses[1] != [whole]


def test_pretrained_weights_are_validated_once_before_step_1(train):
    save_gpt2(Path("in"))
    job = (*SHAPE, "checkpoint.every_n_steps=2", "checkpoint.keep=9", "exp_manager.explicit_log_dir=run")
    untrained = train(*SHAPE, "trainer.max_steps=0").metrics[0]["val_loss"]
    for steps in (2, 3):
        train(*job, f"trainer.max_steps={steps}")
    rows = metrics(Path("run"))
    assert ([row["step"] for row in rows], rows[0]["val_loss"]) == ([0, 1, 2, 3], untrained)
    assert not Path("run/checkpoints/step_00000000").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_git_lfs_stub_among_the_weights_is_refused(train, name):
    save_gpt2(Path("in"))
    write(Path("in", name), STUB)
    assert f"in/{name} in model.init_from is a Git LFS stub" in train(*SHAPE, code=1).err


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("model.global_batch_size=1000000001", "one step 16,000,000,016 tokens"),
        ("trainer.limit_val_batches=1000000000000", "For the whole validation set, give 1.0"),
        ("trainer.limit_val_batches=1.5", "a fraction of the validation set up to 1.0"),
        ("trainer.limit_val_batches=all", "must be a number"),
        ("data.test_fraction=0.9", "leave nothing to train on"),
    ],
)
def test_an_absurd_size_is_refused_at_once(train, setting, expected):
    run = train(setting, code=1)
    assert (expected in run.err, run.out) == (True, "")


def test_a_large_batch_is_read_a_micro_batch_at_a_time(open_small_trainer, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with open_small_trainer("model.global_batch_size=4000000") as trainer:
        kind, reads = type(trainer.state.corpus), []
        real = kind.train_samples
        monkeypatch.setattr(kind, "train_samples", lambda *args: reads.append(args[2]) or real(*args))
        trainer.model.register_forward_hook(stop)
        with pytest.raises(KeyboardInterrupt):
            trainer.step()
    assert reads == [range(4), range(4, 8), range(8, 12)][: len(reads) or 1]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("read-ahead")]


def test_tokens_that_vanish_before_the_first_step_get_a_message(open_small_trainer, cache):
    with open_small_trainer() as trainer:
        shutil.rmtree(cache)
        with pytest.raises(TrainingError, match=r"cannot read the tokens in .*tokens\.idx: No such file"):
            trainer.step()
