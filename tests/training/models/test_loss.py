"""The chunked loss, against torch's cross-entropy of whole float64 logits."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.training.small import Layout, opened, small_config

ROWS, WIDTH, BATCH, LENGTH = 48, 4, 3, 10
CHUNK_BYTES = 800


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.nbytes = max(self.nbytes, result.nbytes if isinstance(result, torch.Tensor) else 0)
        return result


def compare(config, vocab_size, dtype, tolerance, compiled):
    generator, rank, ranks = torch.Generator().manual_seed(0), dist.get_rank(), dist.get_world_size()
    hidden = torch.randn(LENGTH, BATCH, WIDTH, generator=generator).to(dtype)
    weight = torch.randn(ROWS, WIDTH, generator=generator).to(dtype)
    labels = torch.randint(vocab_size, (BATCH, LENGTH), generator=generator)
    # Without the expected gradient, fp16 would round these tokens' gradients to zero.
    weights, expected_grad, grad = torch.randint(3, labels.shape, generator=generator) * 1e-8, 2e7, 6e7
    whole = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    logits = (whole[0] @ whole[1][:vocab_size].t()).permute(1, 2, 0)
    (expected := (F.cross_entropy(logits, labels, reduction="none") * weights).sum()).backward(
        torch.tensor(grad).double()
    )
    with opened(config):
        from nemo_optim.training.models import compat, loss

        own = [hidden.requires_grad_(), weight.chunk(ranks)[rank].clone().requires_grad_()]
        with patch.object(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True)):
            function, targets = (
                loss.ChunkedLoss(vocab_size, False, compiled),
                loss.Targets(labels, weights, expected_grad),
            )
        largest = LargestTensor()
        with (
            patch.dict(loss._CHUNK_BYTES, cpu=CHUNK_BYTES),
            patch.dict(loss._PIECE_LOGITS, cpu=100),
            patch.object(compat, "SLOW_ON_CPU", [torch.bfloat16]),
            patch.object(loss, "_CONVERTED_ROWS", 20),
        ):
            with torch.compiler.set_stance("force_eager"), largest:
                function(*own, targets)
            (result := function(*own, targets)).backward(torch.tensor(grad))
            with torch.no_grad():
                assert function(*own, targets) == result
                _, (_, summed) = function.compute(own[0].flatten(0, 1), own[1], targets, with_grads=True)
    assert summed.dtype == torch.float32
    # A 16-bit chunk fills the limit, so this also fails if one is converted to fp32 whole.
    assert largest.nbytes <= CHUNK_BYTES < BATCH * LENGTH * ROWS * dtype.itemsize / ranks
    assert result.item() == pytest.approx(expected.item(), rel=tolerance, abs=0)
    for tensor, oracle in zip(own, (whole[0].grad, whole[1].grad.chunk(ranks)[rank]), strict=True):
        torch.testing.assert_close(
            tensor.grad.double(), oracle, rtol=0, atol=tolerance * whole[1].grad.abs().max()
        )


@pytest.mark.parametrize(
    ("tensor", "vocab_size", "dtype", "tolerance", "compiled"),
    [
        (1, 45, torch.float32, 1e-6, False),
        (2, 45, torch.float32, 1e-6, True),
        pytest.param(2, 20, torch.float32, 1e-6, False, id="a rank with only padding"),
        (2, 48, torch.float16, 4e-3, False),
        pytest.param(1, 45, torch.float16, 4e-3, True, id="compiled in 16 bits, as on a GPU"),
        pytest.param(1, 45, torch.bfloat16, 4e-3, False, id="multiplied in fp32"),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients(ranks, tensor, vocab_size, dtype, tolerance, compiled):
    config = small_config(*Layout(tensor=tensor).overrides)
    ranks.run(tensor, compare, config, vocab_size, dtype, tolerance, compiled)
