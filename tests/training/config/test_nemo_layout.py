"""NeMo's files and overrides become our settings, or get one message."""

import re
from contextlib import suppress
from dataclasses import asdict

import pytest

from nemo_optim.training.config.keys import flatten
from nemo_optim.training.config.nemo import translation
from nemo_optim.training.config.nemo.names import SETTINGS
from nemo_optim.training.config.nemo.table import RULES, Honored, Refused
from nemo_optim.training.config.resolve import resolve_devices
from nemo_optim.training.config.schema import TrainerConfig
from nemo_optim.training.config.user_config import load_user_config
from nemo_optim.training.launch.world import World
from scripts import nemo_table
from tests.training.config.nemo_job import JOB, PATHS


@pytest.fixture
def job(jobs, tmp_path, monkeypatch):
    """The settings, by dotted name, of the NeMo file after some overrides. `text` replaces the file's."""
    monkeypatch.setattr(translation, "find_spec", lambda _: None)  # no apex

    def compose(*arguments, text=JOB):
        (tmp_path / "job.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        (config,) = jobs(*(["job.yaml"] if text else []), *arguments)
        return flatten(asdict(config))

    return compose


@pytest.fixture
def refusal(job, capsys):
    def refuse(*arguments, text=JOB):
        capsys.readouterr()
        with pytest.raises(SystemExit):
            job(*arguments, text=text)
        return capsys.readouterr().err

    return refuse


def test_references_follow_an_override_in_either_spelling(job):
    for key in ("model.encoder_seq_length", "model.data.seq_length", "model.seq_length"):
        settings = job(*PATHS, f"{key}=5", "+model.hidden_size=8", "training.model.micro_batch_size=1")
        sizes = ("seq_length", "max_position_embeddings", "ffn_hidden_size", "global_batch_size")
        assert [settings[f"model.{size}"] for size in sizes] == [5, 10, 24, 3]
    assert settings["exp_manager.explicit_log_dir"] == "out/small/results"
    assert settings["data.path"] == [0.25, "data/a.jsonl", 0.75, "data/b.jsonl"]


def test_keys_without_effect_get_one_notice_and_change_nothing(job, capsys, recwarn):
    before = job(*PATHS)
    optimizer, idle = capsys.readouterr().err.splitlines()
    assert "mcore_distributed_optim means our distributed_fused_adam" in optimizer
    assert idle.partition("why): ")[2] == (
        "run; under exp_manager.checkpoint_callback_params: model_parallel_size; under exp_manager: name, "
        "wandb_logger_kwargs; "
        "under model.data: num_workers; under model: apply_query_key_layer_scaling, "
        "fp8_margin, native_amp_init_scale, nsys_profile; under trainer: logger, max_epochs."
    )
    assert job(*PATHS, "model.masked_softmax_fusion=true") == before
    assert job(*PATHS, "trainer.precision=16-mixed")["scaler.init_scale"] == 1024
    assert not recwarn.list  # such as Hydra's, about the container's search path


def test_one_message_lists_everything_and_its_overrides_suffice(job, refusal):
    lacking = [key for key, rule in RULES.items() if isinstance(rule, Refused) and key != "model.fp8"]
    text = JOB.replace("squared-relu", "fast-geglu").replace("library: megatron", "library: sentencepiece")
    text = re.sub(r"\n +(normalization|num_query_groups|data_impl|accumulate_grad_batches):.*", "", text)
    text = text.replace("fp8: False", "fp8: True\n  sead: 1") + "".join(f"{key}: 3\n" for key in lacking)
    head, *lines = refusal(text=text).splitlines()
    assert head == f"error: the settings have {len(lines)} problems:"
    named = {re.match(r"  ([\w.]+)", line)[1] for line in lines if "lacks" in line}
    assert named == {*lacking, "model.fp8", "model.activation", "model.tokenizer.library"}
    others = "".join(line for line in lines if "lacks" not in line)
    for words in ("Add data_dir=", "Add base_results_dir=", "Did you mean model.seed?", "'~model.sead'"):
        assert words in others
    overrides = [line.rpartition(" add ")[2] for line in lines if "lacks" in line]
    assert job(*overrides, *PATHS, "~model.sead", text=text)["model.activation"] == "gelu"


def test_a_launchers_value_is_asked_for_only_if_it_is_needed(job, refusal):
    error = refusal("exp_manager.explicit_log_dir=run", "data.path=a.txt")
    assert error.startswith(
        "error: model.tokenizer.vocab_file refers to data_dir, which is not set. Add data_dir="
    )
    assert len(error.splitlines()) == 1
    settings = job("exp_manager.explicit_log_dir=run", "model.data.data_prefix=a.txt", "data.tokenizer=bytes")
    assert (settings["data.path"], settings["data.tokenizer"]) == ("a.txt", "bytes")
    assert "Add model.data.data_prefix=" in refusal(text="model:\n  data:\n    data_prefix: ???")
    assert job("root=/x", text="data.path: ${root}/a")["data.path"] == "/x/a"


@pytest.mark.parametrize(
    ("nemo", "ours"),
    [
        ("model.optim.lr=1e-4 optim.lr=0.0001", "optim.lr=1e-4"),
        ("model.optim.name=sgd model.optim.nesterov=true", "optim=sgd +optim.nesterov=true"),
        ("optim.name=adamw ~optim.eps", "optim=adamw ~optim.eps"),
        ("model.optim.name=fused_adam", ""),
        ("model.optim.sched=null ~model.optim.eps", "optim.sched=null ~optim.eps"),
        ("++model.native_amp_init_scale=4096", "scaler.init_scale=4096"),
        ("model.hysteresis=3", "scaler.hysteresis=3 scaler.consecutive_hysteresis=true"),
        ("model.data.splits_string=98,2", "data.val_fraction=0.02"),
        ("model.data.splits_string='.8,.1,.1' data.val_fraction=0.1", "data.test_fraction=0.1"),
        ("model.data.data_prefix={train:[1.0,a],validation:b,test:c}", "data.path=[1.0,a] data.val_path=b"),
        ("model.tokenizer.type=GPT2BPETokenizer", "data.tokenizer=openai-community/gpt2"),
        ("model.tokenizer={library:huggingface,type:a/b}", "data.tokenizer=a/b"),
        ("exp_manager.wandb_logger_kwargs.project=a", "+exp_manager.wandb_logger_kwargs.project=a"),
        ("exp_manager.checkpoint_callback_params.save_top_k=0", "checkpoint.keep=1"),
        ("model.activations_checkpoint_method=block", ""),
        ("model.resume_from_checkpoint=a", "exp_manager.resume_from_checkpoint=a"),
    ],
)
def test_a_command_line_means_the_same_in_both_spellings(job, nemo, ours):
    assert job(*nemo.split(), text="") == job(*ours.split(), text="")


def test_a_deleted_key_or_an_empty_heading_leaves_our_default(job):
    settings = job(*PATHS, "~model.tokenizer", "~model.encoder_seq_length", "~model.optim.bucket_cap_mb")
    assert (settings["data.tokenizer"], settings["model.seq_length"]) == ("bytes", 64)
    assert "optim.bucket_cap_mb" not in settings
    assert job(text="model:\n  optim:\n  tokenizer:\n  seed: 1")["optim.lr"] == 1e-3


def test_hydras_options_name_a_nemo_file_too(job, jobs):
    expected = job(*PATHS)
    (config,) = jobs("--config-path=.", *PATHS, "--config-name", "job")
    assert flatten(asdict(config)) == expected


def test_the_printed_settings_are_a_file_for_the_same_job(job, jobs, capsys):
    expected = job(*PATHS)
    with suppress(SystemExit):
        jobs("job.yaml", *PATHS, "-c", "job")
    assert job(text=capsys.readouterr().out) == expected


def test_fused_adam_is_apexs_where_apex_is_installed(job, monkeypatch):
    monkeypatch.setattr(translation, "find_spec", lambda name: name == "apex")
    assert job("model.optim.name=fused_adam", text="")["optim.name"] == "fused_adam"


def test_the_command_line_overrides_a_converted_key_in_either_direction(job):
    settings = job(*PATHS, "data.val_fraction=0.3", "checkpoint.keep=9", "trainer.val_check_interval=3")
    keys = ("data.val_fraction", "data.test_fraction", "checkpoint.keep", "checkpoint.every_n_steps")
    assert [settings[key] for key in keys] == [0.3, 0.1, 9, 3]
    assert job("model.data.splits_string=9,1", text="data.val_fraction: 0.3")["data.val_fraction"] == 0.1


def test_a_validation_prefix_replaces_the_splits_until_a_list_replaces_it(job):
    text = "model.data:\n  splits_string: 8,1,1\n  data_prefix: {train: [a], validation: [b], test: [c]}"
    keys = ("data.path", "data.val_path", "data.test_fraction")
    assert [job(text=text)[key] for key in keys] == [["a"], ["b"], 0]
    assert [job("model.data.data_prefix=[d]", text=text)[key] for key in keys] == [["d"], None, 0.1]


def test_a_file_that_leaves_out_a_key_with_another_default_is_told(job, capsys):
    assert job(*PATHS, text=JOB.replace("  attention_dropout: 0.2\n", ""))["model.attention_dropout"] == 0
    assert "For NeMo's, add model.attention_dropout=0.1." in capsys.readouterr().err


def test_a_sweep_takes_nemos_keys(jobs):
    swept = jobs("-m", "model.optim.name=sgd,mcore_distributed_optim", "model.hysteresis=1,3")
    found = [(c.optim["name"], "momentum" in c.optim, c.scaler.hysteresis) for c in swept]
    assert found == [(name, name == "sgd", n) for name in ("sgd", "distributed_fused_adam") for n in (1, 3)]


@pytest.mark.parametrize(
    ("arguments", "text", "expected"),
    [
        ("model.optim.lr=1 optim.lr=2", "", "model.optim.lr=1 and optim.lr=2 are two spellings"),
        ("", "model.optim.lr: 1\noptim.lr: 2", "model.optim.lr=1 and optim.lr=2 are two spellings"),
        ("", "model: {encoder_seq_length: 8, data.seq_length: 9}", "=8 and model.data.seq_length=9"),
        ("model.hysteresis=3 scaler.hysteresis=4", "", "model.hysteresis=3 means scaler.hysteresis=3"),
        ("model.data.splits_string=0,1", "", "model.data.splits_string=0,1 must give"),
        ("model.tokenizer.vocab_file=a", "", "model.tokenizer.merge_file go together"),
        ("model.tokenizer={library:huggingface,type:a/b,vocab_file:v,merge_file:m}", "", "two tokenizers"),
        ("-m model.normalization=layernorm,layernorm1p", "", "add model.normalization=layernorm"),
        ("model.max_position_embeddings=8", "", "Use model.max_position_embeddings=64"),
        ("model.init_method_std=0", "", "model.init_method_std=0.0 must be a number above 0"),
        ("~model.fp8", "", "deletes nothing"),
        ("model.encoder_seq_len=8", "", "Choose from model.activation"),
        ("model.data.data_prefx=a", "", "Did you mean model.data.data_prefix?"),
        ("modl.seed=1", "", "Did you mean model.seed?"),
        ("model.lr=1", "", "Did you mean optim.lr?"),
    ],
)
def test_a_mistake_gets_one_line(refusal, arguments, text, expected):
    (line,) = refusal(*arguments.split(), text=text).splitlines()
    assert expected in line


@pytest.mark.parametrize(
    "key",
    ["data.test_path", "checkpoint.path", "model.name", "trainer.min_steps", "optim.sched.max_lr"],
)
def test_a_different_setting_is_not_offered_as_a_typo(refusal, key):
    error = refusal(f"{key}=1", text="")
    assert f"{key} is not a setting" in error
    assert "Did you mean" not in error


@pytest.mark.parametrize(
    "text",
    [
        JOB.replace("\n", "\r\n").encode("utf-16"),
        JOB.replace("False", "'false'").replace("True", "yes").replace("save_top_k: 3", "save_top_k: '3'"),
        JOB.replace("70,20,10", '"0.7, 0.2, 0.1"').replace(
            "seq_length: 12\n    num", "seq_length: '12'\n    num"
        ),
        JOB.replace("    seq_length: 12", "    seq_length: ${ model.encoder_seq_length }"),
        JOB.replace("    lr: 1e-2\n", "") + "optim.lr: 0.01\n",
    ],
    ids=range(5),
)
def test_a_variant_of_the_file_means_the_same(job, text):
    assert job(*PATHS, text=text) == job(*PATHS)


@pytest.mark.parametrize(
    "arguments",
    [
        "optim=adamw optim.name=adam +optim.amsgrad=true ~optim.eps ++trainer.max_steps=3",
        "optim.name=megatron_fused_adam +exp_manager.wandb_logger_kwargs.project=a",
        "optim.name=adamw ~optim.bias_correction",
        "-m model=tiny,gpt2_small trainer.max_steps=${.val_check_interval} hydra.job.name=a",
        "--config-dir . +run=mine",
    ],
)
def test_a_released_command_line_is_not_rewritten(arguments):
    """Its default run folder is named after it."""
    assert load_user_config(arguments.split()) == (arguments.split(), set())


def test_a_name_on_the_command_line_replaces_the_files_optimizer_and_keeps_the_folder(job):
    settings = job("optim.name=sgd", text="optim: {name: adamw, lr: 0.5}")
    assert (settings["optim.lr"], settings["optim.momentum"], "optim.betas" in settings) == (0.5, 0.9, False)
    assert load_user_config(["job.yaml", "optim.name=sgd"])[0][1:] == ["optim.name=sgd"]


def test_a_sweep_over_a_files_optimizer_keeps_its_arguments_and_brings_the_defaults(jobs, tmp_path):
    """The folders of the sweep and of its jobs are named after the arguments."""
    (tmp_path / "job.yaml").write_text("optim: {name: adamw, weight_decay: 0.5}")
    arguments = ["job.yaml", "-m", "optim.name=sgd,adamw"]
    assert load_user_config(arguments)[0][1:] == arguments[1:]
    keys = ("name", "lr", "weight_decay", "momentum", "eps")
    found = [[config.optim.get(key) for key in keys] for config in jobs(*arguments)]
    assert found == [["sgd", 0.1, 0.5, 0.9, None], ["adamw", 1e-3, 0.5, None, 1e-8]]
    assert jobs("optim=adamw", "optim.name=adam")[0].optim["name"] == "adam"  # The sweep left no group.


def test_deleting_the_files_options_for_another_optimizer_still_brings_its_defaults(job):
    deletions = ("~model.optim.betas", "~optim.bucket_cap_mb", "~optim.contiguous_grad_buffer")
    settings = job(*PATHS, "model.optim.name=sgd", *deletions)
    options = {key.split(".")[1] for key in settings if key.startswith("optim.")}
    assert options == {"name", "lr", "weight_decay", "momentum", "max_norm", "sched"}


@pytest.mark.parametrize(
    ("accelerator", "world", "gpus", "devices"),
    [("auto", None, 4, 4), ("auto", None, 0, 1), ("cpu", None, 4, None), ("gpu", World(), 4, None)],
)
def test_all_devices_are_the_gpus_unless_a_launcher_has_chosen(accelerator, world, gpus, devices):
    resolve_devices(trainer := TrainerConfig(accelerator=accelerator, devices=-1), world, lambda: gpus)
    assert trainer.devices == devices


def test_every_honored_key_leads_to_a_setting_and_no_other_rule_hides_one():
    for key, rule in RULES.items():
        if isinstance(rule, Honored):
            assert set((rule.ours or key).split()) <= {*SETTINGS, "optim"}
        else:
            assert key not in SETTINGS


def test_the_manual_has_todays_table():
    assert nemo_table.PAGE.read_text() == nemo_table.page(), "run python -m scripts.nemo_table"
