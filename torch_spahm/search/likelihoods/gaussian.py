"""The Gaussian family as the matcher sees it: whitened, and with a noise scale for every copy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families import Family, Gaussian
from torch_spahm.families._columns import NEGLIGIBLE
from torch_spahm.families._covariance import Spread
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families.gaussian import formulas, given_columns, spread_of, uncorrelated
from torch_spahm.search.arrays import (
    Array,
    Floats,
    Indices,
    arange,
    as_tensor,
    chunk_rows,
    library,
    on_host,
    send,
    slices,
    take,
    working,
)
from torch_spahm.search.clients import Clients
from torch_spahm.search.likelihoods import gaussian_steps as steps
from torch_spahm.search.likelihoods.base import Likelihood, Pairs
from torch_spahm.search.likelihoods.factors import factor_price
from torch_spahm.search.likelihoods.gaussian_loops import Model
from torch_spahm.search.likelihoods.spread import Moments, SpreadFit
from torch_spahm.search.likelihoods.tails import (
    Freedoms,
    Tails,
    first_tails,
    fit_tails,
    log_normalizer,
)
from torch_spahm.search.sums import sum_rows

_ATOMS_PER_COLUMN = 10
_LEAST_VARIANCE = 1e-60  # as good as none, and the square of its reciprocal is finite
_MOST_IN_FLOAT32 = 1e6  # terms up to this size leave a ranking right to about 0.1 nats


@dataclass(frozen=True, eq=False)
class Table:
    """The atoms of consecutive clients.

    Attributes:
        atoms: (N, D), and a column of weights if they have them.
        origin: (D,) a point amid them, from which sums of squares do not cancel.
        sizes: (J,) all positive.
        typical_weight: The weight of the copy that a `Spread` describes.
    """

    atoms: Tensor
    origin: Tensor
    sizes: Indices
    typical_weight: float

    @cached_property
    def values(self) -> Array:
        """(N, D) from the origin."""
        return working(self.atoms[:, : len(self.origin)] - self.origin)

    @cached_property
    def variances(self) -> Array:
        """(N,) what the weights make of each atom's noise variance."""
        if self.atoms.shape[1] == len(self.origin):
            return working(self.atoms.new_ones(len(self.atoms)))
        return working(self.typical_weight / self.atoms[:, -1])


