"""Small matrix helpers. All of them broadcast over leading dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def eye_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[..., None])[..., 0]


def block_diagonal(blocks: Sequence[Tensor]) -> Tensor:
    by_batch = zip(*(block.reshape(-1, *block.shape[-2:]) for block in blocks), strict=True)
    joined = torch.stack([torch.block_diag(*each) for each in by_batch])
    return joined.reshape(*blocks[0].shape[:-2], *joined.shape[-2:])


def solve_lower(lower: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, right, upper=False)


def cholesky(matrix: Tensor, jitter: Tensor | float = 0.0) -> Tensor:
    """Factor `matrix` + jitter·I, adding more only if rounding has made it indefinite."""
    jitter = torch.as_tensor(jitter, dtype=matrix.dtype, device=matrix.device)
    size = diagonal(matrix).detach().mean(-1)
    for extra in (0.0, 1e-12, 1e-10, 1e-8, 1e-6):
        added = (jitter + extra * size)[..., None, None] * eye_like(matrix)
        lower, failed = torch.linalg.cholesky_ex(matrix + added)
        if not failed.any():
            return lower
    return torch.linalg.cholesky(matrix)  # raises, and names the failing minor


def root_of_inverse(precision: Tensor) -> Tensor:
    """Return the lower Cholesky factor of precision⁻¹, without forming the inverse."""
    upper = cholesky(precision.flip(-2, -1)).flip(-2, -1)
    return solve_lower(upper.mT, eye_like(upper))


def pack_lower(matrix: Tensor) -> Tensor:
    """Keep the lower triangle, (..., M, M) to (..., M(M+1)/2), which halves the bytes sent."""
    rows, columns = torch.tril_indices(*matrix.shape[-2:], device=matrix.device)
    return matrix[..., rows, columns]


def unpack_lower(packed: Tensor) -> Tensor:
    size = math.isqrt(2 * packed.shape[-1])
    rows, columns = torch.tril_indices(size, size, device=packed.device)
    matrix = packed.new_zeros(*packed.shape[:-1], size, size)
    matrix[..., rows, columns] = packed
    return matrix


def unpack_symmetric(packed: Tensor) -> Tensor:
    lower = unpack_lower(packed)
    return lower + lower.tril(-1).mT


def packed_size(size: int) -> int:
    return size * (size + 1) // 2
