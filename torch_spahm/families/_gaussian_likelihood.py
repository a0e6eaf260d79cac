"""The Gaussian family as the matcher sees it: whitened, and with a noise scale for every copy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families import _gaussian_kernels as kernels
from torch_spahm.families._covariance import Spread, factor_price
from torch_spahm.families._likelihood import Floats, Indices, Likelihood
from torch_spahm.families._scales import NEGLIGIBLE
from torch_spahm.families._tails import Tails, first_tails, fit_tails, log_normalizer
from torch_spahm.families.base import Family

if TYPE_CHECKING:
    from torch_spahm.families._gaussian_learner import GaussianLearner
    from torch_spahm.families.gaussian import Gaussian

_ATOMS_PER_COLUMN = 10
_LEAST_VARIANCE = 1e-60  # as good as none, and the square of its reciprocal is finite


@dataclass(frozen=True, eq=False)
class Table:
    """The atoms of consecutive clients.

    Attributes:
        atoms: (N, D), and a column of weights if they have them, on the working device.
        origin: (D,) a point amid them, from which sums of squares do not cancel, likewise.
        sizes: (J,) all positive.
        typical_weight: The weight of the copy that a `Spread` describes.
    """

    atoms: Tensor
    origin: Tensor
    sizes: Indices
    typical_weight: float

    def centred(self, rows: Tensor | slice) -> Tensor:
        return self.atoms[rows, : len(self.origin)] - self.origin

    @cached_property
    def values(self) -> Floats:
        """(N, D) from the origin, on the host."""
        return self.centred(slice(None)).cpu().numpy()

    @cached_property
    def variances(self) -> Floats:
        """(N,) what the weights make of each atom's noise variance."""
        if self.atoms.shape[1] == len(self.origin):
            return np.ones(len(self.atoms))
        return self.typical_weight / self.atoms[:, -1].cpu().numpy()


