"""A small model with known gradients under megatron-core's real DDP, and a float64 oracle of all ranks."""

import functools
import gc
import itertools
import warnings
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, optimizer, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer
from megatron.core.transformer import TransformerConfig

from nemo_optim.integrations.megatron import get_megatron_optimizer
from tests.support.megatron_on_cpu import megatron_on_cpu, repair_stock
from tests.support.oracle import close, master_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SETTINGS = {"lr": 1e-2, "min_lr": 0.0, "weight_decay": 0.1, "adam_beta2": 0.95, "initial_loss_scale": 1024}
SHAPES = {"tied": (20, 7), "norm": (7,), "column": (33, 9), "router": (19, 7), "expert": (13, 11)}
"""`column` is split over the tensor ranks, `tied` is on every stage, and `router` is always fp32."""


_chunks = []


def on_cpu(function):
    """Decorate what a rank runs. On the simulated device, nothing is redirected."""

    @functools.wraps(function)
    def run(*args):
        with (
            nullcontext() if torch.cuda.is_available() else megatron_on_cpu(),
            patch.object(dist, "new_group", _one_group_per_set_of_ranks()),
            warnings.catch_warnings(action="ignore"),
        ):
            result = function(*args)
        # DDP's hooks keep it alive in a cycle through C++, and with it the threads of its process groups.
        while _chunks:
            vars(_chunks.pop()).clear()
        gc.collect()
        return result

    return run


def _one_group_per_set_of_ranks():
    """Megatron makes dozens of groups with the same ranks, and each costs connections and threads."""
    make = functools.cache(dist.new_group)
    return lambda ranks, **_: make(tuple(ranks))


@dataclass
class Case:
    dtype: str = "bf16"
    sharded: bool = True
    tensor: int = 1
    pipeline: int = 1
    experts: int = 1
    expert_tensor: int | None = None
    chunks: int = 1
    kinds: tuple = ("tied", "norm", "column")
    frozen_stage: int | None = None
    ddp: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)

    def __str__(self):
        changed = {k: v for k, v in vars(self).items() if v != getattr(Case(), k)}
        return "-".join(
            f"{k}={'+'.join(v) if isinstance(v, dict | tuple) else v}" for k, v in changed.items()
        )