@dataclass(frozen=True, eq=False)
class GaussianLikelihood(Likelihood):
    """Statistics [1, c, w, w·y], for a whitened atom y whose noise has precision w.

    c holds all the terms of the log joint that involve no other atom.

    Attributes:
        family: What the user gave.
        fit: Fits `spread`, unless that is given.
        clients: The first few of the table's, which are all that the likelihood covers.
        was_plain: Whether `tails` only allow for newcomers, and earlier clients needed none.
    """

    family: Gaussian
    fit: SpreadFit | None
    table: Table
    spread: Spread
    clients: Clients
    tails: Tails
    was_plain: bool = False

    @classmethod
    def at(
        cls,
        family: Gaussian,
        start: CentredGaussian,
        fit: SpreadFit | None,
        atoms: Tensor,
        sizes: Indices,
        weight: float,
    ) -> Self:
        """Apply the values of `start` to the atoms, (N, D), of consecutive clients, (J,)."""
        table = Table(atoms, start.origin, sizes, weight)
        tails = first_tails(_freedoms(family), len(sizes), table.variances)
        return cls(family, fit, table, spread_of(family, start, weight), Clients(sizes), tails)

    @classmethod
    def given(cls, family: Gaussian, atoms: Tensor, sizes: Indices) -> Self:
        """Likewise for a family that has all its values."""
        plain = uncorrelated(family, atoms.shape[1] - family.weighted, atoms.device)
        return cls.at(family, plain, None, atoms, sizes, typical_weight(family, atoms))

    is_thread_safe = True

    @property
    def has_latents(self) -> bool:
        return not self.tails.is_plain

    def statistics(self) -> Array:
        return self._statistics(arange(self.clients.num_atoms, self.table.variances), None)

    def joining(self, pairs: Pairs) -> Array:
        if self.tails.freedom == math.inf:
            return self._statistics(pairs.rows, None)
        squares, _, shares = steps.misfits(*pairs, self._model)
        return self._statistics(pairs.rows, self._stretch(pairs.rows, squares, shares)[0])

    def gains(self, pairs: Pairs) -> Array:
        model, log = self._model, library(pairs.rows).log
        squares, logs, shares = steps.misfits(*pairs, model)
        if model.freedom < math.inf:
            stretches, widenings = self._stretch(pairs.rows, squares, shares)
            squares /= widenings
            logs += model.width * log(widenings) + model.freedom * (log(stretches) + 1 / stretches)
        return take(model.constants, pairs.rows) - (squares + logs) / 2

    def log_marginal(self, blocks: Array) -> Array:
        return steps.log_marginals(blocks, self._model)

    @cached_property
    def log_constant(self) -> float:
        ranks = np.array([self.spread.prior.rank, self.spread.noise.rank])
        prices = factor_price(self.spread.width, ranks, self.clients.num_atoms)
        return self.tails.client_log_prior - (float(prices.sum()) if self.fit else 0)

    def ranking(self, blocks: Array, bonus: Array) -> Callable[[Array], Array]:
        # For a copy of typical noise, the gain is linear in [y, y²].
        xp, width = library(blocks), len(self.table.origin)
        terms, squares = steps.predictions(blocks, self._model)
        constant = bonus + (xp.log(terms[:, width:]).sum(1) - squares) / 2
        if on_host(terms) and max(self._longest, squares.max()) < _MOST_IN_FLOAT32:
            terms, constant = terms.astype(np.float32), constant.astype(np.float32)
        terms = xp.column_stack([terms, constant])

        def rank(rows: Array) -> Array:
            # In memory, the host's selection wants blocks by atoms, and a device's the reverse.
            powers = steps.powers(rows, self._points, terms)
            return (terms @ powers.T).T if on_host(rows) else powers @ terms.T

        return rank

    @property
    def num_dimensions(self) -> int | None:
        return self.spread.width if on_host(self.table.variances) else None

    def positions(self, rows: Indices, blocks: Floats) -> tuple[Floats, Floats]:
        return self._points[rows], self._posterior(blocks)[0]

    def first(self, num_atoms: int) -> Self:
        count = int(np.searchsorted(self.table.sizes.cumsum(), num_atoms)) + 1
        tails = first_tails(_freedoms(self.family), count, self.table.variances)
        clients = Clients(self.table.sizes[:count])
        return replace(self, clients=clients, tails=tails, was_plain=self.tails.is_plain)

    def simpler(self) -> Self | None:
        if self.fit is None or self.clients.num_atoms >= _ATOMS_PER_COLUMN * self.spread.width:
            return None
        return replace(self, fit=self.fit.independent())

    def refit(self, statistics: Array, labels: Array, blocks: Array) -> tuple[Self, Array]:
        if self.was_plain and not self.tails.is_plain:
            tails = first_tails((math.inf, math.inf), len(self.clients), blocks)
            plain = self._with_tails(tails)
            statistics = plain.statistics()
            return plain.refit(statistics, labels, sum_rows(statistics, labels, len(blocks)))
        given, weights = _freedoms(self.family), statistics[:, 2]
        if given[0] is None:
            # The precisions' mean and the noise variance trade off, so each would only creep.
            mean = (weights * self._given_variances).mean()
            weights, blocks = weights / mean, blocks / mean
        fitted, blocks = self._with_spread(weights, labels, blocks)
        if given == (math.inf, math.inf):
            return fitted, fitted.statistics()

        centres, doubts = fitted._posterior(blocks)
        width, most = fitted.spread.width, fitted.spread.most_stretch
        squares = steps.distances(fitted._points, centres, labels) / self._given_variances
        counts = (width - weights * take(doubts.sum(1), labels)).clip(min=NEGLIGIBLE)
        tails, stretches = fit_tails(squares, counts, self.clients, width, most, given)
        fitted = fitted._with_tails(tails)
        if tails.is_plain and not self.tails.is_plain and len(blocks) < len(labels):
            # The spread was fitted to weights that have just been dropped.
            plain = sum_rows(fitted.statistics(), labels, len(blocks))
            fitted = fitted._with_spread(1 / self._given_variances, labels, plain)[0]
        rows = arange(len(labels), labels)
        return fitted, fitted._statistics(rows, stretches if tails.freedom < math.inf else None)

    def finish(
        self, statistics: Array, labels: Array, blocks: Array
    ) -> tuple[Family, Tensor, float]:
        final, table = self, self.table
        if self.fit is not None and self.fit.learns_noise:
            values, sums = (
                table.values[: len(labels)],
                self._with_sums(blocks, self._undone(blocks)),
            )
            moments = Moments.of(values, statistics[:, 2], labels, sums, whole=False)
            if spread := self.fit.noiseless(self.spread, moments):
                exact = first_tails((math.inf, math.inf), len(self.clients), blocks)
                final = replace(self, spread=spread, tails=exact)
                statistics = final.statistics()
                blocks = sum_rows(statistics, labels, len(blocks))
        freedoms = final.tails.freedom, final.tails.client_freedom
        family = filled_in(self.family, final.spread, freedoms, table.origin, table.typical_weight)
        # A copy counts for its precision. A lone atom shows too little of that to go by.
        precisions, is_alone = statistics[:, 2] * self._given_variances, blocks[labels, 0] == 1
        shares = library(labels).where(is_alone, 1, precisions)
        reported = self._report(
            family, labels, len(blocks), None if final.tails.is_plain else shares
        )
        return family, reported, float(final.log_marginal(blocks).sum()) + final.log_constant

    def adopt(self, blocks: Tensor) -> Array:
        moments = working(blocks)[:, self._moments] / self.table.typical_weight
        weights, totals = moments[:, :1], moments[:, 1 : 1 + len(self.table.origin)]
        totals = self.spread.whitening.apply(totals + weights * send(self.spread.offset, totals))
        return library(totals).hstack([weights, 0 * weights, weights, totals])

    def _report(self, family: Gaussian, labels: Array, count: int, shares: Array | None) -> Tensor:
        """Sum the atoms into `count` blocks of `family`, each atom counting for its share, (N,)."""
        atoms, totals = self.table.atoms[: len(labels)], 0
        maths = formulas(family, len(self.table.origin), atoms.device)
        size = max(chunk_rows(labels, atoms.shape[1]), count)
        for rows in slices(len(labels), size):
            own = working(maths.statistics(atoms[rows]))
            if shares is not None:
                own[:, self._moments] *= shares[rows, None]
            totals += sum_rows(own, labels[rows], count)
        return as_tensor(totals)

    @property
    def _moments(self) -> slice:
        """The 2D + 1 weights, sums and squares that end a `Gaussian`'s statistics."""
        return slice(-2 * len(self.table.origin) - 1, None)

    def _with_spread(self, weights: Array, labels: Array, blocks: Array) -> tuple[Self, Array]:
        """Fit `spread` to atoms of these precisions, (N,). Also whiten their blocks anew."""
        if self.fit is None:
            return self, blocks
        moments = Moments.of(self._points, weights, labels, blocks, self.fit.correlates)
        spread = self.fit.fit(self.spread, moments)
        sums = spread.whitening.apply(self._undone(blocks))
        return replace(self, spread=spread), self._with_sums(blocks, sums)

    def _undone(self, blocks: Array) -> Array:
        return self.spread.whitening.undo(blocks[:, 3:])

    @staticmethod
    def _with_sums(blocks: Array, sums: Array) -> Array:
        return library(blocks).hstack([blocks[:, :3], sums])

    def _with_tails(self, tails: Tails) -> Self:
        changed = replace(self, tails=tails, was_plain=False)
        vars(changed).update(_points=self._points, _prior=self._prior)  # to spare working them out
        return changed

    def _stretch(self, rows: Array, squares: Array, shares: Array) -> tuple[Array, Array]:
        return steps.stretch(squares, shares, take(self._model.most_stretches, rows), self._model)

    def _statistics(self, rows: Array, stretches: Array | None) -> Array:
        """Return the statistics, (n, S), of atoms, (n,), with these stretches, or else with 1."""
        model, log, columns = self._model, library(rows).log, len(self.table.origin)
        weights, terms = 1 / take(model.variances, rows), take(model.constants, rows)
        terms += columns / 2 * log(weights)
        if stretches is not None:
            # A stretch has its prior, and costs nothing in a constant column.
            weights /= stretches
            terms -= (
                (model.freedom + model.width) * log(stretches) + model.freedom / stretches
            ) / 2
        elif model.freedom < math.inf:
            terms -= model.freedom / 2
        return steps.statistics(rows, weights, terms, model.points)

    def _posterior(self, blocks: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of each block's global atom, both (L, D)."""
        precision, pull, *_ = self._prior
        doubts = 1 / (blocks[:, 2:3].clip(min=0) + precision)
        return (blocks[:, 3:] + pull) * doubts, doubts

    @property
    def _given_variances(self) -> Array:
        return self.table.variances[: self.clients.num_atoms]

    @cached_property
    def _points(self) -> Array:
        """(N, D) the whitened atoms."""
        return self.spread.whitening.apply(self.table.values[: self.clients.num_atoms])

    @cached_property
    def _longest(self) -> float:
        """The largest squared length of `_points`, on the host."""
        return np.einsum("nd,nd->n", self._points, self._points).max()

    @cached_property
    def _prior(self) -> tuple[Array, Array, float, float]:
        """The fields of `Model` from `precision` to `when_empty`."""
        whitening = self.spread.whitening
        precision = 1 / whitening.prior_variance.clip(min=_LEAST_VARIANCE)
        mean, logs = whitening.apply(self.spread.offset), float(np.log(precision).sum())
        sent = send(np.stack([precision, mean * precision]), self.table.variances)
        return sent[0], sent[1], math.exp(logs / len(mean)), float(mean**2 @ precision) - logs

    @cached_property
    def _model(self) -> Model:
        spread, tails, columns = self.spread, self.tails, len(self.table.origin)
        constant = spread.whitening.log_det - columns / 2 * math.log(2 * math.pi)
        if tails.freedom < math.inf:
            constant += float(log_normalizer(tails.freedom, spread.width))
        owners, log = self.clients.owners_beside(self._points), library(self._points).log
        # A stretch costs nothing in a constant column.
        constants = constant + (columns - spread.width) / 2 * log(tails.client_stretch)
        stretches = take(tails.client_stretch, owners)
        return Model(
            self._points,
            self._given_variances * stretches,
            spread.most_stretch / stretches,
            take(constants, owners),
            *self._prior,
            tails.freedom,
            spread.width,
        )


def typical_weight(family: Gaussian, atoms: Tensor) -> float:
    return float(atoms[:, -1].median()) if family.weighted else 1.0


def filled_in(
    family: Gaussian, spread: Spread, freedoms: tuple[float, float], origin: Tensor, weight: float
) -> Gaussian:
    """Fill in what `family` leaves unset, from a `spread` that is for a copy of this weight."""

    def tensor(values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=origin.device)

    prior, noise = spread.prior, spread.noise
    learned = (
        origin + tensor(spread.offset),
        tensor(prior.variance),
        tensor(noise.variance * weight),
    )
    given = given_columns(family, len(origin), origin.device)
    values = [new if old is None else old for old, new in zip(given, learned, strict=True)]
    own, client = _freedoms(family)
    return replace(
        family,
        mean=values[0],
        prior_variance=values[1],
        noise_variance=values[2],
        degrees_of_freedom=own or freedoms[0],
        client_degrees_of_freedom=client or freedoms[1],
        prior_loadings=tensor(prior.loadings) if prior.rank else None,
        noise_loadings=tensor(noise.loadings) if noise.rank else None,
    )


def _freedoms(family: Gaussian) -> Freedoms:
    unset = None if family.noise_variance is None else math.inf
    own, client = family.degrees_of_freedom, family.client_degrees_of_freedom
    return unset if own is None else float(own), unset if client is None else float(client)
