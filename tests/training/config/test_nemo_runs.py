"""A job in NeMo's layout trains as the same job in ours does, and every honored key has an effect."""

import json
import os
import sys
from unittest import mock

import pytest

from nemo_optim.training.config.nemo.table import RULES, Honored
from nemo_optim.training.main import main
from tests.training.config.nemo_job import PATHS, write_job

pytestmark = pytest.mark.slow

OURS = """
trainer.accelerator=cpu trainer.precision=32 trainer.max_steps=4 trainer.log_every_n_steps=1
trainer.val_check_interval=2 trainer.limit_val_batches=2 trainer.gradient_clip_val=0.7
model.micro_batch_size=2 model.global_batch_size=4 model.seq_length=12 model.max_position_embeddings=24
model.num_layers=2 model.hidden_size=16 model.ffn_hidden_size=48 model.num_attention_heads=2 model.seed=7
model.init_method_std=0.05 model.hidden_dropout=0.1 model.attention_dropout=0.2 model.layernorm_epsilon=1e-4
model.activation=squared-relu model.share_embeddings_and_output_weights=false
data.path=[1,data/a.jsonl,3,data/b.jsonl] data.val_fraction=0.2 data.test_fraction=0.1
data.tokenizer='data/letters-vocab.json,data/letters-merges.txt'
optim=distributed_fused_adam optim.lr=0.01 optim.weight_decay=0.05 optim.betas=[0.8,0.9]
optim.sched.warmup_steps=1 optim.sched.min_lr=0.001
checkpoint.every_n_steps=2 checkpoint.keep=3 exp_manager.explicit_log_dir=out/small/results
"""

