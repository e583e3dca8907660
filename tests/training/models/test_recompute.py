"""Recomputing and compiling change no number."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch

from nemo_optim.training.errors import user_message
from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import SHARDED
from tests.training.small import Layout, opened, small_config

KEY = "model.activations_checkpoint_granularity"
RECIPE = ("model=llama_tiny", "model.num_layers=2", "model.global_batch_size=8", *SHARDED)
RECIPE += ("model.hidden_dropout=0.2", "model.attention_dropout=0.2", "optim.overlap_param_sync=true")


def three_steps(config):
    """Return the losses and norms, the weights, and how many elements autograd kept in one step."""
    kept = []
    with opened(config) as trainer:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            steps = [trainer.step()]
        steps += [trainer.step(), trainer.step()]
    return [(step.loss, step.grad_norm) for step in steps], dict(trainer.model.named_parameters()), sum(kept)


@pytest.mark.parametrize(
    "layout", [Layout(tensor=2), Layout(tensor=2, sequence=True), Layout(pipeline=2)], ids=str
)
def test_recomputation_gives_the_same_bits_with_dropout(ranks, layout):
    plain, selective, full = (
        ranks.run(2, three_steps, small_config(*RECIPE, *layout.overrides, f"{KEY}={value}"))
        for value in ("null", "selective", "full")
    )
    for rank in zip(plain, selective, full, strict=True):
        numbers, weights, kept = zip(*rank, strict=True)
        assert numbers[0] == numbers[1] == numbers[2]
        assert_same(weights[1], weights[0])
        assert_same(weights[2], weights[0])
        assert kept[0] > kept[1] > 4 * kept[2]


def outputs_twice(config):
    with opened(config) as trainer, torch.no_grad():
        tokens = torch.arange(16).expand(2, 16)
        return [trainer.model(tokens, tokens, None) for _ in range(2)]


def test_attention_draws_new_masks_under_sequence_parallelism(ranks):
    config = small_config(*Layout(tensor=2, sequence=True).overrides, "model.attention_dropout=0.2")
    assert not any(torch.equal(*outputs) for outputs in ranks.run(2, outputs_twice, config))


def compiled_steps(config):
    """Only Dynamo runs, as Inductor would take a minute. Returns the losses, and the graphs of each step."""
    graphs, steps = [], []
    compile = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    with ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        with patch.object(torch, "compile", compile):
            trainer = stack.enter_context(opened(config))
        steps += [(trainer.step().loss, len(graphs)) for _ in range(2)]
    return steps


def test_all_layers_share_one_compiled_graph(ranks):
    recipe = ("model=llama_tiny", "model.num_layers=3", f"{KEY}=full", "model.hidden_dropout=0.2")
    (plain,), (compiled,) = (
        ranks.run(1, compiled_steps, small_config(*recipe, f"model.compile={value}"))
        for value in (False, True)
    )
    assert compiled == [(loss, 1) for loss, _ in plain]


def loss_and_norm(config):
    """Autograd is traced too, as that is where a compiled graph's recomputation is set up."""
    with ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        stack.enter_context(patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")))
        step = stack.enter_context(opened(config)).step()
    return step.loss, step.grad_norm


def test_selective_recomputation_compiles(ranks):
    (plain,), (compiled,) = (
        ranks.run(
            1, loss_and_norm, small_config("model=llama_tiny", f"{KEY}=selective", f"model.compile={value}")
        )
        for value in (False, True)
    )
    assert compiled == pytest.approx(plain, rel=1e-6)


def test_a_compilers_failure_is_given_with_its_cause():
    def backend(*_):
        raise RuntimeError("No working C++ compiler found.\nMore lines")

    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert "failed: No working C++ compiler found. It needs" in user_message(caught.value)
