"""A user's mistake gets a short message with the key and the fix, and leaves nothing behind."""

import gzip

import pytest


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("trainer.max_step=3", ["trainer.max_step ", "trainer.max_steps?"]),
        ("+trainer.max_step=3", ["trainer.max_step ", "trainer.max_steps?"]),
        ("trainer.lr=1", ["trainer.lr", "optim.lr?"]),
        ("optim.weight_decy=0", ["optim.weight_decy", "optim.weight_decay?"]),
        ("+optim.weight_decy=0", ["optim.weight_decy", "weight_decay?"]),
        ("optim=adamw +optim.adam_w_mode=true", ["optim.adam_w_mode", "adamw"]),
        ("optim=adamww", ["optim=adamww", "adamw?"]),
        ("optim.name=adamww", ["optim.name", "adamw?"]),
        ("optim.lr=fast", ["optim.lr=fast", "number"]),
        ("optim.lr=nan", ["optim.lr=nan"]),
        ("optim.betas=0.9", ["optim.betas", "[0.9,0.95]"]),
        ("optim.betas=[0.9,1.5]", ["optim.betas[1]"]),
        ("optim.backend=cobol", ["backend", "numba"]),
        ("+optim.amsgrad=true", ["amsgrad"]),
        ("optim.max_norm=-1", ["optim.max_norm", "0 turns clipping off"]),
        ("trainer.gradient_clip_val=-1", ["trainer.gradient_clip_val", "0 turns clipping off"]),
        ("trainer.gradient_clip_val=1 optim.max_norm=2", ["trainer.gradient_clip_val=1", "optim.max_norm=2"]),
        ("optim.sched.name=CosineAnealing", ["optim.sched.name", "CosineAnnealing?"]),
        ("optim.sched.name=ReduceLROnPlateau", ["optim.sched.name", "epochs"]),
        ("optim.sched.name=StepLR", ["~optim.sched."]),
        ("+optim.sched.warmup_ratio=0.1", ["optim.sched", "ratio"]),
        ("optim.sched.min_lr=1", ["optim.sched.min_lr", "optim.lr"]),
        ("optim.sched.warmup_steps=-1", ["optim.sched.warmup_steps"]),
        ("trainer.max_steps=0", ["trainer.max_steps", "1 or more"]),
        ("trainer.max_steps=many", ["trainer.max_steps", "Integer"]),
        ("trainer.precision=8", ["trainer.precision", "bf16"]),
        ("scaler.hysteresis=0", ["scaler.hysteresis"]),
        ("model.global_batch_size=7", ["model.micro_batch_size=4", "model.global_batch_size=8"]),
        ("model.hidden_size=30", ["model.hidden_size=30", "model.num_attention_heads=4"]),
        ("model.hidden_dropout=1", ["model.hidden_dropout"]),
        ("data.val_fraction=1", ["data.val_fraction"]),
        ("data.path=missing.txt", ["data.path=missing.txt", "does not exist"]),
        ("data.path=.", ["data.path", "not a regular file"]),
        ("data.path=empty.txt", ["data.path", "is empty"]),
        ("data.path=short.txt", ["data.path", "too short", "validation", "model.seq_length=16"]),
        ("data.path=packed.gz", ["data.path", "compressed"]),
        ("data.path=a(1).txt", ["data.path", "quote"]),
        ("exp_manager.explicit_log_dir=short.txt/run", ["exp_manager.explicit_log_dir"]),
    ],
)
def test_message_names_the_key_and_the_fix(train, tmp_path, arguments, expected):
    files = {"empty.txt": b"", "short.txt": b"to be " * 10, "packed.gz": gzip.compress(b"to be " * 999)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    run = train(*arguments.split(), code=1)
    assert run.err.startswith("error: ")
    assert len(run.err.splitlines()) == 1
    assert [text for text in expected if text not in run.err] == []
    assert {path.name for path in tmp_path.iterdir()} == files.keys()


def test_a_multi_rank_launch_is_refused(train, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "WORLD_SIZE=2" in train(code=1).err
