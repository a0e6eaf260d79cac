"""EM for the Gaussian family's hyperparameters, above floors set by the data's own scales."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torch_spahm.families import _scales
from torch_spahm.families._gaussian_maths import CentredGaussian, moments
from torch_spahm.families.base import Family, Learner

_MAX_STEPS = 8
_TOLERANCE = 1e-3
_PRIOR_FLOOR = 0.05


class GaussianLearner(Learner):
    """Learns whichever of the mean and the two variances, each (D,), is None.

    Floors, unlike a prior, leave the log joint as the one objective that every step raises.
    """

    def __init__(
        self,
        atoms: Tensor,
        owners: Tensor,
        mean: Tensor | None,
        prior_variance: Tensor | None,
        noise_variance: Tensor | None,
        publish: Callable[..., Family],
    ) -> None:
        self._publish = publish
        self._learns_mean = mean is None
        self._learns_prior = prior_variance is None
        self._learns_noise = noise_variance is None

        columns = _scales.Columns.of(atoms)
        self._variance = variance = columns.variance
        if noise_variance is None:
            guesses, self._noise_floor = _scales.noise_scales(atoms, owners, columns)
        else:
            guesses = [noise_variance]
            variance = torch.where(columns.varies, variance, noise_variance)
        # Without any spread among the global atoms, a constant column is no evidence for a match.
        self._prior_floor = variance * torch.where(columns.varies, _PRIOR_FLOOR, _scales.NEGLIGIBLE)
        if prior_variance is None:
            prior_variance = torch.where(columns.varies, variance, self._prior_floor)
        offset = torch.zeros_like(variance) if mean is None else mean - columns.mean
        super().__init__(
            [CentredGaussian(columns.mean, offset, prior_variance, noise) for noise in guesses],
            num_noise_parameters=int(columns.varies.sum()) * self._learns_noise,
        )

    def fit(self, family: Family, blocks: Tensor) -> Family:
        """Iterate the EM updates, each solved for the variance that stands on both of its sides.

        That form (MacKay's) has EM's fixed points, but takes a few steps where EM, slowed by
        every unmatched atom, takes hundreds.
        """
        assert isinstance(family, CentredGaussian)
        count, average, scatter = moments(blocks)
        within, repeats = scatter.sum(0), count.sum() - len(count)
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
                noise = (squares / freedom).maximum(self._noise_floor)
            if self._learns_prior:
                prior = (prior * pull.sum(0) / total_precision).maximum(self._prior_floor)
            if (torch.cat([prior, noise]) / before).sub_(1).abs_().max() < _TOLERANCE:
                break
        return CentredGaussian(family.origin, offset, prior, noise)

    def finish(self, family: Family, blocks: Tensor) -> Family:
        assert isinstance(family, CentredGaussian)
        count, average, scatter = moments(blocks)
        negligible = _scales.NEGLIGIBLE * self._variance
        if self._learns_noise and (scatter.sum(0) <= negligible * count.sum()).all():
            # No two copies differ, so there is no noise, and no reason to shrink an estimate.
            noise = torch.where(average.any(0), negligible, family.noise_variance)
            family = replace(family, noise_variance=noise)
            if self._learns_prior:
                prior = (average - family.offset).square().mean(0).maximum(self._prior_floor)
                family = replace(family, prior_variance=prior)
        return self._publish(
            mean=family.origin + family.offset,
            prior_variance=family.prior_variance,
            noise_variance=family.noise_variance,
        )
