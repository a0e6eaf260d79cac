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

from torch_spahm.search.arrays import (
    Array,
    Floats,
    Indices,
    fetch,
    full,
    library,
    on_host,
    send,
    total_by_label,
)
from torch_spahm.search.clients import Clients

_FIRST_FREEDOM = 4.0  # the usual choice for a robust fit
_FREEDOMS: Floats = np.exp2(np.arange(10.0))
_NUM_SAMPLES = 1024
_STEPS = 3

Freedoms = tuple[float | None, float | None]
"""Those of the copies and of the clients, with None for one to learn."""


@dataclass(frozen=True, eq=False)
class Tails:
    """The freedoms of the copies' and the clients' precisions. Infinity fixes those at 1.

    Attributes:
        client_stretch: (J,).
        client_log_prior: The clients' terms in the log joint.
    """

    freedom: float
    client_freedom: float
    client_stretch: Array
    client_log_prior: float = 0.0

    @property
    def is_plain(self) -> bool:
        return self.freedom == self.client_freedom == math.inf


def log_normalizer(freedom: float | Floats, num_values: int | Indices) -> Floats:
    """Return the part of a precision's term in the log joint that its stretch s does not affect.

    The rest, beside the likelihood at s, is -freedom · (log s + 1 / s) / 2.
    """
    half, shape = freedom / 2, (freedom + num_values) / 2
    return half * np.log(half) - gammaln(half) + gammaln(shape) + shape * (1 - np.log(shape))


def first_tails(given: Freedoms, num_clients: int, like: Array) -> Tails:
    """Return tails for clients that are yet to be placed: each copy stands in for its client."""
    freedom = min(each or _FIRST_FREEDOM for each in given)
    return Tails(freedom, math.inf, full(num_clients, 1, like))


def fit_tails(
    squares: Array, counts: Array, clients: Clients, width: int, most: float, given: Freedoms
) -> tuple[Tails, Array]:
    """Fit the precisions to residuals. Return the new `Tails` and each copy's own stretch, (N,).

    Args:
        squares: (N,) each copy's squared residual, in units of the unstretched noise.
        counts: (N,) the degrees of freedom of that residual: near `width` in a large block, and
            near 0 for an atom that is alone.
        most: The largest stretch allowed, of the client and the copy together.
    """
    owners, sample = clients.owners_beside(squares), slice(0, None, -(-len(counts) // _NUM_SAMPLES))
    sizes, repeats = np.unique(clients.sizes, return_counts=True)
    copy_priors = _Priors(given[0], np.array([width]), np.array([len(counts[sample])]), squares)
    client_priors = _Priors(given[1], width * sizes, repeats, squares)
    limit = full(1, most, squares)
    # The work is in 1 / ν, the heaviness, so that plain noise needs no branch on a device.
    heaviness, own = full(1, 0, squares), full(len(squares), 1, squares)
    for step in range(_STEPS):
        # The copies' stretches would absorb any change in their client's, so they are let move
        # with it. A copy then tells of its client as if it had this share of its freedom.
        telling = 1 / (1 + counts * heaviness)
        evidence = total_by_label(squares / own * telling, owners, len(clients))
        told = total_by_label(counts * telling, owners, len(clients))
        client_heaviness = client_priors.best(evidence, told, limit)
        client = _stretch(evidence, told, client_heaviness, limit)

        spread = client[owners]
        scaled, room = squares / spread, most / spread
        if step in (0, _STEPS - 1):  # this choice is the costly one, and seldom changes between
            heaviness = copy_priors.best(scaled[sample], counts[sample], room[sample])
        own = _stretch(scaled, counts, heaviness, room)
        if on_host(heaviness) and heaviness == 0:
            break  # further steps would repeat this one

    *learned, misfit = fetch(
        heaviness, client_heaviness, (library(client).log(client) + 1 / client).sum()
    )
    freedom, client_freedom = (
        known or (1 / each.item() if each else math.inf)
        for known, each in zip(given, learned, strict=True)
    )
    if client_freedom == math.inf:
        return Tails(freedom, client_freedom, client), own
    log_prior = (
        repeats @ log_normalizer(client_freedom, width * sizes) - client_freedom / 2 * misfit
    )
    return Tails(freedom, client_freedom, client, float(log_prior)), own


def _stretch(squares: Array, counts: Array, heaviness: Array, most: Array) -> Array:
    return library(squares).minimum((1 + heaviness * squares) / (1 + heaviness * counts), most)


class _Priors:
    """The gamma priors to choose from, for precisions that each scale `num_values`, (U,).

    Args:
        given: The degrees of freedom, if there is no choice.
        repeats: (U,) how many precisions there are of each kind.
    """

    def __init__(
        self, given: float | None, num_values: Indices, repeats: Indices, like: Array
    ) -> None:
        self._given = None if given is None else full(1, 1 / given, like)
        # Finite degrees of freedom have to pay Schwarz's price.
        price = math.log(repeats.sum() + 1) / 2
        constants = log_normalizer(_FREEDOMS[:, None], num_values) @ repeats - price
        self._freedoms, self._constants = send(np.stack([_FREEDOMS, constants]), like)

    def best(self, squares: Array, counts: Array, most: Array) -> Array:
        """Return the likeliest heaviness, (1,), for residuals such as `fit_tails` takes."""
        if self._given is not None:
            return self._given
        xp, freedoms = library(squares), self._freedoms[:, None]
        above, below = freedoms + squares, freedoms + counts
        stretches = xp.minimum(above / below, most)
        misfits = (above / stretches + below * xp.log(stretches)).sum(1) - squares.sum()
        rises = self._constants - misfits / 2
        best = rises.argmax().reshape(1)
        return (rises[best] > 0) / self._freedoms[best]