def values(name, *seed):
    """Multiples of 1/256, which every dtype holds, sums and scales exactly."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr((name, seed)).encode()))
    return torch.randint(-31, 32, SHAPES[name.partition("_")[0]], generator=generator) / 256


class Layer(torch.nn.Module):
    def __init__(self, name, dtype):
        super().__init__()
        self.name = name
        self.weight = torch.nn.Parameter(values(name).to(torch.cuda.current_device(), dtype))

    def forward(self, gradient):
        self.seen = self.weight.detach().clone()
        return (self.weight.float() * gradient(self.name).to(self.weight.device)).sum()


class Chunk(torch.nn.ModuleDict):
    def forward(self, gradient):
        return sum(layer(gradient) for layer in self.values())


def make_chunk(case, index):
    stage, chunk = parallel_state.get_pipeline_model_parallel_rank(), Chunk()
    shards = {
        "column": parallel_state.get_tensor_model_parallel_rank(),
        "expert": parallel_state.get_expert_model_parallel_rank(),
    }
    for kind in case.kinds:
        if kind == "tied" and index:
            continue
        name = kind if kind == "tied" else f"{kind}_{stage}_{index}_{shards.get(kind, 0)}"
        chunk[name] = Layer(name, torch.float32 if kind == "router" else DTYPES[case.dtype])
        weight = chunk[name].weight.requires_grad_(stage != case.frozen_stage)
        weight.tensor_model_parallel, weight.allreduce = kind == "column", kind != "expert"
        weight.shared = kind == "tied" and stage > 0
    return chunk


class Job:
    """One rank's model and optimizer. `build` is a `get_megatron_optimizer`."""

    def __init__(self, case, build=get_megatron_optimizer):
        if not parallel_state.model_parallel_is_initialized():  # A test's jobs share one layout.
            parallel_state.initialize_model_parallel(
                case.tensor,
                case.pipeline,
                expert_model_parallel_size=case.experts,
                expert_tensor_parallel_size=case.expert_tensor,
            )
        ddp = {"use_distributed_optimizer": case.sharded, "grad_reduce_in_fp32": case.dtype != "fp16"}
        ddp = DistributedDataParallelConfig(**ddp | case.ddp)
        model = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8)
        self.chunks = [DistributedDataParallel(model, ddp, make_chunk(case, i)) for i in range(case.chunks)]
        _chunks.extend(self.chunks)
        self.layers = {name: layer for chunk in self.chunks for name, layer in chunk.module.items()}
        precision = {"bf16": case.dtype == "bf16", "fp16": case.dtype == "fp16"}
        self.config = OptimizerConfig(**SETTINGS, **precision, use_distributed_optimizer=case.sharded)
        vars(self.config).update(case.config)  # Its own checks ask for Transformer Engine.
        self.case, self.rank = case, parallel_state.get_data_parallel_rank()
        self.optimizer = build(self.config, self.chunks, optimizer.get_standard_config_overrides(self.config))
        for group in getattr(self.optimizer, "param_groups", ()):  # as Megatron's scheduler does
            group["weight_decay"] = self.config.weight_decay * group.get("wd_mult", 1)

    def gradient(self, name, step):
        return values(name, step, self.rank)

    def backward(self, step, overflow=None):
        """`overflow` is a global rank and the kind of layer that gets an inf there."""

        def gradient(name):
            grad = self.gradient(name, step)
            if overflow and overflow[0] == dist.get_rank() and name.startswith(overflow[1]):
                grad.view(-1)[0] = torch.inf
            return grad

        self.optimizer.zero_grad()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
            loss = self.optimizer.scale_loss(chunk(gradient))
            if loss.requires_grad:
                loss.backward()
        for chunk in self.chunks:
            chunk.finish_grad_sync()

    def step(self, step, overflow=None):
        self.backward(step, overflow)
        return self.optimizer.step()

    def weights(self):
        for chunk in self.chunks if self.chunks[0].ddp_config.overlap_param_gather else ():
            chunk.start_param_sync(force_sync=True)
        return {name: layer.weight.detach().to("cpu", copy=True) for name, layer in self.layers.items()}

    def slices(self):
        """Yield the layer's name, the slice of it, the weights and their state, for all that ours steps."""
        names = {layer.weight: name for name, layer in self.layers.items()}
        for part in self.optimizer.chained_optimizers:
            for weight, source in part.optimizer.sources.items():
                yield names[source.param], source.span or slice(None), weight, part.optimizer.state[weight]

    def snapshot(self):
        state = {name: {k: v.clone() for k, v in state.items()} for name, _, _, state in self.slices()}
        return self.weights(), state, self.optimizer.get_loss_scale().clone()

    def _sharded_state(self, sharding, is_loading):
        model = {}
        for name, layer in self.layers.items():
            ranks = parallel_state.get_expert_data_parallel_rank() if "expert" in name else self.rank
            model[name] = ShardedTensor.from_rank_offsets(name, layer.weight, replica_id=(0, 0, ranks))
        metadata = {"chained_optim_avoid_prefix": True, "checkpoint_version": 3.1}
        metadata |= {"distrib_optim_sharding_type": sharding} if self.case.sharded else {}
        return {
            "model": model,
            "optimizer": self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata),
        }

    def save(self, folder, sharding):
        """`sharding` is one of the distributed optimizer's formats, or "torch" for `--ckpt-format torch`."""
        folder.mkdir(exist_ok=True)
        weights = self.weights()
        if sharding != "torch":
            dist_checkpointing.save(self._sharded_state(sharding, False), str(folder))
        else:
            torch.save([weights, self.optimizer.state_dict()], folder / f"{dist.get_rank()}.pt")
            if self.case.sharded:
                self.optimizer.save_parameter_state(str(folder / "distrib_optim.pt"))
        dist.barrier()

    def load(self, folder, sharding):
        if sharding != "torch":
            loaded = dist_checkpointing.load(self._sharded_state(sharding, True), str(folder))
            weights, state = loaded["model"], loaded["optimizer"]
        else:
            weights, state = torch.load(folder / f"{dist.get_rank()}.pt")
        self.set_weights(weights)
        self.optimizer.load_state_dict(state)
        if sharding == "torch" and self.case.sharded:
            self.optimizer.load_parameter_state(str(folder / "distrib_optim.pt"))
        return self

    def set_weights(self, weights):
        for name, weight in weights.items():
            self.layers[name].weight.data.copy_(weight)