QUICK = "trainer.max_steps=2 trainer.val_check_interval=1 trainer.limit_val_batches=1 model.num_layers=1"
FP16 = "trainer.precision=16 model.native_amp_init_scale=8"
OVERFLOWING = (
    "trainer.precision=16 model.native_amp_init_scale=1e12 scaler.backoff_factor=1e-10 trainer.max_steps=3"
)
ROPE = "model.position_embedding_type=rope model.scale_positional_embedding=true model.old_context_len=20"
UNNAMED = "exp_manager.explicit_log_dir=null"
CALLBACK = "exp_manager.checkpoint_callback_params"
EARLIER = "../earlier/out/small/results/checkpoints/step_00000001"
# A value for each key that must change the run, and what both runs need for that to show.
CHANGES = {
    "trainer.precision": "bf16",
    "trainer.max_steps": "1",
    "trainer.max_time": "0",
    "trainer.log_every_n_steps": ("5", "trainer.max_steps=3 trainer.val_check_interval=5"),
    "trainer.val_check_interval": "2",
    "trainer.limit_val_batches": "0.5",
    "trainer.gradient_clip_val": "1e-7",
    "trainer.resume_from_checkpoint": EARLIER,
    "model.micro_batch_size": ("1", "model.global_batch_size=4"),
    "model.global_batch_size": "2",
    "model.num_layers": "2",
    "model.hidden_size": "8",
    "model.ffn_hidden_size": "20",
    "model.num_attention_heads": "4",
    "model.init_method_std": "0.1",
    "model.use_scaled_init_method": "false",
    "model.max_position_embeddings": "13",
    "model.hidden_dropout": "0",
    "model.attention_dropout": "0",
    "model.layernorm_epsilon": "0.1",
    "model.normalize_attention_scores": "false",
    "model.share_embeddings_and_output_weights": "true",
    "model.seed": "8",
    "model.bias": "false",
    "model.qkv_bias": ("true", "model.bias=false"),
    "model.qk_layernorm": "true",
    "model.num_query_groups": "1",
    "model.kv_channels": "6",
    "model.normalization": "RMSNorm",
    "model.position_embedding_type": "rope",
    "model.rotary_base": ("50", ROPE),
    "model.rotary_percentage": ("0.5", ROPE),
    "model.seq_len_interpolation_factor": ("2", ROPE),
    "model.scale_positional_embedding": ("false", ROPE),
    "model.scale_factor": ("2", ROPE),
    "model.low_freq_factor": ("0.1", ROPE),
    "model.high_freq_factor": ("2", ROPE),
    "model.old_context_len": ("30", ROPE),
    "model.activation": "gelu",
    "model.openai_gelu": "true",
    "model.encoder_seq_length": "8",
    "model.data.seq_length": "8",
    "model.optim": "{lr:0.5}",
    "model.native_amp_init_scale": ("16", FP16),
    "model.native_amp_growth_interval": ("1", FP16),
    "model.hysteresis": ("1", OVERFLOWING),
    "model.tokenizer.vocab_file": "data/other-vocab.json",
    "model.tokenizer.merge_file": "data/other-merges.txt",
    "model.data.data_prefix": "data/c.jsonl",
    "model.data.data_prefix.train": "data/c.jsonl",
    "model.data.data_prefix.validation": "data/c.jsonl",
    "model.data.splits_string": "70,20,0",
    "model.data.index_mapping_dir": "index",
    "model.data.reset_attention_mask": "true",
    "model.data.reset_position_ids": "true",
    "model.data.eod_mask_loss": "true",
    "model.resume_from_checkpoint": EARLIER,
    "exp_manager.resume_from_checkpoint": EARLIER,
    "exp_manager.explicit_log_dir": "elsewhere",
    "exp_manager.exp_dir": ("elsewhere", UNNAMED),
    "exp_manager.name": ("other", UNNAMED),
    "exp_manager.resume_if_exists": ("false", UNNAMED),
    "exp_manager.max_time_per_run": "00:00:00:00",
    "exp_manager.create_checkpoint_callback": "false",
    f"{CALLBACK}.every_n_train_steps": "2",
    f"{CALLBACK}.save_top_k": "1",
}
# These need more ranks, a GPU or a server, or change no number. They have tests of their own, and here each
# must reach its check.
CHECKED = {
    "trainer.accelerator": ("tpu", "trainer.accelerator=tpu is not known"),
    "trainer.devices": ("3", "3 data-parallel ranks"),
    "trainer.num_nodes": ("2", "was started alone"),
    "model.tensor_model_parallel_size": ("2", "use trainer.devices=2"),
    "model.pipeline_model_parallel_size": ("2", "is not a multiple"),
    "model.sequence_parallel": ("true", "splits the sequence"),
    "model.activations_checkpoint_granularity": ("some", "is not known. Use selective, full"),
    "model.bias_activation_fusion": ("some", "model.bias_activation_fusion"),
    "model.bias_dropout_add_fusion": ("some", "model.bias_dropout_add_fusion"),
    "model.cross_entropy_loss_fusion": ("some", "model.cross_entropy_loss_fusion"),
    "model.tokenizer.type": ("BertWordPieceCase", "is not supported"),
    "model.tokenizer.library": (
        "huggingface model.tokenizer={type:./nowhere,vocab_file:null,merge_file:null}",
        "data.tokenizer=./nowhere is not a folder",
    ),
    "exp_manager.create_wandb_logger": ("true exp_manager.wandb_logger_kwargs.tags=1", "wandb"),
    "exp_manager.wandb_logger_kwargs": ("{tags:1} exp_manager.create_wandb_logger=true", "wandb"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`run(arguments)` trains in a new folder. Returns the metrics and the names of the files, or None."""
    root, known = tmp_path_factory.mktemp("nemo"), {}

    def train(arguments, name=None):
        if arguments in known and not name:
            return known[arguments]
        (folder := root / (name or str(len(known)))).mkdir()
        write_job(folder)
        with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
            patch.chdir(folder)
            patch.delenv("SLURM_JOB_ID", raising=False)
            patch.setattr(sys, "argv", ["train.py", *arguments.split()])
            patch.setattr("nemo_optim.training.reporting.plot.draw", lambda *_: None)  # It is slow.
            known[arguments] = None
            main()
        (log,) = folder.rglob("metrics.jsonl")
        keys = ("step", "loss", "grad_norm", "lr", "loss_scale", "val_loss")
        rows = [[json.loads(line).get(key) for key in keys] for line in log.read_text().splitlines()]
        known[arguments] = rows, {path.relative_to(folder) for path in folder.rglob("*") if path.is_dir()}
        return known[arguments]

    train(nemo(QUICK), "earlier")
    return train


def nemo(*overrides):
    return " ".join(["job.yaml", *PATHS, *filter(None, overrides)])


def test_both_spellings_give_the_same_run(run):
    rows, files = run(nemo())
    assert (rows, files) == run(OURS)
    assert len({row[1] for row in rows}) == 4


def test_every_honored_key_has_a_case():
    assert {*CHANGES, *CHECKED} == {key for key, rule in RULES.items() if isinstance(rule, Honored)}


def test_a_key_without_effect_changes_nothing(run):
    """The cases below would pass too if two runs never agreed."""
    assert run(nemo(QUICK, "model.apply_query_key_layer_scaling=false")) == run(nemo(QUICK))


@pytest.mark.parametrize("key", CHANGES)
def test_an_honored_key_changes_the_run(run, key):
    value, both = CHANGES[key] if isinstance(CHANGES[key], tuple) else (CHANGES[key], "")
    assert run(nemo(QUICK, both, f"{key}={value}")) != run(nemo(QUICK, both))


@pytest.mark.parametrize("key", CHECKED)
def test_an_honored_key_reaches_its_check(run, capsys, key):
    value, message = CHECKED[key]
    with pytest.raises(SystemExit):
        run(nemo(QUICK, f"{key}={value}"))
    assert message in capsys.readouterr().err.splitlines()[-1]
