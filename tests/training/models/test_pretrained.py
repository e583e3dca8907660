"""Models in from Transformers and out to it. Transformers' own GPT-2 is the oracle."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from nemo_optim.cli import main as command
from nemo_optim.training.checkpoints.export import export
from nemo_optim.training.config.resolve import resolve_pretrained
from nemo_optim.training.data import load_corpus
from nemo_optim.training.data.tokenizer import save_tokenizer
from tests.support.oracle import master_of
from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import FUSED, SHARDED, configure, metrics, newest, run_job, tensors
from tests.training.small import Layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DISTIL = "distilbert/distilgpt2"
UNUSUAL = {
    "n_inner": 40,
    "activation_function": "relu",
    "layer_norm_epsilon": 0.1,
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
    "tie_word_embeddings": False,
}


def save_gpt2(folder, **options):
    """No tensor is at a default, and no number of ranks divides the vocabulary."""
    shape = {"n_layer": 2, "n_embd": 24, "n_head": 6, "n_positions": 20, "vocab_size": 257}
    model = GPT2LMHeadModel(GPT2Config(**shape | options, bos_token_id=None, eos_token_id=None))
    for param in model.parameters():
        param.data.normal_(std=0.4)
    model.save_pretrained(folder)
    return model.eval()


def starting_from(source, folder, layout, *overrides):
    config = configure(folder, layout, f"model.init_from='{source}'", *overrides)
    resolve_pretrained(config, {"data.tokenizer"} if source != DISTIL else (), vars(config.model))
    return config


def loss_of(model, config, step=0):
    size = config.model.global_batch_size
    positions = range(step * size, (step + 1) * size)
    samples = torch.as_tensor(load_corpus(config).train_samples(config.model.seed, positions))
    return F.cross_entropy(model(samples[:, :-1]).logits.flatten(0, 1), samples[:, 1:].flatten())


def exported(run, out):
    export(run, out)
    return AutoModelForCausalLM.from_pretrained(out)


@pytest.mark.parametrize(
    ("layout", "optim", "options"),
    [
        (Layout(), FUSED, UNUSUAL),
        (Layout(tensor=3), FUSED, {}),
        (Layout(tensor=2, pipeline=2, sequence=True), SHARDED, {}),
        (Layout(pipeline=2, data=2), ("optim=adamw",), UNUSUAL),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_fine_tuning_follows_transformers(ranks, tmp_path, layout, optim, options):
    model = save_gpt2(tmp_path / "in", **options).double()
    recipe = ("optim.sched=null", "optim.eps=1e-4", "optim.weight_decay=0", "trainer.max_steps=3")
    batch = ("model.micro_batch_size=2", "model.global_batch_size=4")
    config = starting_from(tmp_path / "in", tmp_path / "run", layout, *optim, *recipe, *batch)
    out = ranks.run(layout.size, run_job, config)[0][1]
    assert f"{model.num_parameters():,} parameters" in out
    adam = torch.optim.Adam(model.parameters(), 1e-3, (0.9, 0.95), 1e-4)
    for step, row in enumerate(metrics(tmp_path / "run")[1:]):
        adam.zero_grad()
        (loss := loss_of(model, config, step)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    result = exported(tmp_path / "run", tmp_path / "out").double()
    torch.testing.assert_close(result.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    torch.testing.assert_close(loss_of(result, config), loss_of(model, config), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("layout", "overrides"),
    [
        (Layout(), (*FUSED, "trainer.precision=16", "trainer.max_steps=0")),
        (Layout(tensor=2, data=2), (*SHARDED, "trainer.precision=bf16", "trainer.max_steps=0")),
        (Layout(pipeline=2), (*SHARDED, "trainer.precision=bf16", "optim.lr=0", "trainer.max_steps=2")),
        (Layout(tensor=2), ("optim=adamw", "trainer.precision=bf16", "optim.lr=0", "trainer.max_steps=2")),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_a_16_bit_run_loses_no_bit_of_the_model(ranks, tmp_path, layout, overrides):
    model = save_gpt2(tmp_path / "in")
    config = starting_from(tmp_path / "in", tmp_path / "run", layout, *overrides, "model.global_batch_size=8")
    ranks.run(layout.size, run_job, config)
    assert_same(exported(tmp_path / "run", tmp_path / "out").state_dict(), model.state_dict())


def test_a_padded_vocabulary_resumes_at_another_layout_without_the_weights_it_came_from(ranks, tmp_path):
    save_gpt2(tmp_path / "in")

    def run(name, layout, optim, steps):
        recipe = (*optim, "optim.sched=null", f"trainer.max_steps={steps}", "model.global_batch_size=8")
        ranks.run(layout.size, run_job, starting_from(tmp_path / "in", tmp_path / name, layout, *recipe))

    run("straight", Layout(), FUSED, 4)
    run("moved", Layout(tensor=3), FUSED, 0)
    (tmp_path / "in/model.safetensors").unlink()
    run("moved", Layout(tensor=2, data=2), SHARDED, 2)
    run("moved", Layout(), FUSED, 4)
    straight, moved = (metrics(tmp_path / name)[-4:] for name in ("straight", "moved"))
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in moved] == pytest.approx([row[key] for row in straight], rel=1e-5)


def test_a_model_from_scratch_exports_its_masters_and_a_tokenizer(train, tmp_path):
    run = train("trainer.precision=bf16")
    assert command(["export", str(newest(run.folder)), str(tmp_path / "new/out")]) == 0
    assert len({file.stat().st_mode for file in (tmp_path / "new/out").iterdir()}) == 1
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "new/out")
    saved, name = tensors(newest(run.folder)), "embedding.word_embeddings.weight"
    master = master_of(saved[f"weight/{name}"], {"remainder": saved[f"remainder/{name}"]})
    assert torch.equal(model.lm_head.weight, master)
    assert not torch.equal(master, master.bfloat16().float())
    prompt = AutoTokenizer.from_pretrained(tmp_path / "new/out")("né x", return_tensors="pt")
    assert model.generate(**prompt, max_new_tokens=2)[0, :-2].tolist() == list("né x".encode())


def test_export_needs_neither_the_tokenizers_folder_nor_the_checkpoints_name(train, tmp_path):
    save_tokenizer("bytes", tmp_path / "words")
    run = train("data.tokenizer=words", "trainer.max_steps=1")
    shutil.rmtree(tmp_path / "words")
    export(newest(run.folder).rename(run.folder / "checkpoints/best"), tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("ab") == [97, 98]

    other = AutoTokenizer.from_pretrained(tmp_path / "out")
    other.add_tokens(["more"])
    other.save_pretrained(tmp_path / "words")
    with pytest.raises(ValueError, match="256 tokens, and the one found has 257"):
        export((run.folder / "checkpoints/best").rename(tmp_path / "best"), tmp_path / "wrong")


def test_exporting_a_diverged_model_warns(train, tmp_path, capsys):
    export(train("optim.lr=1e30", "trainer.max_steps=3").folder, tmp_path / "out")
    assert "may have diverged" in capsys.readouterr().err


def test_replacing_the_configured_shape_warns(tmp_path, capsys):
    save_gpt2(tmp_path)
    for default, warnings in ((1, 0), (5, 1)):
        config = configure(tmp_path, Layout(), f"model.init_from='{tmp_path}'")
        resolve_pretrained(config, (), vars(config.model) | {"num_layers": default})
        assert (config.model.num_layers, config.data.tokenizer) == (2, str(tmp_path))
        assert capsys.readouterr().err.count("replace this config's [1, 32, 4]") == warnings


def test_export_refuses_what_it_cannot_do_and_leaves_nothing(train, tmp_path, capsys):
    run = train("checkpoint.every_n_steps=4")

    def attempt(source, out, code=1):
        assert command(["export", str(source), str(tmp_path / out)]) == code
        return "".join(capsys.readouterr())

    assert "has no checkpoint" in attempt(tmp_path, "out")
    assert "already exists" in attempt(run.folder, run.folder.name)
    next(newest(run.folder).glob("*.distcp")).write_bytes(b"")
    assert "is damaged" in attempt(newest(run.folder), "out")
    assert list(tmp_path.iterdir()) == [run.folder]
    text = attempt(run.folder, "out", code=0)
    assert "Going back to step_00000004" in text
    assert "exported step 4" in text


def test_a_source_that_does_not_fit_is_refused(train, tmp_path):
    def refusal(*arguments):
        shape = ("model.num_layers=2", "model.hidden_size=24", "data.tokenizer=bytes")
        given = {argument.partition("=")[0] for argument in arguments}
        run = train(*(word for word in shape if word.partition("=")[0] not in given), *arguments, code=1)
        assert not run.folder.exists()
        return run.err.splitlines()[-1]

    save_gpt2(source := tmp_path / "in")
    assert "has 2. Leave it out" in refusal("model.init_from=in", "model.num_layers=3")
    assert "only 20 positions" in refusal("model.init_from=in", "model.seq_length=21")
    assert "does not exist" in refusal("model.init_from=./nowhere")
    assert "is a file" in refusal("model.init_from=in/config.json")
    save_gpt2(tmp_path / "small", vocab_size=100)
    assert "embeds only 100" in refusal("model.init_from=small")
    weights = load_file(source / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.bias"]
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    assert "no transformer.h.1.mlp.c_fc.bias" in refusal("model.init_from=in")
    (source / "model.safetensors").write_bytes(b"cut short")
    assert "cannot be loaded" in refusal("model.init_from=in")
    (source / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "of type bert" in refusal("model.init_from=in")


def test_a_resume_warns_of_other_weights_and_refuses_another_architecture(train, tmp_path):
    save_gpt2(tmp_path / "in")
    shared = ("model.num_layers=2", "model.hidden_size=24", "data.tokenizer=bytes", "model.init_from=in")
    shared += ("exp_manager.explicit_log_dir=run",)
    train(*shared, "trainer.max_steps=1")
    save_gpt2(tmp_path / "other")
    swapped = [word.replace("=in", "=other") for word in shared]
    assert "init_from=other are not loaded" in train(*swapped, "trainer.max_steps=2").err
    save_gpt2(tmp_path / "in", activation_function="relu")
    assert "activation was gelu and is now relu" in train(*shared, code=1).err


def test_distilgpt2_goes_in_and_comes_out_unchanged(ranks, tmp_path):
    (text := tmp_path / "text.txt").write_text("To be, or not to be, that is the question.\n" * 40)
    recipe = (f"data.path='{text}'", "optim.lr=0", "trainer.max_steps=1", "trainer.limit_val_batches=0")
    config = starting_from(DISTIL, tmp_path / "run", Layout(), *recipe)
    ranks.run(1, run_job, config)
    model, result = AutoModelForCausalLM.from_pretrained(DISTIL), exported(tmp_path / "run", tmp_path / "out")
    prompt = AutoTokenizer.from_pretrained(tmp_path / "out")("Hello, wörld", return_tensors="pt")
    assert prompt.input_ids.tolist() == [AutoTokenizer.from_pretrained(DISTIL).encode("Hello, wörld")]
    with torch.no_grad():
        assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss_of(model, config).item(), abs=1e-4)
        torch.testing.assert_close(result(**prompt).logits, model(**prompt).logits, rtol=0, atol=1e-4)
    shutil.rmtree(tmp_path)  # more than a gigabyte
