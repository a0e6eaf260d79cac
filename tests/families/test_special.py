import numpy as np
import pytest
import torch
from scipy import special
from scipy.stats import invwishart

from torch_spahm.families._special import (
    log_bessel_over_power,
    log_rising_factorials,
    log_wishart_normalizer,
)


@pytest.mark.parametrize("order", [0, 0.5, 4, 24, 49.5, 50, 70])
def test_bessel_and_its_slope_equal_scipys(order):
    x = np.r_[np.logspace(-1, 8, 60), 49.99, 50.01]
    squared = torch.tensor(x**2, requires_grad=True)
    value = log_bessel_over_power(order, squared)
    expected = np.log(special.ive(order, x)) + x - order * np.log(x)
    np.testing.assert_allclose(value.detach(), expected, rtol=1e-13, atol=1e-8)
    ratio = special.ive(order + 1, x) / special.ive(order, x)
    np.testing.assert_allclose(torch.autograd.grad(value.sum(), squared)[0], ratio / x / 2, 1e-7)


@pytest.mark.parametrize("order", [0, 3, 2000])
def test_bessel_at_zero_where_scipy_underflows(order):
    value = log_bessel_over_power(order, torch.zeros(1, dtype=torch.float64)).item()
    assert value == pytest.approx(-order * np.log(2) - special.gammaln(order + 1), abs=1e-8)


def test_rising_factorials_over_several_chunks():
    rng = np.random.default_rng(0)
    bases, counts = rng.gamma(1, 1, (3, 40, 200)), rng.choice([0, 0.3, 1, 2, 90], (3, 9, 200))
    expected = special.gammaln(bases[:, None] + counts[:, :, None]) - special.gammaln(
        bases[:, None]
    )
    found = log_rising_factorials(torch.tensor(bases), torch.tensor(counts))
    np.testing.assert_allclose(found, expected.sum(-1), rtol=1e-11)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_the_wishart_normalizer_is_scipys(convert):
    freedom, scale = np.array([2.5, 7.0, 300.0]), np.diag([0.5, 2.0, 9.0]) + 0.3
    # At Σ = I the log density is -tr(Ψ) / 2 less the whole log normaliser.
    whole = [-invwishart(nu, scale).logpdf(np.eye(3)) - scale.trace() / 2 for nu in freedom]
    found = log_wishart_normalizer(convert(freedom), convert(np.linalg.slogdet(scale)[1] / 2), 3)
    np.testing.assert_allclose(found, whole - 1.5 * freedom * np.log(2) - 1.5 * np.log(np.pi))