@dataclass(frozen=True, eq=False)
class GaussianLikelihood(Likelihood):
    """Statistics [1, c, w, w·y], for a whitened atom y whose noise has precision w.

    c holds all the terms of the log joint that involve no other atom. Only `ranking`, whose work is
    atoms times blocks, runs on the working device. The statistics are on the host.

    Attributes:
        family: What the user gave.
        learner: Fits `spread`, unless that is given.
        tails: It covers the first few of the table's clients, and so does the likelihood.
    """

    family: "Gaussian"
    learner: "GaussianLearner | None"
    table: Table
    spread: Spread
    tails: Tails

    @classmethod
    def of(
        cls, family: "Gaussian", learner: "GaussianLearner | None", table: Table, spread: Spread
    ) -> Self:
        return cls(family, learner, table, spread, first_tails(family._freedoms, len(table.sizes)))

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def working_device(self) -> torch.device:
        return self.table.atoms.device

    def statistics(self) -> Tensor:
        return self._statistics(self._rows, np.ones(len(self._rows)))

    def joining(self, rows: Indices, hosts: Tensor) -> Tensor:
        if self.tails.freedom == math.inf:
            return self._statistics(rows, np.ones(len(rows)))
        sums, pairs = _array(hosts), np.arange(len(rows)).reshape(-1, 1)
        stretches = kernels.gains(self._model, rows, sums, pairs, sums, np.full_like(pairs, -1))[1]
        return self._statistics(rows, stretches.ravel())

    def log_marginal(self, blocks: Tensor) -> Floats:
        return kernels.log_marginals(self._model, _array(blocks))

    @cached_property
    def log_constant(self) -> float:
        width, sizes = self.spread.width, self._sizes
        ranks = np.array([self.spread.prior.rank, self.spread.noise.rank])
        price = factor_price(width, ranks, sizes.sum()).sum() if self.learner else 0
        return float(self.tails.client_log_prior(width * sizes) - price)

    def gains(
        self, rows: Indices, blocks: Tensor, pairs: Indices, statistics: Tensor, without: Indices
    ) -> Floats:
        return kernels.gains(self._model, rows, _array(blocks), pairs, _array(statistics), without)[
            0
        ]

    def ranking(self, blocks: Tensor, bonus: Floats) -> Callable[[Indices], Tensor]:
        # For a copy of typical noise, the gain is linear in [1, y, y²].
        centres, doubts = self._posterior(blocks)
        precision = 1 / (doubts + 1)
        linear, device = centres * precision, self.working_device
        constant = bonus - (centres * linear - np.log(precision)).sum(1) / 2
        terms = torch.from_numpy(np.vstack([constant, linear.T, precision.T / -2])).to(device)
        offset, slope, curvature = terms.split([1, *2 * [centres.shape[1]]])

        def rank(rows: Indices) -> Tensor:
            points = self._on_device(rows)
            return torch.addmm(offset, points, slope).addmm_(points.square_(), curvature)

        return rank

    @property
    def num_dimensions(self) -> int | None:
        return self.spread.width if self.table.atoms.is_cpu else None

    def positions(self, rows: Indices, blocks: Tensor) -> tuple[Floats, Floats]:
        return self._points[rows], self._posterior(blocks)[0]

    def first(self, num_atoms: int) -> Self:
        count = int(np.searchsorted(self.table.sizes.cumsum(), num_atoms)) + 1
        return replace(self, tails=first_tails(self.family._freedoms, count))

    def simpler(self) -> Self | None:
        if self.learner is None or len(self._rows) >= _ATOMS_PER_COLUMN * self.spread.width:
            return None
        return replace(self, learner=self.learner.independent())

    def refit(self, statistics: Tensor, labels: Indices, blocks: Tensor) -> tuple[Self, Tensor]:
        given, weights, sums = self.family._freedoms, _array(statistics)[:, 2], _array(blocks)
        if given[0] is None:
            # The precisions' mean and the noise variance trade off, so each would only creep.
            mean = (weights * self._given_variances).mean()
            weights, sums = weights / mean, sums / mean
        fitted, sums = self._with_spread(weights, labels, sums)
        if given == (math.inf, math.inf):
            return fitted, fitted.statistics()

        distances, doubts = kernels.residuals(fitted._model, self._rows, sums, labels)
        width, most = fitted.spread.width, fitted.spread.most_stretch
        squares, counts = distances / self._given_variances, width - weights * doubts
        tails, stretches = fit_tails(
            squares, counts.clip(min=NEGLIGIBLE), self._sizes, width, most, given
        )
        fitted = fitted._with_tails(tails)
        if tails.is_plain and not self.tails.is_plain and len(blocks) < len(labels):
            # The spread was fitted to weights that have just been dropped.
            plain = _array(sum_by_label(fitted.statistics(), labels, len(blocks)))
            fitted = fitted._with_spread(1 / self._given_variances, labels, plain)[0]
        return fitted, fitted._statistics(self._rows, stretches)

    def finish(
        self, statistics: Tensor, labels: Indices, blocks: Tensor
    ) -> tuple[Family, Tensor, float]:
        final, table = self, self.table
        if self.learner is not None and self.learner.num_noise_parameters:
            moments = self.learner.moments(
                self._points, _array(statistics)[:, 2], labels, _array(blocks)
            )
            if spread := self.learner.noiseless(self.spread, moments):
                exact = Tails(math.inf, math.inf, np.ones(len(self._sizes)))
                final = replace(self, spread=spread, tails=exact)
                statistics = final.statistics()
                blocks = sum_by_label(statistics, labels, len(blocks))
        freedoms = final.tails.freedom, final.tails.client_freedom
        family = self.family._with(final.spread, freedoms, table.origin, table.typical_weight)
        reported = family.statistics(table.atoms[: len(labels)])
        if not final.tails.is_plain:
            # A copy counts for its precision. A lone atom shows too little of that to go by.
            precisions = _array(statistics)[:, 2] * self._given_variances
            precisions[_array(blocks)[labels, 0] == 1] = 1
            self._moments(reported).mul_(torch.from_numpy(precisions[:, None]).to(reported.device))
        log_likelihood = float(final.log_marginal(blocks).sum()) + final.log_constant
        return family, sum_by_label(reported, labels, len(blocks)), log_likelihood

    def adopt(self, blocks: Tensor) -> Tensor:
        moments = self._moments(blocks).cpu().numpy() / self.table.typical_weight
        weights, totals = moments[:, :1], moments[:, 1 : 1 + len(self.table.origin)]
        totals = self.spread.whitening.apply(totals + weights * self.spread.offset)
        return torch.from_numpy(np.column_stack([weights, 0 * weights, weights, totals]))

    def _moments(self, reported: Tensor) -> Tensor:
        """View the weights, sums and squares, (n, 2D + 1), that end a `Gaussian`'s statistics."""
        return reported[:, -2 * len(self.table.origin) - 1 :]

    def _with_spread(self, weights: Floats, labels: Indices, blocks: Floats) -> tuple[Self, Floats]:
        """Fit `spread` to atoms of these precisions, (N,). Also whiten their blocks anew."""
        if self.learner is None or not self.learner.learns_spread:
            return self, blocks
        moments = self.learner.moments(self._points, weights, labels, blocks)
        spread = self.learner.fit_spread(self.spread, moments)
        sums = spread.whitening.apply(self.spread.whitening.undo(blocks[:, 3:]))
        return replace(self, spread=spread), np.ascontiguousarray(np.hstack([blocks[:, :3], sums]))

    def _with_tails(self, tails: Tails) -> Self:
        changed = replace(self, tails=tails)
        vars(changed)["_points"] = self._points  # to spare whitening them again
        return changed

    def _statistics(self, rows: Indices, stretches: Floats) -> Tensor:
        return torch.from_numpy(kernels.statistics(self._model, rows, stretches))

    def _on_device(self, rows: Indices) -> Tensor:
        """Return whitened atoms, (n, D). A GPU whitens its own copy, so that none is uploaded."""
        if self.table.atoms.is_cpu:
            return torch.from_numpy(self._points.take(rows, axis=0))
        centred = self.table.centred(torch.from_numpy(rows).to(self.working_device))
        return self.spread.whitening.apply(centred)

    def _posterior(self, blocks: Tensor) -> tuple[Floats, Floats]:
        """Return the mean and the variance of each block's global atom, both (L, D)."""
        sums = _array(blocks)
        doubts = 1 / (sums[:, 2:3] + self._model.precision)
        return (sums[:, 3:] + self._model.pull) * doubts, doubts

    @cached_property
    def _sizes(self) -> Indices:
        return self.table.sizes[: len(self.tails.client_stretch)]

    @cached_property
    def _rows(self) -> Indices:
        return np.arange(self._sizes.sum())

    @property
    def _given_variances(self) -> Floats:
        return self.table.variances[: len(self._rows)]

    @cached_property
    def _points(self) -> Floats:
        """(N, D) the whitened atoms."""
        return np.ascontiguousarray(
            self.spread.whitening.apply(self.table.values[: len(self._rows)])
        )

    @cached_property
    def _model(self) -> kernels.Model:
        spread, tails, columns = self.spread, self.tails, len(self.table.origin)
        precision = 1 / spread.whitening.prior_variance.clip(min=_LEAST_VARIANCE)
        constant = spread.whitening.log_det - columns / 2 * math.log(2 * math.pi)
        constant += float(log_normalizer(tails.freedom, spread.width))
        # A stretch costs nothing in a constant column.
        constants = constant + (columns - spread.width) / 2 * np.log(tails.client_stretch)
        stretches = tails.client_stretch.repeat(self._sizes)
        return kernels.Model(
            points=self._points,
            variances=self._given_variances * stretches,
            most_stretches=spread.most_stretch / stretches,
            constants=constants.repeat(self._sizes),
            precision=precision,
            pull=spread.whitening.apply(spread.offset) * precision,
            freedom=tails.freedom,
            width=spread.width,
        )


def _array(statistics: Tensor) -> Floats:
    return statistics.contiguous().numpy()
