"""Sums by label, and the moments of groups that are pooled."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_SHORT_ROW = 24  # below this, `index_add_` spends more on starting each row than on summing it


def sum_by_label(values: Tensor, labels: Tensor | np.ndarray, count: int) -> Tensor:
    """Sum `values`, (N, ...), by their `labels`, (N,) from 0 to count - 1, into (count, ...)."""
    index = torch.as_tensor(labels, device=values.device)
    totals = values.new_zeros(count, *values.shape[1:])
    # `index_add_` sums in no fixed order on a GPU, and `index_put_` on a CPU if in float32.
    if values.is_cuda or (values.dtype == torch.float64 and values[:1].numel() < _SHORT_ROW):
        return totals.index_put_((index,), values, accumulate=True)
    return totals.index_add_(0, index, values)


def pool_moments(
    sizes: Tensor, means: Tensor, spreads: Iterable[Tensor], labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the size, mean and spread of all the rows in the groups that share a label.

    Spreads are measured from the pooled mean, as raw second moments cancel far from the origin.

    Args:
        sizes: (N,) the rows in each group, all positive.
        means: (N, D).
        spreads: The groups' variances, (n, D), or covariances, (n, D, D), in consecutive pieces
            so that they need not all be in memory at once.
        labels: (N,) from 0 to K - 1, with no gaps.

    Returns:
        Sizes (K,), means (K, D), and spreads (K, D) or (K, D, D).
    """
    count = int(labels.max()) + 1
    totals = sum_by_label(sizes, labels, count)
    shares = (sizes / totals[labels])[:, None]
    centres = sum_by_label(shares * means, labels, count)
    pooled, end = means.new_zeros(()), 0
    for within in spreads:
        rows = slice(end, end := end + len(within))
        gap, share = means[rows] - centres[labels[rows]], shares[rows]
        if within.ndim == 2:
            weighted = share * (within + gap.square())
        else:
            weighted = share[:, None] * (within + gap[:, :, None] * gap[:, None, :])
        pooled = pooled + sum_by_label(weighted, labels[rows], count)
    return totals, centres, pooled
