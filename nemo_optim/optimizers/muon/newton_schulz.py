"""Orthogonalizes a batch of matrices with Muon's Newton-Schulz iteration."""

from collections.abc import Sequence

import torch
from torch import Tensor

_LEAST_EPS = 1e-15
"""A smaller norm may have lost its squares to underflow. Dividing by it would make the iteration diverge."""
_STEPS_PER_GRAM = 3
"""Three steps from one Gram matrix double fp32's error. Five would multiply it by up to 40."""


def orthogonalize(matrices: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Move all singular values of each matrix toward 1, in the dtype of the batch, which is overwritten.

    A step turns X into (a + b A + c A A) X, where A is the Gram matrix X X^T. A tall X takes the same
    polynomial of X^T X from the right, which is cheaper and needs no transposed copy.
    """
    # By rows first, since a CPU adds up a long norm one term at a time, and loses the later ones.
    rows = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=max(eps, _LEAST_EPS))
    x = matrices.div_(norms.to(matrices.dtype))  # With two dtypes, a CPU would make fp32 copies.
    short, long = sorted(x.shape[1:])
    # Each step that shares a Gram matrix saves 2 products with the long side, and adds 3 with the short one.
    shares = 2 * long > 3 * short and _multiplies_in_full_fp32(x)
    stride = _STEPS_PER_GRAM if shares else 1
    x = x.squeeze(0)  # In a batch of one, a CPU's bf16 product would first copy its transposed operand.
    for done in range(0, steps, stride):
        x = _iterate(x, coefficients, min(stride, steps - done))
    return x.view(matrices.shape)


def _multiplies_in_full_fp32(x: Tensor) -> bool:
    """Whether products surely keep all of fp32's bits. torch can be told to use TF32 or bf16 in them."""
    precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return x.is_cpu and x.dtype == torch.float32 and precision in ("none", "ieee")


def _iterate(x: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    """Take some steps from one Gram matrix. After a step by the polynomial P, the next one is P A P."""
    (a, b, c), tall = coefficients, x.size(-2) > x.size(-1)
    add_product = torch.addmm if x.dim() == 2 else torch.baddbmm
    gram = x.mT @ x if tall else x @ x.mT
    factor = add_product(gram, gram, gram, beta=b, alpha=c)
    if steps == 1:  # Adding `a` to the diagonal would round its other terms away in bf16.
        return add_product(x, x, factor, beta=a) if tall else add_product(x, factor, x, beta=a)
    factor.diagonal(dim1=-2, dim2=-1).add_(a)
    product = factor
    for _ in range(steps - 1):
        gram = factor @ gram @ factor.mT
        factor = add_product(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=-2, dim2=-1).add_(a)
        product = factor @ product
    return x @ product.mT if tall else product @ x
