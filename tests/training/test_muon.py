"""`optim=muon` in the trainer: the matrices that it finds, its layouts and its checkpoints."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from nemo_optim.training.checkpoints.store import read_manifest
from tests.support.muon import by_shape, muon, orthogonalized
from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import (
    configure,
    metrics,
    newest,
    run_job,
    save_again,
    tensors,
    write_text,
)
from tests.training.small import Layout, opened, small_config
from tests.training.test_layouts import check_against_one_process, many_ranks, on_ranks, one_process, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MUON = ("optim=muon", "optim.ns_dtype=fp32")
MODELS = {"gpt2": (), "llama": ("model=llama_tiny",)}
FIXTURE = Path(__file__).parents[1] / "fixtures/format3/muon"
FIXTURE_RECIPE = (
    "model.hidden_size=8",
    "model.num_attention_heads=2",
    "trainer.precision=bf16",
    "optim.lr=0.03",
)


def logical_matrices(name, tensor, config):
    if "qkv" in name:
        heads = tensor.view(config.num_query_groups, -1, config.kv_channels, config.hidden_size)
        return [part.flatten(0, -2) for part in (heads[:, :-2], heads[:, -2], heads[:, -1])]
    return tensor.chunk(2 if "fc1" in name and config.gated_linear_unit else 1)


def check_first_step(config):
    """Returns the names of the parameters that Muon stepped, and the number of matrices in them."""
    with opened(config) as trainer:
        named, state = dict(trainer.model.named_parameters()), trainer.optimizer.state
        before = {name: param.detach().double() for name, param in named.items()}
        lr, group, counts = trainer.step().lr, trainer.optimizer.param_groups[0], {}
        for name, param in named.items():
            if (momentum := state[param].get("momentum_buffer")) is not None:
                change = (before[name] * (1 - lr * 0.1) - param.detach()) / lr
                parts = (logical_matrices(name, t, trainer.model.config) for t in (change, momentum.double()))
                for counts[name.split(".")[-2]], (found, direction) in enumerate(zip(*parts, strict=True), 1):
                    torch.testing.assert_close(found, orthogonalized(direction, group), rtol=0, atol=1e-3)
        return counts


@pytest.mark.parametrize("model", MODELS)
def test_muon_gets_the_layers_matrices_each_apart(ranks, model):
    (counts,) = ranks.run(1, check_first_step, small_config(*MUON, *MODELS[model]))
    gated = 2 if model == "llama" else 1
    assert counts == {"linear_qkv": 3, "linear_proj": 1, "linear_fc1": gated, "linear_fc2": 1}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(data=2),
        Layout(data=3),
        Layout(tensor=2),
        Layout(pipeline=2),
        pytest.param(Layout(tensor=2, data=2, sequence=True), marks=many_ranks),
        pytest.param(Layout(tensor=2, pipeline=2, data=2), marks=many_ranks),
    ],
    ids=str,
)
def test_every_layout_follows_one_process(ranks, layout, model):
    options = (*MUON, *MODELS[model], "trainer.max_steps=5", "optim.lr=0.02")
    check_against_one_process(on_ranks(ranks, layout, train, *options), one_process(ranks, *options)[1], 1e-4)


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("llama", "bf16"),
        *(pytest.param(*case, marks=many_ranks) for case in [("llama", 32), ("gpt2", 16), ("gpt2", 32)]),
    ],
)
def test_a_checkpoint_resumes_exactly_and_moves_between_layouts(ranks, tmp_path, model, precision):
    recipe = (*MUON, *MODELS[model], f"trainer.precision={precision}", "model.hidden_dropout=0.1")
    recipe += ("model.num_layers=2", "model.micro_batch_size=2", "model.global_batch_size=12")
    recipe += ("trainer.max_steps=4", "checkpoint.every_n_steps=2", "trainer.limit_val_batches=1")
    recipe += (f"data.path='{write_text(tmp_path / 'text.txt')}'",)
    first = configure(folder := tmp_path / "first", Layout(tensor=2, data=2), *recipe)
    assert "Newton-Schulz in fp32" in ranks.run(4, run_job, first)[0][1]
    rows, saved = metrics(folder), tensors(newest(folder))
    assert not any(row["skipped"] for row in rows)
    assert saved["momentum_buffer/decoder.layers.1.mlp.linear_fc2.weight"].any()
    shutil.rmtree(newest(folder))
    assert "after step 2" in ranks.run(4, run_job, first)[0][1]
    assert metrics(folder) == rows
    assert_same(tensors(newest(folder)), saved)
    for layout in (Layout(data=3), Layout(pipeline=2)):
        source, folder = newest(folder), tmp_path / str(layout)
        ranks.run(layout.size, save_again, configure(folder, layout, *recipe), source)
        assert_same(tensors(newest(folder)), saved)


def step_an_expert():
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(expert_tensor_parallel_size=2, create_gloo_process_groups=False)
    grad, rank = torch.randn(6, 8), dist.get_rank()
    shard, dense = torch.zeros(6, 4, requires_grad=True), torch.zeros(6, 8, requires_grad=True)
    shard.allreduce, shard.tensor_model_parallel, shard.partition_dim = False, True, 1
    optimizer = muon(by_shape([shard, dense]), lr=1.0)
    shard.grad, dense.grad = grad.chunk(2, 1)[rank].clone(), grad.clone()
    optimizer.step()
    expected = -orthogonalized(grad.double(), optimizer.param_groups[0]).float()
    torch.testing.assert_close([dense, shard], [expected, expected.chunk(2, 1)[rank]])


def test_an_expert_is_whole_over_its_own_tensor_ranks(ranks):
    ranks.run(2, step_an_expert)


def resume_with_adam(config):
    with pytest.raises(ValueError, match=r"optim\.name was muon and is now megatron_fused_adam"):
        run_job(config)


def test_format_3_with_muon_goes_on_but_not_with_adam(ranks, tmp_path):
    recipe = (*FIXTURE_RECIPE, f"data.path='{write_text(tmp_path / 'text.txt')}'", "trainer.max_steps=5")
    folder = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    assert read_manifest(newest(folder))["format_version"] == 3
    ranks.run(1, resume_with_adam, configure(folder, Layout(), *recipe))
    assert "after step 3" in ranks.run(1, run_job, configure(folder, Layout(), *recipe, *MUON))[0][1]
    expected = [row["loss"] for row in metrics(FIXTURE)]
    assert [row["loss"] for row in metrics(folder)] == pytest.approx(expected, rel=5e-3)  # bf16, on any CPU
