"""Model shapes, and the whole step (unscale, clip, update, write the weights) as each library does it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from nemo_optim import GradScaler, MegatronFusedAdam

SETTINGS: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
MAX_NORM = 1.0
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Shapes = list[tuple[int, ...]]


def gpt_shapes(layers: int, width: int, vocabulary: int = 50257) -> Shapes:
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [*matrices, *((rows,) for rows, _ in matrices), *[(width,)] * 4]
    return [(vocabulary, width), (1024, width), *layer * layers, (width,), (width,)]


MODELS: dict[str, Shapes] = {
    "rehearsal": [(130, 130), (7,)],  # small enough for interpreted kernels
    "tiny": gpt_shapes(2, 64, 256),
    "30m": gpt_shapes(6, 384),
    "gpt2": gpt_shapes(12, 768),
    "1b": gpt_shapes(18, 2048),
    "one": [(8,)],
    "many": [(1000,)] * 10_000,
}


def make_params(shapes: Shapes, dtype: torch.dtype, device: str) -> list[Tensor]:
    """Weights with gradients large enough to be clipped."""
    params = []
    for shape in shapes:
        param = torch.empty(shape, dtype=dtype, device=device).uniform_(-0.05, 0.05).requires_grad_()
        param.grad = torch.empty_like(param).uniform_(-1, 1)
        params.append(param)
    return params


@dataclass
class Recipe:
    step: Callable[[], object]
    optimizer: torch.optim.Optimizer
    params: list[Tensor]

    def held_bytes(self) -> int:
        """Weights, gradients, masters and state, counted from the tensors themselves."""
        weights = [*self.params, *(p for group in self.optimizer.param_groups for p in group["params"])]
        state = [value for entry in self.optimizer.state.values() for value in entry.values()]
        return storage_bytes([*weights, *(p.grad for p in weights), *state])


def storage_bytes(tensors: Iterable[object]) -> int:
    storages = [part.untyped_storage() for t in tensors if isinstance(t, Tensor) for part in _parts(t)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _parts(tensor: Any) -> list[Tensor]:
    """The tensors inside a subclass that wraps them, as torchao's 8-bit state does."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [getattr(tensor, name) for name in names] or [tensor]


def loss_scale(params: list[Tensor]) -> float:
    return 16.0 if params[0].dtype == torch.float16 else 1.0


def ours(params: list[Tensor], dtype: str = "fp32") -> Recipe:
    optimizer = MegatronFusedAdam(
        params, **SETTINGS, max_norm=MAX_NORM, capturable=params[0].is_cuda, dtype=dtype
    )
    scaler = GradScaler(params[0].device, init_scale=loss_scale(params), enabled=loss_scale(params) != 1)

    def scaled_step() -> None:
        scaler.step(optimizer)
        scaler.update()

    return Recipe(scaled_step if scaler.is_enabled() else optimizer.step, optimizer, params)


def _on_masters(
    params: list[Tensor], build: Callable[[list[Tensor]], Any], inner: Callable[[Any, list[Tensor]], None]
) -> Recipe:
    """Copy the gradients to fp32, run `inner`, and copy the weights back. fp32 needs no copies."""
    masters = params if params[0].dtype == torch.float32 else [p.detach().float() for p in params]
    for master in masters:
        master.grad = torch.zeros_like(master) if master.grad is None else master.grad
    narrow, wide = ([p.grad for p in side if p.grad is not None] for side in (params, masters))
    optimizer = build(masters)

    @torch.no_grad()
    def step() -> None:
        if masters is not params:
            torch._foreach_copy_(wide, narrow)
        inner(optimizer, wide)
        if masters is not params:
            torch._foreach_copy_(params, masters)

    return Recipe(step, optimizer, params)


def _fused_adamw(masters: list[Tensor]) -> torch.optim.AdamW:
    return torch.optim.AdamW(masters, **SETTINGS, fused=True)


def torch_usual(params: list[Tensor], build: Callable[[list[Tensor]], Any] = _fused_adamw) -> Recipe:
    """`clip_grad_norm_`, then the fused step."""
    scale = loss_scale(params)

    def inner(optimizer: Any, grads: list[Tensor]) -> None:
        if scale != 1:
            torch._foreach_mul_(grads, 1 / scale)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_NORM, foreach=True)
        optimizer.step()

    return _on_masters(params, build, inner)


