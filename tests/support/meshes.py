"""A small model, the ways in which FSDP and DTensor can shard it, and a one-process reference for it."""

import os
import warnings
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from nemo_optim import MegatronFusedAdam, MixedPrecisionOptimizer
from tests.support.oracle import master_of

SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}
MAX_NORM = 0.05
FULL = StateDictOptions(full_state_dict=True)
OPTIMIZERS = {
    "fused": lambda params, **options: MegatronFusedAdam(params, **SETTINGS, **options),
    "wrapped": lambda params, **options: MixedPrecisionOptimizer(
        torch.optim.AdamW(params, **SETTINGS), **options
    ),
}


def cases(usual, every):
    """A sample of the cases, or with NEMO_OPTIM_MANY_RANKS=1 all of them."""
    return list(dict.fromkeys([*usual, *every])) if os.environ.get("NEMO_OPTIM_MANY_RANKS") else usual


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 12), nn.Linear(12, 5)

    def forward(self, hidden):
        return self.down(self.up(self.norm(hidden)).tanh()).clone()  # FSDP2 warns about views


class Net(nn.Module):
    """No number of ranks divides 5 or 7, `gate` has one row, `head` is tied and `frozen` does not train."""

    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(7, 5), Block()
        self.gate, self.head = nn.Linear(5, 1), nn.Linear(5, 7, bias=False)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens))
        logits = self.head(self.frozen(hidden) * self.gate(hidden))
        return (logits.to(torch.promote_types(logits.dtype, torch.float32)) - 1).square().mean()


