"""Llama and Qwen, in from Transformers and out to it. Transformers' own models are the oracle."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from nemo_optim.cli import main as command
from nemo_optim.training.config.architecture import SHAPE_KEYS
from nemo_optim.training.config.hydra_glue import compose_config
from nemo_optim.training.config.layout import resolve_layout
from nemo_optim.training.config.pretrained import read_architecture
from nemo_optim.training.config.resolve import resolve_pretrained
from nemo_optim.training.data.tokenizer import load_tokenizer
from nemo_optim.training.errors import ConfigError
from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import (
    FUSED,
    SHARDED,
    configure,
    metrics,
    newest,
    run_job,
    save_again,
    tensors,
)
from tests.training.models.test_pretrained import exported, loss_of, save_gpt2, starting_from
from tests.training.small import Layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# Of these heads' five frequencies, one is kept, one is blended and three are slowed.
LLAMA3 = {"rope_type": "llama3", "factor": 5.0, "low_freq_factor": 0.7, "high_freq_factor": 2.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 100.0}
MODELS = {
    "llama": {"head_dim": 10, "rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "qwen3": {"head_dim": 8, "rms_norm_eps": 0.01},
}
TENSOR, PIPELINE = Layout(tensor=2), Layout(pipeline=2)
# With an eps that dwarfs the gradient, Adam's first step subtracts the gradient itself, times 1/8.
GRADIENT_STEP = ("optim.eps=8e9", "optim.lr=1e9", "optim.weight_decay=0", "optim.sched=null")
GRADIENT_STEP += ("trainer.gradient_clip_val=0", "trainer.max_steps=1", "trainer.limit_val_batches=0")


def save_model(folder, kind, **options):
    shape = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"intermediate_size": 44, "max_position_embeddings": 20, "vocab_size": 257}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | options))
    for param in model.parameters():
        param.data.normal_(std=0.4)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model.eval()


@pytest.mark.parametrize("kind", MODELS)
def test_gradients_and_exports_are_transformers_and_checkpoints_move(ranks, tmp_path, kind):
    model = save_model(tmp_path / "in", kind, **MODELS[kind]).double()
    assert (tmp_path / "in/model.safetensors.index.json").exists()
    layouts = [Layout(tensor=2, sequence=kind == "qwen2"), PIPELINE]
    recipe = (*GRADIENT_STEP, "model.micro_batch_size=2", "model.global_batch_size=4")

    def job(name, layout):
        return starting_from(tmp_path / "in", tmp_path / name, layout, *recipe, *SHARDED)

    (loss := loss_of(model, job("any", Layout()))).backward()
    before = {name: (param.detach().clone(), param.grad) for name, param in model.named_parameters()}
    norm = torch.nn.utils.get_total_norm([grad for _, grad in before.values()])
    torch.optim.SGD(model.parameters(), 1 / 8).step()
    tokens = torch.randint(257, (2, 20))
    for layout, other in (layouts, layouts[::-1]):
        run = tmp_path / str(layout)
        assert f"{model.num_parameters():,} parameters" in ranks.run(2, run_job, job(run.name, layout))[0][1]
        row = metrics(run)[-1]
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        result = exported(run, tmp_path / f"{layout}-out").double()
        assert type(result) is type(model)
        written = json.loads((tmp_path / f"{layout}-out/config.json").read_text())
        older = {"rope_type": "default", "rope_theta": written["rope_theta"]} | (
            written["rope_scaling"] or {}
        )
        assert older == written["rope_parameters"] == model.config.rope_parameters
        for name, param in result.named_parameters():
            weight, grad = before[name]
            torch.testing.assert_close((weight - param) * 8, grad, rtol=0, atol=1e-5, msg=name)
        torch.testing.assert_close(result(tokens).logits, model(tokens).logits, rtol=0, atol=1e-4)
        ranks.run(2, save_again, job(f"{layout}-moved", other), newest(run))
        assert_same(tensors(newest(tmp_path / f"{layout}-moved")), tensors(newest(run)))


def test_a_llama_from_scratch_starts_alike_at_any_layout_and_exports(ranks, tmp_path):
    recipe = ("model=llama_tiny", "model.init_method_std=0.2", "optim.lr=0", "trainer.max_steps=1", *FUSED)
    for layout in (Layout(), TENSOR):
        ranks.run(layout.size, run_job, config := configure(tmp_path / str(layout), layout, *recipe))
    weights = [tensors(newest(tmp_path / name), without=("random", "exp_")) for name in ("alone", "tp2")]
    assert_same(*weights)
    result = exported(tmp_path / "tp2", tmp_path / "out")
    assert (result.config.model_type, result.config.num_key_value_heads) == ("llama", 2)
    assert metrics(tmp_path / "tp2")[0]["loss"] == pytest.approx(loss_of(result, config).item(), rel=1e-5)


def test_export_keeps_the_chat_template_and_generation_settings_and_writes_bf16(ranks, tmp_path, capsys):
    model, tokenizer = save_model(source := tmp_path / "in", "llama"), load_tokenizer("bytes")
    tokenizer.chat_template = "<{{ messages[0]['content'] }}>"
    tokenizer.save_pretrained(source)
    # Transformers warns of a temperature without sampling, and refuses to save it. Published models have it.
    settings = {"eos_token_id": [7, 0], "temperature": 0.6, "repetition_penalty": 1.3}
    (source / "generation_config.json").write_text(json.dumps(settings))
    config = starting_from(
        source, tmp_path / "run", Layout(), f"data.tokenizer='{source}'", "trainer.max_steps=0"
    )
    ranks.run(1, run_job, config)
    source.rename(tmp_path / "gone")
    out = tmp_path / "out"
    assert command(["export", str(tmp_path / "run"), str(out), "--dtype", "bf16"]) == 0
    assert_same(
        load_file(out / "model.safetensors"), {k: v.bfloat16() for k, v in model.state_dict().items()}
    )
    assert json.loads((out / "generation_config.json").read_text()).items() >= settings.items()
    chat = [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained(out).apply_chat_template(chat, tokenize=False) == "<hi>"

    def generate(*arguments, code=0):
        capsys.readouterr()
        assert command(["generate", str(tmp_path / "run"), *arguments]) == code
        return capsys.readouterr()[code]

    (expected,) = model.generate(torch.tensor([[97, 98]]), max_new_tokens=18, **settings)
    assert generate("ab", "--temperature", "0") == tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    assert generate("") == generate("", "--seed", "0") != generate("", "--seed", "1")
    assert "must be from 1 to 18" in generate("ab", "--max-new-tokens", "19", code=1)
    assert "only 20 positions" in generate("a" * 20, code=1)
    assert "0 or more" in generate("a", "--temperature", "nan", code=1)


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "rope_type yarn"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            "llama",
            {"hidden_act": "gelu", "mlp_bias": True},
            "hidden_act gelu, and only one of attention_bias",
        ),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("mistral", {}, "of type mistral. The trainer has gpt2, llama, qwen2, qwen3"),
    ],
)
def test_a_feature_that_the_trainer_lacks_is_refused_by_name(tmp_path, kind, options, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **options}))
    with pytest.raises(ConfigError, match=named):
        read_architecture(str(tmp_path))


def test_a_layout_must_divide_the_sources_groups(tmp_path):
    save_model(tmp_path, "llama")
    with pytest.raises(ConfigError, match=r"num_query_groups=2 is not a multiple .* one of \[1, 2\]"):
        resolve_layout(starting_from(tmp_path, tmp_path, Layout(tensor=4)), None, micro_overridden=False)


@pytest.mark.parametrize("form", ["pickle", "base model", "head only"])
def test_other_forms_of_the_files_load_alike(ranks, tmp_path, form):
    model, file = save_gpt2(tmp_path / "in"), tmp_path / "in/model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    file.unlink()
    if form == "pickle":
        torch.save(model.state_dict(), file.with_name("pytorch_model.bin"))
    elif form == "base model":
        save_file({key.removeprefix("transformer."): tensor for key, tensor in weights.items()}, file)
    else:
        save_file(
            {key.replace("transformer.wte", "lm_head"): tensor for key, tensor in weights.items()}, file
        )
    ranks.run(1, run_job, starting_from(tmp_path / "in", tmp_path / "run", Layout(), "trainer.max_steps=0"))
    assert_same(exported(tmp_path / "run", tmp_path / "out").state_dict(), model.state_dict())


def test_a_mix_of_families_trains_with_a_warning_and_is_not_exported(train, capsys):
    run = train(
        "model=llama_tiny", "model.normalization=LayerNorm", "model.scale_factor=2", "trainer.max_steps=1"
    )
    advice = "The closest is Llama, with model.normalization=rmsnorm"
    assert advice in run.err
    assert "model.scale_factor has no effect without model.scale_positional_embedding=true" in run.err
    assert command(["export", str(run.folder), "out"]) == 1
    assert advice in capsys.readouterr().err


def test_export_warns_if_transformers_would_replace_the_tokenizer(train, capsys):
    run = train("model=llama_tiny", "model.qkv_bias=true", "trainer.max_steps=0")
    assert command(["export", str(run.folder), "out"]) == 0
    is_replaced = AutoTokenizer.from_pretrained("out").encode("a b") != list(b"a b")
    assert ("gives other tokens" in capsys.readouterr().err) == is_replaced
    assert PreTrainedTokenizerFast.from_pretrained("out").encode("a b") == list(b"a b")


def test_a_tied_weight_that_is_stored_twice_must_be_equal(train, tmp_path):
    save_gpt2(tmp_path / "in")
    file = tmp_path / "in/model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights["lm_head.weight"] = weights["transformer.wte.weight"].clone()
    weights["lm_head.weight"][-1] += 1
    save_file(weights, file)
    shape = ("model.num_layers=2", "model.hidden_size=24", "data.tokenizer=bytes")
    assert "Set tie_word_embeddings to false" in train(*shape, "model.init_from=in", code=1).err


@pytest.mark.parametrize("text", [None, "", "null"])
def test_without_generation_settings_the_config_gives_the_end_tokens(tmp_path, capsys, text):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": [2, 9]}))
    if text is not None:
        (tmp_path / "generation_config.json").write_text(text)
    assert read_architecture(str(tmp_path)).source["generation_config"] == {"eos_token_id": [2, 9]}
    resolve_pretrained(compose_config([f"model.init_from={tmp_path}"]), (), dict.fromkeys(SHAPE_KEYS))
    assert capsys.readouterr().err.count("is not a JSON object") == (text is not None)


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        (
            {
                "do_sample": True,
                "num_return_sequences": 2,
                "return_dict_in_generate": True,
                "stop_strings": ["a"],
            },
            0,
        ),
        ({"repetition_penalty": 0}, 1),
    ],
)
def test_odd_generation_settings_give_one_sample_or_a_message(train, tmp_path, capsys, settings, code):
    save_gpt2(tmp_path / "in")
    (tmp_path / "in/generation_config.json").write_text(json.dumps(settings))
    shape = ("model.num_layers=2", "model.hidden_size=24", "data.tokenizer=bytes")
    run = train(*shape, "model.init_from=in", "trainer.max_steps=0", "trainer.limit_val_batches=0")
    assert command(["generate", str(run.folder), "xy", "--temperature", "1e-45"]) == code
    assert capsys.readouterr()[code].startswith(["xy", "error: cannot generate"][code])
