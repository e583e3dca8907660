"""The settings of GPT-2's architecture, from scratch. Transformers' own GPT-2 is the oracle."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from nemo_optim.training.config.resolve import resolve_pretrained
from nemo_optim.training.errors import ConfigError
from tests.training.checkpoints.jobs import configure, metrics, run_job
from tests.training.models.test_pretrained import exported, loss_of, save_gpt2
from tests.training.small import Layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

OPTIONS = (
    "model.ffn_hidden_size=40",
    "model.max_position_embeddings=19",
    "model.activation=squared-relu",
    "model.layernorm_epsilon=0.1",
    "model.normalize_attention_scores=false",
    "model.share_embeddings_and_output_weights=false",
    "model.init_method_std=0.2",
    "model.use_scaled_init_method=false",
)


def test_a_model_with_every_option_trains_and_exports_as_transformers_model(ranks, tmp_path):
    layout, recipe = Layout(tensor=2, pipeline=2), ("model.num_layers=2", "optim.lr=0", "trainer.max_steps=1")
    config = configure(tmp_path / "run", layout, *OPTIONS, *recipe)
    ranks.run(layout.size, run_job, config)
    result = exported(tmp_path / "run", tmp_path / "out")
    shape = {"vocab_size": 256, "n_layer": 2, "n_embd": 32, "n_head": 4, "n_inner": 40, "n_positions": 19}
    options = {"activation_function": "relu2", "layer_norm_epsilon": 0.1, "scale_attn_weights": False}
    oracle = GPT2LMHeadModel(GPT2Config(**shape, **options, tie_word_embeddings=False)).eval()
    oracle.load_state_dict(result.state_dict())
    (loss := loss_of(oracle, config)).backward()
    norm = torch.nn.utils.get_total_norm([param.grad for param in oracle.parameters()])
    row = metrics(tmp_path / "run")[0]
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert loss_of(result, config) == loss
    assert not torch.equal(result.lm_head.weight, result.transformer.wte.weight)
    for name, weight in result.named_parameters():
        assert weight.dim() == 1 or weight.std().item() == pytest.approx(0.2, rel=0.1), name


def test_a_resume_refuses_every_changed_option_and_accepts_the_default_by_value(train):
    first = train("trainer.max_steps=1")
    again = (f"exp_manager.explicit_log_dir='{first.folder}'", "trainer.max_steps=2")
    error = train(*again, *OPTIONS, code=1).err
    assert [word for word in OPTIONS if f"{word.partition('=')[0]} was " not in error] == []
    assert "model.ffn_hidden_size was 128 and is now 40" in error
    same = ("model.ffn_hidden_size=128", "model.activation=approx-gelu", "model.max_position_embeddings=16")
    assert "after step 1" in train(*again, *same).out


def test_a_pretrained_model_refuses_all_other_options_at_once(tmp_path, capsys):
    save_gpt2(tmp_path, activation_function="relu2")

    def resolve(*overrides):
        config = configure(tmp_path, Layout(), f"model.init_from='{tmp_path}'", *overrides)
        resolve_pretrained(config, (), vars(config.model))

    with pytest.raises(ConfigError, match=r"has 96, 20, 1e-05, True, True\. Leave them out") as error:
        resolve(*OPTIONS)
    resolve(*OPTIONS, *str(error.value).rstrip(".").partition(" or add ")[2].split())
    assert "model.init_method_std has no effect" in capsys.readouterr().err
