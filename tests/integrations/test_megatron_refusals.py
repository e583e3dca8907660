"""What the integration refuses, what the bare optimizers refuse under Megatron's DDP, and the launcher."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from megatron.core import optimizer as stock
from megatron.core.optimizer import OptimizerConfig

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam
from nemo_optim.integrations.megatron import get_megatron_optimizer, options
from nemo_optim.integrations.megatron.releases import check_release
from nemo_optim.parallel.network import loopback
from tests.integrations import megatron_support
from tests.integrations.megatron_support import Case, Job, on_cpu

ROOT = Path(__file__).parents[2]
FIELDS = [field.name for field in dataclasses.fields(OptimizerConfig)]


def test_the_signature_is_megatron_cores():
    assert inspect.signature(get_megatron_optimizer) == inspect.signature(stock.get_megatron_optimizer)


def test_every_field_of_the_config_is_honored_has_no_effect_or_is_refused():
    for name in FIELDS:
        kinds = [name in options.HONORED, name.startswith(options.NO_EFFECT), name in options.REFUSED]
        assert sum(kinds) == 1, name


@pytest.mark.parametrize("name", [name for name in options.REFUSED if name in FIELDS])
def test_a_field_is_refused_by_its_flag(name):
    config = OptimizerConfig()
    setattr(
        config, name, torch.bfloat16 if name.endswith("dtype") else "sgd" if name == "optimizer" else True
    )
    with pytest.raises(ValueError, match=f"cannot honor --{name.replace('_', '-')}[ ,].*Leave it out"):
        get_megatron_optimizer(config, [])


def test_a_field_that_we_do_not_know_is_refused_only_if_it_is_set():
    newer = dataclasses.make_dataclass("Newer", [("spin", int, 0)], bases=(OptimizerConfig,))
    options.check_config(newer(spin=1))  # It may be the caller's own subclass.
    with patch.object(options, "OptimizerConfig", newer):
        options.check_config(newer())
        with pytest.raises(ValueError, match="--spin 1, because it does not know"):
            options.check_config(newer(spin=1))


@pytest.mark.parametrize("version", ["0.15.3", "0.22.0rc0+abc", "1.0.0", "0.2.0"])
def test_a_release_outside_the_tested_range_is_refused(version):
    check_release("0.16.0rc1+1234abc"), check_release("0.21.9")
    with pytest.raises(ImportError, match=r"megatron-core 0\.16 to 0\.21, and this is \d"):
        check_release(version)


@on_cpu
def refuse_models():
    job = Job(Case(), lambda *_: None)
    (chunk,) = job.chunks
    for owner, name in [
        (chunk.ddp_config, "use_megatron_fsdp"),
        (chunk.ddp_config, "fp8_param_gather"),
        (chunk.ddp_config, "fp4_param_gather"),
        (chunk.config, "mtp_detach_heads"),
    ]:
        with (
            patch.object(owner, name, True, create=True),
            pytest.raises(ValueError, match=f"--{name.replace('_', '-')},"),
        ):
            get_megatron_optimizer(job.config, job.chunks)
    shards = {"gtp_weight_remat_size": 2, "tensor_parallel_num_weight_shards": 2}
    with (
        patch.multiple(chunk.config, create=True, **shards),
        pytest.raises(ValueError, match="--tensor-parallel-num-weight-shards 2"),
    ):
        get_megatron_optimizer(job.config, job.chunks)
    with pytest.raises(ValueError, match=r"one is a Chunk.*--use-torch-fsdp2"):
        get_megatron_optimizer(job.config, [chunk.module])
    with pytest.raises(ValueError, match="is False in the OptimizerConfig but True in the DDP config"):
        get_megatron_optimizer(OptimizerConfig(lr=1.0), job.chunks)
    parts = get_megatron_optimizer(job.config, job.chunks).chained_optimizers
    with pytest.raises(RuntimeError, match="--optimizer muon"):
        stock.ChainedOptimizer(parts).step()
    assert type(stock.get_megatron_optimizer(job.config, job.chunks).optimizer) is torch.optim.AdamW


def test_models_and_chains_that_we_cannot_step_are_refused_and_stock_is_left_as_it_was(ranks):
    ranks.run(1, refuse_models)


@on_cpu
def use_bare_adam(kind, sharded, is_built_first):
    """Returns the error, or None after a step that moved the weights."""
    built, make_chunk = [], megatron_support.make_chunk

    def make_and_build(*args):
        chunk = make_chunk(*args)
        built.extend([kind(chunk.parameters())] if is_built_first else [])
        return chunk

    with patch.object(megatron_support, "make_chunk", make_and_build):
        job = Job(Case("fp32", sharded), lambda *_: None)
    before = job.weights()
    try:
        optimizer = built[0] if built else kind(job.chunks[0].parameters())
        for param in job.chunks[0].parameters():
            param.main_grad.fill_(1)
        optimizer.step()
    except ValueError as error:
        megatron_support.assert_same(job.weights(), before)
        return str(error)
    assert all((weight < before[name]).all() for name, weight in job.weights().items())


@pytest.mark.parametrize("kind", [MegatronFusedAdam, DistributedFusedAdam])
def test_a_bare_adam_refuses_only_gradients_that_are_reduce_scattered(ranks, kind):
    for is_built_first in (False, True):
        for error in ranks.run(2, use_bare_adam, kind, True, is_built_first):
            assert "nemo_optim.integrations.megatron.get_megatron_optimizer" in error
    assert ranks.run(2, use_bare_adam, kind, False, False) == [None, None]
    assert ranks.run(1, use_bare_adam, kind, True, False) == [None]


def launch(*arguments):
    command = [sys.executable, "-m", "nemo_optim.integrations.megatron", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_launcher_runs_a_script_as_python_would_and_says_if_we_were_not_used(tmp_path):
    (tmp_path / "beside.py").write_text("")
    script = tmp_path / "my script.py"
    script.write_text(
        "import sys, beside\nprint(__name__, sys.argv[1:], {'torch', 'megatron'} & {*sys.modules})"
    )
    done = launch("--local-rank=1", script, "--help", "a b")
    assert (done.returncode, done.stdout) == (0, "__main__ ['--local-rank=1', '--help', 'a b'] set()\n")
    assert "never called get_megatron_optimizer" in done.stderr
    script.write_text("raise SystemExit(7)")
    assert launch(script).returncode == 7


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [([], 1, "usage:"), (["--help"], 0, "usage:"), (["--bf16"], 1, "is not a file")],
)
def test_the_launcher_explains_itself(arguments, code, text):
    done = launch(*arguments)
    assert done.returncode == code
    assert text in done.stdout + done.stderr


SCRIPT = """
import torch.distributed as dist
from megatron.core.optimizer import get_megatron_optimizer
from tests.integrations.megatron_support import Case, Job, on_cpu

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(2):
    print(on_cpu(lambda: type(Job(Case(), get_megatron_optimizer).optimizer).__name__)())
"""


@pytest.mark.slow
def test_the_launcher_puts_ours_in_place_and_says_so_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback())
    (tmp_path / "pretrain.py").write_text(SCRIPT)
    done = launch(tmp_path / "pretrain.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("FusedChainedOptimizer") == 2
    assert done.stdout.count("the optimizer is nemo-optim's fused Adam") == 1
    assert "never called" not in done.stderr