class Oracle:
    """torch's Adam and clip in float64, on one copy of the layers of all ranks."""

    def __init__(self, job):
        held = [None] * dist.get_world_size()
        trained = [name for name, layer in job.layers.items() if layer.weight.requires_grad]
        dist.all_gather_object(held, [(name, job.rank) for name in trained])
        self.job, self.holders = job, sorted(set(itertools.chain(*held)))
        self.copies, config = {name: values(name).double() for name, _ in self.holders}, job.config
        self.adam = torch.optim.Adam(
            [
                {"params": [p], "weight_decay": config.weight_decay * (p.dim() > 1)}
                for p in self.copies.values()
            ],
            config.lr,
            (config.adam_beta1, config.adam_beta2),
            config.adam_eps,
            decoupled_weight_decay=config.decoupled_weight_decay,
        )

    def step(self, step):
        """Returns the norm, and the number of zeros in the gradients."""
        for name, copy in self.copies.items():
            total = sum(values(name, step, rank).double() for other, rank in self.holders if other == name)
            copy.grad = total / parallel_state.get_data_parallel_world_size()
        zeros = sum(int((copy.grad == 0).sum()) for copy in self.copies.values())
        norm = torch.nn.utils.clip_grad_norm_(self.copies.values(), self.job.config.clip_grad or torch.inf)
        self.adam.step()
        return float(norm), zeros

    def check_state(self):
        for name, span, weight, state in self.job.slices():
            copy = self.copies[name]
            expected = self.adam.state[copy]
            assert float(state["step"]) == float(expected["step"])
            close(master_of(weight, state).view(-1), copy.view(-1)[span])
            for key in ("exp_avg", "exp_avg_sq"):
                close(state[key].view(-1), expected[key].view(-1)[span])

    def check_forward(self):
        """Each rank's latest forward pass saw the oracle's weights, also in the other ranks' slices."""
        for name, layer in self.job.layers.items():
            expected, half_ulp = self.copies.get(name, values(name)), torch.finfo(layer.seen.dtype).eps / 2
            torch.testing.assert_close(layer.seen.cpu().double(), expected.double(), rtol=half_ulp, atol=1e-6)


def stock(*args):
    return repair_stock(optimizer.get_megatron_optimizer(*args))


class GroupStepAdam(torch.optim.Optimizer):
    """Keeps state as apex's and Transformer Engine's Adams do, which need a GPU: one step count per group."""

    def __init__(self, params, adam_w_mode, capturable=False, **settings):
        super().__init__(params, settings | {"bias_correction": True})

    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                state = self.state[param] = self.state[param] or {
                    key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")
                }
                assert set(state) == {"exp_avg", "exp_avg_sq"}, "Transformer Engine refuses other keys"
                adam = torch.optim.AdamW([param], *(group[k] for k in ("lr", "betas", "eps", "weight_decay")))
                adam.state[param] = state | {"step": torch.tensor(group["step"] - 1.0)}
                adam.step()


def as_with_transformer_engine(function):
    """Call a function while megatron-core takes the branches that it takes on a GPU machine."""
    with (
        patch.multiple(optimizer, Adam=GroupStepAdam, USING_PYTORCH_OPTIMIZER=False),
        patch.multiple(distrib_optimizer, Adam=GroupStepAdam, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True),
    ):
        return function()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
