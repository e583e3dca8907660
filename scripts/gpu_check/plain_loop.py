"""The trainer's model in plain PyTorch, as a yardstick: autocast, fused AdamW, and no `torch.compile`."""

import math
import time
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scripts.gpu_check.context import require
from scripts.recipes import MAX_NORM, SETTINGS

VOCABULARY = 256
"""That of the trainer's default tokenizer, which has a token for each byte."""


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
    def __init__(self, shape: Mapping[str, int]) -> None:
        super().__init__()
        width = shape["hidden_size"]
        self.tokens = nn.Parameter(torch.randn(VOCABULARY, width) * 0.02)
        self.positions = nn.Parameter(torch.randn(shape["seq_length"], width) * 0.02)
        layers = [_Layer(width, shape["num_attention_heads"]) for _ in range(shape["num_layers"])]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(width))

    def forward(self, samples: Tensor) -> Tensor:
        """The mean loss of predicting each next token."""
        hidden = self.layers(F.embedding(samples[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy(F.linear(hidden, self.tokens).flatten(0, 1), samples[:, 1:].flatten())


def train_plainly(model: PlainGPT, shape: Mapping[str, int], dtype: torch.dtype, steps: int) -> list[float]:
    """Train on random tokens, and return each step's tokens per second, measured as the trainer does."""
    model.to("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), **SETTINGS, fused=True)
    scaler = torch.amp.GradScaler("cuda", enabled=dtype == torch.float16)
    batch, length, speeds = shape["global_batch_size"], shape["seq_length"], []
    for _ in range(steps):
        start, losses = time.perf_counter(), []
        optimizer.zero_grad()
        micro_batches = torch.randint(VOCABULARY, (batch, length + 1)).cuda().split(shape["micro_batch_size"])
        for samples in micro_batches:
            with torch.autocast("cuda", dtype):
                loss = model(samples) / len(micro_batches)
            scaler.scale(loss).backward()
            losses.append(loss.detach())
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        total = float(sum(losses))  # waits for the device
        speeds.append(batch * length / (time.perf_counter() - start))
        require(math.isfinite(total), f"the plain loop's loss is {total}")
    return speeds
