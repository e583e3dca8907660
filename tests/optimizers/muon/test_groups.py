"""Which parameters go to Muon, and the settings that it refuses."""

import copy
import warnings
from unittest.mock import patch

import pytest
import torch
from torch import nn

from nemo_optim import DistributedMuon, MixedPrecisionOptimizer
from nemo_optim.optimizers import distributed_muon
from tests.support.muon import Job, by_shape, mixed_params, muon
from tests.support.replicas import backward
from tests.support.targets import CPU, assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def language_model():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    parts = {"tok_embeddings": nn.Embedding(9, 4), "wpe": nn.Embedding(5, 4), "table": nn.Embedding(7, 4)}
    return nn.ModuleDict({**parts, "layers": layers, "lm_head": nn.Linear(4, 9, bias=False)})


def test_a_group_that_does_not_say_is_divided_by_name_and_the_warning_lists_muons_share():
    listed = r"Muon: 1 of table\.weight \(7, 4\), 2 of layers\.\*\.weight \(4, 4\)\. An embedding"
    group = {"params": language_model().named_parameters(), "momentum": 0.5, "eps": 0.1, "adam_eps": 0.2}
    with pytest.warns(UserWarning, match=listed) as caught:
        optimizer = DistributedMuon([group | {"lr": 0.3}])
    assert len(caught) == 1
    matrices, others = optimizer.param_groups
    assert matrices["param_names"] == ["table.weight", "layers.0.weight", "layers.1.weight"]
    assert [matrices[key] for key in ("use_muon", "momentum", "eps", "lr")] == [True, 0.5, 0.1, 0.3]
    assert [others.get(key) for key in ("use_muon", "momentum", "eps", "lr")] == [False, None, 0.2, 0.3]
    assert len(others["params"]) == 5


def test_without_names_only_megatrons_attribute_spares_a_matrix():
    model = language_model()
    model["lm_head"].weight.is_embedding_or_output_parameter = True
    with pytest.warns(UserWarning, match=r"1 of \(9, 4\), 1 of \(5, 4\), 1 of \(7, 4\), 2 of \(4, 4\)"):
        optimizer = DistributedMuon(model.parameters())
    assert optimizer.param_groups[1]["params"][-1] is model["lm_head"].weight


def test_nothing_is_said_if_muon_gets_only_what_it_was_given():
    vectors = {"params": CPU.params(3), "eps": 0.1}
    optimizer = DistributedMuon([vectors, {"params": CPU.params((3, 3)), "use_muon": True}, {"params": []}])
    assert optimizer.param_groups[0] is vectors
    assert [(g["use_muon"], g["eps"]) for g in optimizer.param_groups] == [
        (False, 0.1),
        (True, 1e-7),
        (False, 1e-8),
    ]


@pytest.mark.parametrize(
    ("use_muon", "key", "value"), [(True, "betas", (0.5, 0.5)), (True, "adam_eps", 1), (False, "ns_steps", 3)]
)
@pytest.mark.parametrize("later", [False, True])
def test_a_setting_of_the_other_rule_warns_once(use_muon, key, value, later):
    group = {"params": CPU.params((3, 3)), "use_muon": use_muon}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = DistributedMuon([group if later else group | {key: value}])
        group[key] = value
        for _ in range(2):
            optimizer.step(), optimizer.zero_grad()
    assert [str(w.message) for w in caught] == [f"{key} has no effect in a group with use_muon={use_muon}."]


def test_a_groups_ns_dtype_warns():
    with pytest.warns(UserWarning, match="ns_dtype has no effect in a group"):
        DistributedMuon(by_shape(CPU.params((3, 3)), ns_dtype="bf16"))


BAD = {
    "momentum": 1.0,
    "nesterov": "false",
    "ns_coefficients": (1, 2),
    "ns_steps": 2.5,
    "adjust_lr_fn": "spectral",
    "eps": -1,
    "weight_decay": -1,
    "split_sizes": 3,
    "split_dim": 2,
}