def net(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return Net().to(dtype)


def tokens(seed):
    return torch.randint(7, (12, 12), generator=torch.Generator().manual_seed(seed))


def line(device="cpu"):
    return _mesh(dist.group.WORLD, device, (dist.get_world_size(),), ("dp",))


def grid(device="cpu", inner=None):
    """Two by two on four ranks. On fewer, the outer dimension has one rank unless `inner` is 1."""
    size = dist.get_world_size()
    inner = inner or (2 if size == 4 else size)
    return _mesh(dist.group.WORLD, device, (size // inner, inner), ("outer", "inner"))


@cache
def _mesh(world, device, shape, names):
    return init_device_mesh(device, shape, mesh_dim_names=names)


def _shard(model, mesh, **options):
    for module in (model.block, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def split_block(model, mesh):
    """Tensor and sequence parallelism. The norm's weights are replicas with `Partial` gradients."""
    parallelize_module(
        model.block,
        mesh,
        PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True),
    )
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(),
    }
    parallelize_module(model.block, mesh, plan)
    return model


def fsdp2(model, device, **options):
    return _shard(model, line(device), **options), dist.group.WORLD


def hsdp(model, device):
    return _shard(model, grid(device, 2 if dist.get_world_size() == 4 else 1)), dist.group.WORLD


def tensor_parallel(model, device):
    """The layers outside the block stay plain tensors."""
    return split_block(model, line(device)), None


def fsdp2_and_tensor_parallel(model, device):
    """The block is on a 2D mesh, with strided shards, and the rest on a 1D one."""
    mesh = grid(device)
    return _shard(split_block(model, mesh["inner"]), mesh["outer"]), mesh["outer"].get_group()


def crossing_meshes(model, device):
    """No mesh has all ranks: the block is on the rows, `gate` on the columns, and the rest is plain."""
    fully_shard(model.gate, mesh=grid(device)["outer"])
    return split_block(model, grid(device)["inner"]), None


def two_full_meshes(model, device):
    """As with experts: the block is sharded over the same ranks as the rest, but in another way."""
    fully_shard(model.block, mesh=grid(device))
    return fully_shard(model, mesh=line(device)), dist.group.WORLD


def plain_among_shards(model, device):
    return _shard(model, line(device), ignored_params=set(model.gate.parameters())), None


def fsdp1(model, device, **options):
    device = torch.device(device, torch.cuda.current_device()) if device == "cuda" else torch.device(device)
    if options.get("sharding_strategy") is ShardingStrategy.HYBRID_SHARD:
        options["device_mesh"] = grid(device.type)
    model.frozen.requires_grad_(not options["use_orig_params"])  # A flat parameter is frozen whole or not.
    with warnings.catch_warnings(action="ignore"):
        policy = ModuleWrapPolicy([Block])
        wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)
    return wrapped, None if options.get("ignored_states") else dist.group.WORLD


LAYOUTS = {
    "fsdp2": fsdp2,
    "hsdp": hsdp,
    "tp": tensor_parallel,
    "fsdp2+tp": fsdp2_and_tensor_parallel,
    "crossing": crossing_meshes,
    "two meshes": two_full_meshes,
    "plain among": plain_among_shards,
    "offload": lambda model, device: fsdp2(
        model, device, offload_policy=CPUOffloadPolicy(pin_memory=device == "cuda")
    ),
    "bf16 compute": partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "fsdp1 flat": partial(fsdp1, use_orig_params=False),
    "fsdp1 orig": partial(fsdp1, use_orig_params=True),
    "fsdp1 hybrid": partial(fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.HYBRID_SHARD),
    "fsdp1 bf16 compute": partial(
        fsdp1, use_orig_params=False, mixed_precision=MixedPrecision(torch.bfloat16, torch.float32)
    ),
    "fsdp1 no shard": partial(fsdp1, use_orig_params=False, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp1 ignored": lambda model, device: fsdp1(
        model, device, use_orig_params=True, ignored_states=[model.gate]
    ),
    "fsdp1 offload": partial(fsdp1, use_orig_params=False, cpu_offload=CPUOffload(offload_params=True)),
    "plain": lambda model, device: (model, None),
}
"""Each returns the sharded model, and the ranks that split a batch. With None, every rank runs all of it."""


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def full(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    wide = tensor.detach().float() if tensor.dtype == torch.int16 else tensor.detach()
    return wide.full_tensor().to(tensor.dtype)


def shards(*shapes, dtype=torch.float32, device="cpu"):
    """DTensor parameters without a model, sharded along their first dimension."""
    return [nn.Parameter(shard(torch.randn(shape).to(dtype), device)) for shape in shapes]


def shard(tensor, device="cpu"):
    return distribute_tensor(tensor, line(device), [Shard(0)], src_data_rank=None)


class Run:
    """A sharded model with its optimizer."""

    def __init__(self, layout, kind="fused", dtype=torch.float32, device="cpu", seed=0, **options):
        self.model, self.data_group = LAYOUTS[layout](net(dtype, seed).to(device), device)
        self.device = device
        self.optimizer = OPTIMIZERS[kind](self.model.parameters(), **{"max_norm": MAX_NORM} | options)

    def loss(self, seed):
        batch, group = tokens(seed).to(self.device), self.data_group
        return self.model(batch if group is None else batch.chunk(group.size())[group.rank()])

    def train(self, seeds):
        for seed in seeds:
            self.loss(seed).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def poison(self, rank=-1):
        """Put an inf in the last gradient of which one rank holds a part."""
        if dist.get_rank() == rank % dist.get_world_size():
            grads = [local(p.grad) for p in self.model.parameters() if p.grad is not None]
            grad = [grad for grad in grads if grad.numel()][-1]
            grad.detach()[(0,) * grad.dim()].fill_(torch.inf)

    def weights(self):
        return {k: v.cpu().clone() for k, v in get_model_state_dict(self.model, options=FULL).items()}

    def state(self):
        state = get_optimizer_state_dict(self.model, self.optimizer, options=FULL)["state"]
        dtypes = {"remainder": torch.int16}  # which is fp32 only for a sharded model
        return {
            name: {k: v.to("cpu", dtypes.get(k, v.dtype), copy=True) for k, v in entry.items()}
            for name, entry in state.items()
        }

    def snapshot(self):
        return self.weights(), self.state()

    @torch.no_grad()
    def gradients(self):
        """The full gradients by name. FSDP1 gathers only weights, so they briefly take the weights' place."""
        params = [param for param in self.model.parameters() if param.grad is not None]
        kept = [local(param).clone() for param in params]
        for param in params:
            grad = param.grad
            local(param).copy_(
                local(grad.redistribute(placements=param.placements) if isinstance(grad, DTensor) else grad)
            )
        grads = self.weights()
        for param, weight in zip(params, kept, strict=True):
            local(param).copy_(weight)
        return grads


class Reference:
    """The unsharded model in float64, with torch's clip and AdamW."""

    def __init__(self, run, max_norm=MAX_NORM):
        self.run, self.max_norm, self.model = run, max_norm, net(torch.float64)
        self.model.load_state_dict(run.weights())
        self.model.frozen.requires_grad_(run.model.frozen.weight.requires_grad)
        self.params = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.adam = torch.optim.AdamW(self.params.values(), **SETTINGS)

    def step(self, *seeds, grads=None, scale=1.0):
        """Step on the mean loss of some batches, or on given gradients where 16 bits make the two differ."""
        self.adam.zero_grad()
        if grads is None:
            self.model(torch.cat([tokens(seed) for seed in seeds])).backward()
        else:
            for name, param in self.params.items():
                param.grad = grads[name].double() / scale
        self.norm = torch.nn.utils.clip_grad_norm_(self.params.values(), self.max_norm)
        assert self.norm > self.max_norm or self.max_norm == torch.inf, "the clip must be active"
        self.adam.step()

    def check(self):
        if last := getattr(self.run.optimizer, "last_step", None):
            assert not last.skipped
            within_1e5(last.grad_norm, self.norm)
        weights, state = self.run.snapshot()
        assert state.keys() == self.params.keys()
        for name, param in self.params.items():
            for key, expected in self.adam.state[param].items():
                within_1e5(state[name][key], expected)
            within_1e5(master_of(weights[name], state[name]), param.detach())


def within_1e5(actual, expected):
    """Relative to the largest element, so that it means as much for a tiny second moment as for a weight."""
    atol = 1e-5 * float(expected.abs().max())
    torch.testing.assert_close(actual.to("cpu", torch.float64), expected.double(), rtol=0, atol=atol)
