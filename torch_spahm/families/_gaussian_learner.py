"""EM for the Gaussian family's hyperparameters, above floors set by the data's own scales."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from torch_spahm.families import _scales
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families._gaussian_weighted import WeightedGaussian
from torch_spahm.families._tails import noise_factor
from torch_spahm.families.base import Family, Learner

_MAX_STEPS = 8
_TOLERANCE = 1e-3
_PRIOR_FLOOR = 0.05


class GaussianLearner(Learner):
    """Learns whichever of the mean and the two variances, each (D,), is None.

    Floors, unlike a prior, leave the log joint as the one objective that a climb raises.
    """

    may_use_autograd = False

    def __init__(
        self,
        atoms: Tensor,
        owners: Tensor,
        mean: Tensor | None,
        prior_variance: Tensor | None,
        noise_variance: Tensor | None,
        publish: Callable[..., Family],
        isotropic: bool,
        weights: Tensor | None,
    ) -> None:
        self._isotropic = isotropic
        self._weight = weight = 1.0 if weights is None else float(weights.median())
        self._publish = publish
        self._learns_mean = mean is None
        self._learns_prior = prior_variance is None
        self._learns_noise = noise_variance is None

        columns = _scales.Columns.of(atoms)
        if isotropic:
            columns = _pooled(columns)
        self._variance = variance = columns.variance
        if noise_variance is None:
            guesses, floor = _scales.noise_scales(atoms, owners, columns)
            guesses, self._noise_floor = [weight * guess for guess in guesses], weight * floor
        else:
            guesses = [noise_variance]
            variance = torch.where(columns.varies, variance, noise_variance / weight)
        # Without any spread among the global atoms, a constant column is no evidence for a match.
        self._prior_floor = variance * torch.where(columns.varies, _PRIOR_FLOOR, _scales.NEGLIGIBLE)
        if prior_variance is None:
            prior_variance = torch.where(columns.varies, variance, self._prior_floor)
        offset = torch.zeros_like(variance) if mean is None else mean - columns.mean
        kind = CentredGaussian if weights is None else WeightedGaussian
        super().__init__(
            [kind(columns.mean, offset, prior_variance, noise) for noise in guesses],
            num_noise_parameters=(1 if isotropic else int(columns.varies.sum()))
            * self._learns_noise,
        )

    def fit(self, family: Family, blocks: Tensor) -> Family:
        """Iterate the EM updates, each solved for the variance that stands on both of its sides.

        That form (MacKay's) has EM's fixed points, but takes a few steps where EM, slowed by
        every unmatched atom, takes hundreds.
        """
        assert isinstance(family, CentredGaussian)
        count, average, scatter = family.moments(blocks)
        within, repeats, pool = scatter.sum(0), blocks[:, 0].sum() - len(count), self._pool
        offset, prior, noise = family.offset, family.prior_variance, family.noise_variance
        for _ in range(_MAX_STEPS):
            before = torch.cat([prior, noise])
            noise_of_average = noise / count
            precision = (prior + noise_of_average).reciprocal_()
            total_precision = precision.sum(0)
            if self._learns_mean:
                offset = (average * precision).sum(0) / total_precision
            pull = (average - offset).mul_(precision).square_()
            if self._learns_noise:
                squares = within + noise * (pull * noise_of_average).sum(0)
                freedom = repeats + (precision * noise_of_average).sum(0)
                noise = (pool(squares) / pool(freedom)).maximum(self._noise_floor)
            if self._learns_prior:
                prior = prior * pool(pull.sum(0)) / pool(total_precision)
                prior = prior.maximum(self._prior_floor)
            if (torch.cat([prior, noise]) / before).sub_(1).abs_().max() < _TOLERANCE:
                break
        return type(family)(family.origin, offset, prior, noise)

    def widened(
        self, family: Family, statistics: Tensor, blocks: Tensor, labels: Tensor
    ) -> Learner | None:
        assert isinstance(family, CentredGaussian)
        if not self._learns_noise:
            return None
        if (factor := noise_factor(family, statistics, blocks, labels)) == 1:
            return None
        wider = copy(self)
        wider._noise_floor = self._noise_floor.maximum(factor * family.noise_variance)
        wider.starts = [replace(family, noise_variance=wider._noise_floor)]
        return wider

    def finish(self, family: Family, blocks: Tensor) -> Family:
        assert isinstance(family, CentredGaussian)
        count, average, scatter = family.moments(blocks)
        negligible = _scales.NEGLIGIBLE * self._variance
        if self._learns_noise and (scatter.sum(0) <= negligible * count.sum()).all():
            # No two copies differ, so there is no noise, and no reason to shrink an estimate.
            noise = torch.where(average.any(0), negligible * self._weight, family.noise_variance)
            noise = self._pool(noise, torch.amin)
            family = replace(family, noise_variance=noise)
            if self._learns_prior:
                prior = self._pool((average - family.offset).square().mean(0))
                family = replace(family, prior_variance=prior.maximum(self._prior_floor))
        return self._publish(
            mean=family.origin + family.offset,
            prior_variance=family.prior_variance,
            noise_variance=family.noise_variance,
        )

    def _pool(self, values: Tensor, reduce: Callable[[Tensor], Tensor] = torch.mean) -> Tensor:
        """Give all columns, (D,), the same value if the variances are isotropic."""
        return reduce(values).expand_as(values) if self._isotropic else values


def _pooled(columns: _scales.Columns) -> _scales.Columns:
    """Treat the columns as one: all have the average variance, and none is constant or spiky."""
    ones = torch.ones_like(columns.variance)
    variance = (columns.variance * columns.varies).mean() * ones
    return replace(columns, variance=variance, kurtosis=3 * ones, varies=ones.bool())
