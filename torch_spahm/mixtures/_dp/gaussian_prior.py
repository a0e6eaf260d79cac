"""The default family: full-covariance Gaussians, under a prior that learns the clusters' size."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_spahm.families import Family, NormalInverseWishart
from torch_spahm.families._columns import Columns
from torch_spahm.search.likelihoods.plain import Learner

_FIRST_SHARE = 0.1
_LEAST_SHARE = 1e-9
_MOST_PRECISION = 0.02
_MAX_STEPS = 20
_TOLERANCE = 1e-4


class GaussianPriorLearner(Learner):
    """EM for a diagonal scale and the mean's precision, for the rows `x`, (N, D).

    The family's own learner would free the degrees of freedom too. Many small clusters then teach
    the prior to expect small clusters, and the search ends wherever it happened to start.
    """

    def __init__(self, x: Tensor) -> None:
        columns, freedom = Columns.of(x), 2 * x.shape[1] + 2
        # Ties in a rounded column are no sign that clusters are narrower than the rounding.
        gaps = x.sort(0).values.diff(dim=0, prepend=x.amin(0, keepdim=True))
        rounding = torch.where(gaps > 0, gaps, torch.inf).amin(0).square() / 12
        least = torch.where(columns.varies, rounding.nan_to_num(posinf=0), 0)
        self._least_scale = freedom * least.maximum(_LEAST_SHARE * columns.variance)
        start = NormalInverseWishart(
            mean=columns.mean,
            mean_precision=x.new_tensor(_MOST_PRECISION),
            degrees_of_freedom=x.new_tensor(freedom),
            scale=self._least_scale.maximum(_FIRST_SHARE * freedom * columns.variance),
        )
        super().__init__([start])

    def fit(self, family: Family, blocks: Tensor) -> Family:
        assert isinstance(family, NormalInverseWishart)
        for _ in range(_MAX_STEPS):
            mean, precision, freedom, scale = family.posterior(blocks)
            expected = freedom[:, None, None] * torch.linalg.inv(scale)  # of Σ⁻¹
            offset = mean - family.mean
            distance = torch.einsum("ki,kij,kj->k", offset, expected, offset)
            width = mean.shape[1]
            fitted = family.degrees_of_freedom / expected.diagonal(dim1=1, dim2=2).mean(0)
            # Left free, one cluster at the centre would teach the prior that all lie there.
            new_precision = (width / (width / precision + distance).mean()).clamp(
                max=_MOST_PRECISION
            )
            before = torch.cat([family.scale, family.mean_precision[None]])
            family = replace(
                family, scale=fitted.maximum(self._least_scale), mean_precision=new_precision
            )
            after = torch.cat([family.scale, family.mean_precision[None]])
            if (after / before - 1).abs().max() < _TOLERANCE:
                break
        return family