@pytest.mark.parametrize(("key", "value"), BAD.items())
def test_a_bad_setting_is_refused_before_anything_changes(key, value):
    job = Job(mixed_params()).run([0])
    optimizer, before = job.optimizer, snapshot(job.optimizer)
    with pytest.raises(ValueError, match=f"{key} must be"):
        optimizer.add_param_group({"params": CPU.params((3, 3), 3), key: value})
    saved = optimizer.state_dict()
    saved["param_groups"][0][key] = value
    with pytest.raises(ValueError, match=f"{key} must be"):
        optimizer.load_state_dict(saved)
    grads = backward(job.params, 1)
    with patch.dict(optimizer.param_groups[0], {key: value}), pytest.raises(ValueError, match=key):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    job.step(grads)


@pytest.mark.parametrize(
    ("group", "options", "message"),
    [
        ({"params": [("conv", torch.ones(2, 2, 2))]}, {}, "'conv': Muon steps only matrices"),
        ({"split_sizes": [2, 2]}, {}, r"^DistributedMuon .* 0 of group 0.*add up to 4.*its 6 rows"),
        ({"params": torch.ones(2, 2, dtype=torch.cfloat, requires_grad=True)}, {}, "complex64"),
        ({"use_muon": "false"}, {}, "use_muon must be True or False"),
        ({"use_muon": False, "eps": 1, "adam_eps": 2}, {}, "Give only one"),
        ({"params": nn.LazyLinear(3).weight, "use_muon": None}, {}, "Set use_muon"),
        ({}, {"ns_dtype": "fp16"}, "ns_dtype must be"),
        ({}, {"adam_eps": -1}, "adam_eps must be"),
        ({}, {"momentum": -1}, "momentum must be"),
    ],
)
def test_what_muon_cannot_take_is_refused_by_name(group, options, message):
    with pytest.raises(ValueError, match=message):
        DistributedMuon([{"params": CPU.params((6, 4)), "use_muon": True} | group], **options)


def test_a_refused_group_can_be_mended_and_added_again():
    optimizer, group = muon(by_shape(CPU.params((3, 3)))), {"params": CPU.params(3), "use_muon": True}
    with pytest.raises(ValueError, match="use_muon=False"):
        optimizer.add_param_group(group)
    group["use_muon"] = False
    optimizer.add_param_group(group)
    assert optimizer.param_groups[2]["eps"] == 1e-8


def test_a_sparse_gradient_a_changed_rule_a_graph_and_a_copy_are_refused():
    job = Job(mixed_params()).run([0])
    optimizer, before = job.optimizer, snapshot(job.optimizer)
    with (
        patch.dict(optimizer.param_groups[0], use_muon=False),
        pytest.warns(UserWarning, match="no effect"),
        pytest.raises(ValueError, match=r"of group 0.*use_muon has changed"),
    ):
        optimizer.step()
    with patch.object(distributed_muon, "is_capturing"), pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()
    job.params[0].grad = torch.ones(6, 20).to_sparse()
    with pytest.raises(ValueError, match=r"DistributedMuon cannot take parameter 0 .* sparse"):
        optimizer.step()
    with pytest.raises(TypeError, match="DistributedMuon cannot be copied"):
        copy.deepcopy(optimizer)
    with pytest.raises((TypeError, ValueError), match="DistributedMuon"):
        MixedPrecisionOptimizer(optimizer)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("how", ["lazy", "meta"])
def test_parameters_may_get_their_storage_later(how):
    model = nn.LazyLinear(3) if how == "lazy" else nn.Linear(5, 3, device="meta")
    optimizer = muon([{"params": model.weight, "use_muon": True}, {"params": model.bias, "use_muon": False}])
    for param in model.parameters() if how == "meta" else ():
        torch.utils.swap_tensors(param, nn.Parameter(torch.randn(param.shape)))
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[model.weight]["momentum_buffer"], torch.full((3, 5), 0.05))


def test_a_matrix_is_replaced():
    params, (new,) = mixed_params(), CPU.params((3, 7))
    optimizer = Job(params).run([0]).optimizer
    old, optimizer.param_groups[0]["params"][1] = params[1].detach().clone(), new
    twin = Job([nn.Parameter(new.detach().clone())]).run([1])
    backward([new, params[1]], 1)
    optimizer.step()
    assert_same([new.detach(), params[1].detach()], [twin.params[0].detach(), old])


def test_a_scheduler_moves_both_rules():
    job = Job(params := mixed_params(), by_shape(params, lr=0.3))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.5)
    for seed in range(2):
        job.run([seed])
        scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([0.075, 0.025])
