"""Gamma-distributed precisions that scale the noise: one for each copy, one for each client.

A precision with the prior Gamma(ν/2, ν/2) makes Gaussian noise Student's t with ν degrees of
freedom. The log joint bounds the integral over it from below, by a gamma posterior whose shape
is fixed by the number of values that it scales. Only that posterior's mean is left to fit, and
a *stretch* is its reciprocal: the factor on the noise variance.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from torch_spahm.families._likelihood import Floats

_FIRST_FREEDOM = 4.0  # the usual choice for a robust fit
_FREEDOMS: Floats = np.exp2(np.arange(10.0))[:, None]
_NUM_SAMPLES = 1024
_STEPS = 3


@dataclass(frozen=True, eq=False)
class Tails:
    """The freedoms of the copies' and the clients' precisions, and the clients' stretches, (J,).

    Infinite freedom fixes those precisions at 1.
    """

    freedom: float
    client_freedom: float
    client_stretch: Floats

    @property
    def is_plain(self) -> bool:
        return self.freedom == self.client_freedom == math.inf

    def client_log_prior(self, num_values: np.ndarray) -> float:
        """Return the clients' terms in the log joint, given how many values each sent, (J,)."""
        if self.client_freedom == math.inf:
            return 0.0
        return float(log_prior(self.client_stretch, self.client_freedom, num_values).sum())


def log_prior(stretch: Floats, freedom: float | Floats, num_values: int | np.ndarray) -> Floats:
    """Return the terms that precisions add to the log joint, beside the likelihood at them."""
    return log_normalizer(freedom, num_values) - freedom / 2 * (np.log(stretch) + 1 / stretch)


def log_normalizer(freedom: float | Floats, num_values: int | np.ndarray) -> float | Floats:
    """Return the part of `log_prior` that the stretch does not affect."""
    if np.all(freedom == math.inf):
        return 0.0
    half, shape = freedom / 2, (freedom + num_values) / 2
    return half * np.log(half) - gammaln(half) + gammaln(shape) + shape * (1 - np.log(shape))


def first_tails(given: tuple[float | None, float | None], num_clients: int) -> Tails:
    """Return tails for clients that are yet to be placed: each copy stands in for its client."""
    return Tails(min(each or _FIRST_FREEDOM for each in given), math.inf, np.ones(num_clients))


def fit_tails(
    squares: Floats,
    counts: Floats,
    sizes: np.ndarray,
    width: int,
    most: float,
    given: tuple[float | None, float | None],
) -> tuple[Tails, Floats]:
    """Fit the precisions to residuals. Return the new `Tails` and each copy's own stretch, (N,).

    Args:
        squares: (N,) each copy's squared residual, in units of the unstretched noise.
        counts: (N,) the degrees of freedom of that residual: near `width` in a large block, and
            near 0 for an atom that is alone.
        sizes: (J,) the consecutive clients' sizes, all positive.
        most: The largest stretch allowed, of the client and the copy together.
        given: The freedoms of the copies and of the clients, or None for one to learn.
    """
    starts, sample = sizes.cumsum() - sizes, slice(None, None, -(-len(squares) // _NUM_SAMPLES))
    freedom, own = math.inf, np.ones(len(squares))
    for _ in range(_STEPS):
        # The copies' stretches would absorb any change in their client's, so they are let move
        # with it. A copy then tells of its client as if it had this many degrees of freedom.
        telling = counts / (1 + counts / freedom)
        evidence = np.add.reduceat(squares / own * telling / counts, starts)
        summary = evidence, np.add.reduceat(telling, starts)
        client_freedom = given[1] or _best_freedom(*summary, width * sizes, most)
        client = _stretch(*summary, client_freedom, most)

        spread = client.repeat(sizes)
        scaled, room = squares / spread, most / spread
        freedom = given[0] or _best_freedom(scaled[sample], counts[sample], width, room[sample])
        own = _stretch(scaled, counts, freedom, room)
        if freedom == math.inf:
            break
    return Tails(freedom, client_freedom, client), own


def _stretch(
    squares: Floats, counts: Floats, freedom: float | Floats, most: float | Floats
) -> Floats:
    if np.all(freedom == math.inf):
        return np.ones_like(squares)
    return np.minimum((freedom + squares) / (freedom + counts), most)


def _best_freedom(
    squares: Floats, counts: Floats, num_values: int | np.ndarray, most: float | Floats
) -> float:
    """Return the likeliest degrees of freedom. Finite ones have to pay Schwarz's price."""
    stretches = _stretch(squares, counts, _FREEDOMS, most)
    misfit = squares / stretches + counts * np.log(stretches) - squares
    rises = (log_prior(stretches, _FREEDOMS, num_values) - misfit / 2).sum(1)
    pays = rises.max() > math.log(len(squares) + 1) / 2
    return float(_FREEDOMS[rises.argmax(), 0]) if pays else math.inf
