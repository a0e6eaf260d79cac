"""The Gaussian likelihood's work on atoms times columns.

Coordinates are whitened, and statistics are [1, c, w, w·y], as `GaussianLikelihood` describes.
"""

import torch
from torch import Tensor

from torch_spahm.search.arrays import chunk_rows, twin
from torch_spahm.search.likelihoods import gaussian_loops as loops
from torch_spahm.search.likelihoods.gaussian_loops import Model
from torch_spahm.search.sums import rows_or_zeros


@twin(loops.log_marginals)
def log_marginals(blocks: Tensor, model: Model) -> Tensor:
    """Return each block's term in the log joint: (L, S) to (L,)."""
    sure = blocks[:, 2:3].clamp(min=0) + model.precision
    fit = (blocks[:, 3:] + model.pull).square_().div_(sure).sub_(sure.log_()).sum(1)
    return blocks[:, 1] + (fit - model.when_empty) / 2


@twin(loops.misfits)
def misfits(
    rows: Tensor, hosts: Tensor, without: Tensor, blocks: Tensor, statistics: Tensor, model: Model
) -> tuple[Tensor, Tensor, Tensor]:
    """Compare the atoms of `Pairs` with what their hosts predict, at a stretch of 1.

    Returns:
        Three sums over the columns, each (P,): of the squared residual over the predictive
        variance, of that variance's log, and of the noise's share in it.
    """
    size, parts = chunk_rows(blocks, blocks.shape[1]), []
    for own, host, leaver in zip(
        *(each.split(size) for each in (rows, hosts, without)), strict=True
    ):
        sums = rows_or_zeros(blocks, host).sub_(rows_or_zeros(statistics, leaver))
        doubts = (sums[:, 2:3].clamp(min=0) + model.precision).reciprocal_()
        errors = (sums[:, 3:] + model.pull).mul_(doubts).sub_(model.points[own])
        noise = model.variances[own]
        sure = doubts.add_(noise[:, None]).reciprocal_()
        parts.append([errors.square_().mul_(sure).sum(1), -sure.log().sum(1), noise * sure.sum(1)])
    squares, logs, shares = map(torch.cat, zip(*parts, strict=True))
    return squares, logs, shares


@twin(loops.predictions)
def predictions(blocks: Tensor, model: Model) -> tuple[Tensor, Tensor]:
    """Describe what blocks, (L, S), predict of a copy of typical noise: mean m and precision p.

    Returns:
        [p·m, p], (L, 2D), and Σ p·m², (L,).
    """
    sure, totals = blocks[:, 2:3].clamp(min=0) + model.precision, blocks[:, 3:] + model.pull
    linear = totals / (sure + 1)
    return torch.hstack([linear, sure / (sure + 1)]), (linear * totals / sure).sum(1)


@twin(loops.powers)
def powers(rows: Tensor, points: Tensor, like: Tensor) -> Tensor:
    """Return [y, -y²/2, 1], (n, 2D + 1), for these rows, (n,), of the points, typed as `like`."""
    own = points[rows]
    return torch.hstack([own, own * own / -2, torch.ones_like(own[:, :1])]).to(like.dtype)


@twin(loops.stretch)
def stretch(squares: Tensor, shares: Tensor, most: Tensor, model: Model) -> tuple[Tensor, Tensor]:
    """Maximise gains over the stretch, by the fixed-point form of their derivative.

    Returns:
        The stretches, at most `most`, and the factors by which they widen the predictive variance,
        which are taken to be the same in all columns that vary. All arrays are (P,).
    """
    share = ((shares - (len(model.pull) - model.width)) / model.width).clamp_(0, 1)
    own = widening = torch.ones_like(share)
    for _ in range(loops.STRETCH_STEPS):
        ratio = own / widening
        pull = share * ratio
        own = (model.freedom + squares * pull * ratio) / (model.freedom + model.width * pull)
        own = own.minimum(most)
        widening = 1 + share * (own - 1)
    return own, widening


@twin(loops.statistics)
def statistics(rows: Tensor, weights: Tensor, terms: Tensor, points: Tensor) -> Tensor:
    """Return the statistics, (n, S), of atoms, (n,), given their w and c but for its -w·|y|²/2."""
    own = points[rows]
    constants = terms - weights * own.square().sum(1) / 2
    return torch.column_stack(
        [torch.ones_like(weights), constants, weights, weights[:, None] * own]
    )


@twin(loops.residuals)
def residuals(points: Tensor, centres: Tensor, labels: Tensor, scales: Tensor) -> Tensor:
    """Return the points, (N, D), less their labels' centres, (L, D), and times `scales`, (N,)."""
    return (points - centres[labels]).mul_(scales[:, None])


@twin(loops.scatter)
def scatter(points: Tensor, centres: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sums of squares, (D,), of such residuals, for `weights` (N,)."""
    return weights @ (points - centres[labels]).square_()


@twin(loops.distances)
def distances(points: Tensor, centres: Tensor, labels: Tensor) -> Tensor:
    """Return the squared distances, (N,), of points, (N, D), from their labels' centres, (L, D)."""
    return (points - centres[labels]).square_().sum(1)


@twin(loops.column_sums)
def column_sums(
    averages: Tensor, weights: Tensor, offset: Tensor, prior: Tensor, noise: Tensor, centre: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sum over blocks, with averages x, (L, D), and weights w, (L, 1), for a step of EM.

    Returns:
        With p = 1 / (prior + noise / w), each (D,): the mean m, which is `offset` unless `centre`
        is set, then Σ p, Σ p / w, Σ p²(x - m)² and Σ p²(x - m)² / w.
    """
    precisions = (prior + noise / weights).reciprocal_()
    sure = precisions.sum(0)
    mean = (averages * precisions).sum(0) / sure if centre else offset
    pulls = (averages - mean).mul_(precisions).square_()
    return mean, sure, (precisions / weights).sum(0), pulls.sum(0), (pulls / weights).sum(0)
