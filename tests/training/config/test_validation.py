"""A user's mistake gets a short message with the key and the fix, and leaves nothing behind."""

import gzip

import pytest
import torch

from nemo_optim.training.config.layout import resolve_layout
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.environment import check_gpus
from tests.training.small import small_config

TENSOR, PIPELINE = "model.tensor_model_parallel_size", "model.pipeline_model_parallel_size"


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
        ("trainer.max_time=1h", ["trainer.max_time", "00:03:55:00"]),
        ("checkpoint.keep=0", ["checkpoint.keep", "1 or more"]),
        ("checkpoint.every_n_steps=-1", ["checkpoint.every_n_steps"]),
        ("optim=null", ["optim=", "--help"]),
        ("optim.name=adamww", ["optim.name", "adamw?"]),
        ("optim.lr=fast", ["optim.lr=fast", "number"]),
        ("optim.lr=nan", ["optim.lr=nan"]),
        ("optim.betas=0.9", ["optim.betas", "[0.9,0.95]"]),
        ("optim.betas=[0.9,1.5]", ["optim.betas[1]"]),
        ("optim.backend=cobol", ["backend", "numba"]),
        ("optim=distributed_fused_adam optim.bucket_cap_mb=0", ["bucket_cap_mb", "above 0"]),
        ("optim=distributed_fused_adam optim.distributed_size=2", ["distributed_size"]),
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
        ("trainer.max_steps=-1", ["trainer.max_steps", "0 or more"]),
        ("trainer.max_steps=many", ["trainer.max_steps", "Integer"]),
        ("trainer.precision=8", ["trainer.precision", "bf16"]),
        ("trainer.accelerator=cuda", ["trainer.accelerator=cuda", "auto, gpu or cpu"]),
        ("scaler.hysteresis=0", ["scaler.hysteresis"]),
        ("model.global_batch_size=7", ["model.micro_batch_size=4", "model.global_batch_size=8"]),
        ("model.hidden_size=30", ["model.hidden_size=30", "model.num_attention_heads=4"]),
        ("model.hidden_dropout=1", ["model.hidden_dropout"]),
        ("trainer.devices=-2", ["trainer.devices=-2", "1 or more"]),
        ("trainer.distributed_timeout_minutes=0", ["trainer.distributed_timeout_minutes", "0.001"]),
        ("trainer.distributed_timeout_minutes=nan", ["trainer.distributed_timeout_minutes"]),
        (f"{TENSOR}=0", [TENSOR, "1 or more"]),
        (f"{TENSOR}=2", [f"{TENSOR}=2", "use trainer.devices=2"]),
        (f"{TENSOR}=2 {PIPELINE}=2 model.num_layers=2 trainer.devices=6", ["use trainer.devices=8"]),
        (f"{TENSOR}=8 trainer.devices=8", [f"{TENSOR}=8", "model.num_attention_heads=8"]),
        (f"{PIPELINE}=2 trainer.devices=2", [f"{PIPELINE}=2", "model.num_layers=2"]),
        ("model.sequence_parallel=true", ["model.sequence_parallel=false", f"{TENSOR}=1"]),
        (f"{TENSOR}=2 model.sequence_parallel=true model.seq_length=15", [TENSOR, "model.seq_length=16"]),
        ("trainer.devices=2", ["model.global_batch_size=8", "model.micro_batch_size=2"]),
        ("trainer.devices=3", ["3 data-parallel ranks", "Use model.global_batch_size=12."]),
        ("data.val_fraction=1", ["data.val_fraction"]),
        ("data.path=missing.txt", ["data.path=missing.txt", "does not exist"]),
        ("data.path=.", ["data.path", "would become data", "exp_manager.explicit_log_dir"]),
        ("data.path=empty.txt", ["data.path", "is empty"]),
        ("data.path=short.txt", ["data.path", "too short", "validation", "model.seq_length=16"]),
        ("data.path=packed.gz", ["packed.gz", "damaged gzip"]),
        ("data.text_key=a(1).txt", ["quote"]),
        ("exp_manager.explicit_log_dir=short.txt/run", ["exp_manager.explicit_log_dir"]),
    ],
)
def test_message_names_the_key_and_the_fix(train, tmp_path, arguments, expected):
    files = {"empty.txt": b"", "short.txt": b"to be " * 10, "packed.gz": gzip.compress(b"to be " * 99)[:-9]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    run = train(*arguments.split(), code=1)
    assert run.err.startswith("error: ")
    assert len(run.err.splitlines()) == 1
    assert [text for text in expected if text not in run.err] == []
    assert {path.name for path in tmp_path.iterdir()} == files.keys()


def test_half_of_a_launchers_variables_are_refused(train, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    error = train(code=1).err
    assert "WORLD_SIZE=2" in error
    assert "LOCAL_RANK" in error


def test_a_layout_that_does_not_fit_the_launchers_world_is_refused(train, monkeypatch):
    world = {"RANK": 0, "WORLD_SIZE": 3, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 1}
    for name, value in {**world, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    error = train(f"{TENSOR}=2", code=1).err
    assert "WORLD_SIZE=3" in error
    assert "start 4 ranks" in error


def test_more_ranks_than_gpus_are_refused():
    check_gpus(4, gpus=0)
    check_gpus(4, gpus=4)
    with pytest.raises(ConfigError, match=r"trainer\.devices=4 .* Use trainer\.devices=2"):
        check_gpus(4, gpus=2)


@pytest.mark.gpu
def test_the_command_line_counts_the_gpus(train):
    ranks = torch.cuda.device_count() + 1
    error = train(f"trainer.devices={ranks}", f"model.global_batch_size={4 * ranks}", code=1).err
    assert "a GPU for each rank" in error


def test_a_presets_micro_batch_is_lowered_for_the_ranks_with_a_warning(capsys):
    config = small_config("trainer.devices=2", "model.global_batch_size=12")
    resolve_layout(config, None, micro_overridden=False)
    assert (config.model.micro_batch_size, config.model.global_batch_size) == (3, 12)
    assert "warning: using model.micro_batch_size=3 instead of 4" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "warnings"), [("novograd", 1), ("adamw", 0)])
def test_an_optimizer_that_needs_whole_tensors_warns_when_they_are_split(capsys, name, warnings):
    config = small_config("trainer.devices=2", f"{TENSOR}=2", f"optim={name}")
    resolve_layout(config, None, micro_overridden=True)
    assert capsys.readouterr().err.count(f"depends on {TENSOR}") == warnings
