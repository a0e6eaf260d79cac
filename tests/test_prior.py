import numpy as np
import pytest
from scipy.optimize import minimize

from tests import oracles
from torch_spahm import BetaBernoulli, InputError
from torch_spahm.prior import BlockPrior

HELD = np.random.default_rng(0).random((12, 30)) < np.linspace(0.05, 0.7, 30)
ASSIGNMENTS = [np.flatnonzero(row) for row in HELD]
COUNTS = HELD.sum(0)[HELD.any(0)]


@pytest.mark.parametrize(
    "given", [BetaBernoulli(), BetaBernoulli(mass=5), BetaBernoulli(concentration=0.3)]
)
def test_fit_maximises_the_buffet_probability(given):
    def values(logs):
        return given.concentration or np.exp(logs[0]), given.mass or np.exp(logs[1])

    best = minimize(lambda logs: -oracles.buffet_log_prior(ASSIGNMENTS, *values(logs)), [0, 2])
    fitted = BlockPrior.fit(given, COUNTS, len(HELD))
    assert (fitted.concentration, fitted.mass) == pytest.approx(values(best.x), rel=1e-3)


def test_gains_are_the_odds_of_joining_and_the_rate_of_opening():
    prior, sizes = BlockPrior.tabulate(1.5, 4.0, 6), np.arange(1, 6)
    assert np.exp(prior.gains) == pytest.approx([1.5 * 4 / 6.5, *(sizes / (6.5 - sizes)), 0])


@pytest.mark.parametrize("name", ["concentration", "mass"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "1"])
def test_impossible_values_are_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        BetaBernoulli(**{name: value})