def torch_best(params: list[Tensor]) -> Recipe:
    """The unscale, the clip and the skip all go in through the fused step's own arguments."""
    scale = loss_scale(params)

    def inner(optimizer: Any, grads: list[Tensor]) -> None:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))) / scale
        optimizer.grad_scale = scale * ((norm + 1e-6) / MAX_NORM).clamp(min=1)
        optimizer.found_inf = (~norm.isfinite()).float()
        optimizer.step()

    return _on_masters(params, _fused_adamw, inner)


def torch_compiled(params: list[Tensor]) -> Recipe:
    """The usual recipe under `torch.compile`, with the foreach AdamW, which the compiler can see into."""
    recipe = torch_usual(params, lambda masters: torch.optim.AdamW(masters, **SETTINGS, foreach=True))
    recipe.step()
    recipe.step = torch.compile(recipe.step)
    return recipe


def compiled(params: list[Tensor]) -> Recipe:
    """Our step's math under `torch.compile`, with fp32 moments and masters, and one call for each tensor."""
    optimizer, scale = torch.optim.Optimizer(params, {}), loss_scale(params)
    for param in params:
        state = {name: torch.zeros_like(param, dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = state | {"master": param.detach().float()}
    flat = [
        [t.view(-1) for t in (p.grad, *optimizer.state[p].values(), p.detach())[: 4 + (p.itemsize < 4)]]  # type: ignore[union-attr]
        for p in params
    ]
    (beta1, beta2), lr, count = SETTINGS["betas"], SETTINGS["lr"], torch.zeros((), device=params[0].device)

    @partial(torch.compile, dynamic=False, fullgraph=True)
    def sum_of_squares(grad: Tensor) -> Tensor:
        return grad.float().square().sum()

    @partial(torch.compile, dynamic=False, fullgraph=True)
    def update(numbers: Tensor, grad: Tensor, m: Tensor, v: Tensor, master: Tensor, *weight: Tensor) -> None:
        factor, step_size, rsqrt_correction2 = numbers.unbind()
        g = grad.float() * factor
        new_m, new_v = m * beta1 + g * (1 - beta1), v * beta2 + g * g * (1 - beta2)
        change = step_size * new_m / (new_v.sqrt() * rsqrt_correction2 + 1e-8)
        new = master * (1 - lr * SETTINGS["weight_decay"]) - change
        for target, value in zip((m, v, master, *weight), (new_m, new_v, new, new), strict=False):
            target.copy_(value)

    @torch._dynamo.config.patch(recompile_limit=64)  # one for each size
    def step() -> None:
        norm = torch.stack([sum_of_squares(tensors[0]) for tensors in flat]).sum().sqrt() / scale
        factor = (MAX_NORM / (norm + 1e-6)).clamp(max=1) / scale
        count.add_(1)
        numbers = torch.stack([factor, lr / (1 - beta1**count), (1 - beta2**count).rsqrt()])
        for tensors in flat:
            update(numbers, *tensors)

    return Recipe(step, optimizer, params)


def eight_bit(params: list[Tensor], library: str) -> Recipe:
    """`clip_grad_norm_`, then another library's 8-bit AdamW on the weights themselves, with no masters."""
    optimizer = import_module(library).AdamW8bit(params, **SETTINGS)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM * loss_scale(params), foreach=True)
        optimizer.step()

    return Recipe(step, optimizer, params)


def apex(params: list[Tensor]) -> Recipe:
    fused_adam = import_module("apex.optimizers").FusedAdam
    return torch_usual(params, lambda masters: fused_adam(masters, **SETTINGS))


def transformer_engine(params: list[Tensor]) -> Recipe:
    fused_adam = import_module("transformer_engine.pytorch.optimizers").FusedAdam
    dtype, scale = params[0].dtype, loss_scale(params)
    optimizer = fused_adam(
        params,
        **SETTINGS,
        master_weights=dtype != torch.float32,
        store_param_remainders=dtype == torch.bfloat16,
    )

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM * scale, foreach=True)
        optimizer.step()

    return Recipe(step, optimizer, params)


RECIPES: dict[str, Callable[[list[Tensor]], Recipe]] = {
    "ours": ours,
    "ours-bf16": partial(ours, dtype="bf16"),
    "ours-uint8": partial(ours, dtype="uint8"),
    "compiled": compiled,
    "torch-best": torch_best,
    "torch-usual": torch_usual,
    "torch-compiled": torch_compiled,
    "torchao-8bit": partial(eight_bit, library="torchao.optim"),
    "bitsandbytes-8bit": partial(eight_bit, library="bitsandbytes.optim"),
    "apex": apex,
    "transformer-engine": transformer_engine,
}
