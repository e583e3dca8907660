"""The trainer's model in plain PyTorch, as a yardstick: autocast, fused AdamW, and no `torch.compile`."""

import math
import time
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scripts.recipes import MAX_NORM, SETTINGS


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        parts = [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(hidden).chunk(3, 2)]
        attended = F.scaled_dot_product_attention(*parts, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class PlainGPT(nn.Module):
    def __init__(self, shape: Mapping[str, int], vocab_size: int) -> None:
        super().__init__()
        width = shape["hidden_size"]
        self.tokens = nn.Parameter(torch.randn(vocab_size, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(shape["seq_length"], width) * 0.02)
        layers = [_Layer(width, shape["num_attention_heads"]) for _ in range(shape["num_layers"])]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(width))

    def forward(self, samples: Tensor) -> Tensor:
        """The mean loss of predicting each next token."""
        hidden = self.layers(F.embedding(samples[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(F.linear(hidden, self.tokens).flatten(0, 1), samples[:, 1:].flatten())


def train_plainly(
    model: PlainGPT, shape: Mapping[str, int], dtype: torch.dtype, device: str
) -> Iterator[float]:
    """Train on random tokens without end. Yields each step's tokens per second."""
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    batch, length = shape["global_batch_size"], shape["seq_length"]
    while True:
        start, losses = time.perf_counter(), []
        optimizer.zero_grad()
        tokens = torch.randint(len(model.tokens), (batch, length + 1)).to(device)
        micro_batches = tokens.split(shape["micro_batch_size"])
        for samples in micro_batches:
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                loss = model(samples) / len(micro_batches)
            scaler.scale(loss).backward()
            losses.append(loss.detach())
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        if not math.isfinite(total := float(sum(losses))):  # waits for the device
            raise FloatingPointError(f"the plain loop's loss is {total}")
        yield batch * length / (time.perf_counter() - start)
