import numpy as np
import pytest
import torch

from torch_spahm._moments import pool_moments, sum_by_label


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_sums_by_label_take_any_shape_and_leave_unused_labels_at_zero(shape, device):
    values, labels = np.random.default_rng(0).normal(size=(6, *shape)), np.array([2, 0, 2, 2, 3, 0])
    expected = [values[labels == label].sum(0) for label in range(5)]
    for given in (labels, torch.from_numpy(labels)):
        sums = sum_by_label(torch.tensor(values, device=device), given, 5)
        np.testing.assert_allclose(sums.cpu(), expected)


@pytest.mark.parametrize("spread", [lambda x: x.var(0), lambda x: np.cov(x.T, bias=True)])
def test_pooled_moments_are_those_of_the_rows_together_even_far_from_zero(spread, device):
    random, labels = np.random.default_rng(0), [1, 0, 1, 1, 0]
    groups = [1e8 + size + random.normal(size=(size, 3)) for size in (4, 9, 1, 30, 2)]
    unions = [np.vstack([x for x, k in zip(groups, labels, strict=True) if k == n]) for n in (0, 1)]

    def moments(tables):
        parts = zip(*((float(len(x)), x.mean(0), spread(x)) for x in tables), strict=True)
        return [torch.tensor(np.array(part), device=device) for part in parts]

    sizes, means, spreads = moments(groups)
    pooled = pool_moments(sizes, means, spreads.split(2), torch.tensor(labels, device=device))
    for found, expected in zip(pooled, moments(unions), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
