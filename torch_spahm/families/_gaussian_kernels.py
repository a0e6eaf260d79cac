"""The Gaussian likelihood's inner loops, over an atom's few candidates and its columns.

In torch each would take a dozen passes over memory. Coordinates are whitened, and statistics are
[1, c, w, w·y], as `GaussianLikelihood` describes.
"""

import math
from typing import NamedTuple

import numpy as np

from torch_spahm._compiled import compiled
from torch_spahm.families._likelihood import Floats, Indices

_SUMS = np.uintp(3)  # unsigned, since checking an index for wrap-around stops vectorisation
_STRETCH_STEPS = 3
# One logarithm of a product serves all columns. Past a few, its factors are scaled to lie near 1.
_FEW_COLUMNS = 16
_LOG_RANGE = 600

# Sums may be reordered, so that they are vectorised. Infinities keep their meaning.
_compiled = compiled(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


class Model(NamedTuple):
    """The atoms and the hyperparameters.

    Attributes:
        points: (N, D) the atoms.
        variances: (N,) each atom's noise variance, before its own stretch.
        most_stretches: (N,) the largest stretch that each may take.
        constants: (N,) the terms of its log density that neither its block nor its stretch affects.
        precision: (D,) the prior's.
        pull: (D,) the prior's mean times its precision.
        freedom: The degrees of freedom of the stretches. Infinity fixes them at 1.
        width: The number of columns that are not constant.
    """

    points: Floats
    variances: Floats
    most_stretches: Floats
    constants: Floats
    precision: Floats
    pull: Floats
    freedom: float
    width: int


@_compiled
def log_marginals(model: Model, blocks: Floats) -> Floats:
    """Return each block's term in the log joint: (L, S) to (L,)."""
    precision, pull, columns = model.precision, model.pull, len(model.pull)
    found, log_precision = np.empty(len(blocks)), np.log(precision).sum()
    when_empty, typical = (
        (pull**2 / precision).sum() - log_precision,
        np.exp(log_precision / columns),
    )
    for block in range(len(blocks)):
        weight = max(blocks[block, 2], 0.0)
        fit, product, unit = 0.0, 1.0, weight + typical
        for d in range(columns):
            doubt = 1 / (weight + precision[d])
            fit += (blocks[block, _SUMS + np.uintp(d)] + pull[d]) ** 2 * doubt
            product *= doubt * unit
        logs = math.log(product) - columns * math.log(unit)
        if not abs(math.log(product)) < _LOG_RANGE:
            logs = -np.log(weight + precision).sum()
        found[block] = blocks[block, 1] + (fit + logs - when_empty) / 2
    return found


@_compiled
def gains(
    model: Model,
    rows: Indices,
    blocks: Floats,
    pairs: Indices,
    statistics: Floats,
    without: Indices,
) -> tuple[Floats, Floats]:
    """Return `Likelihood.gains`, and the stretch that suits each atom at each block: both (n, k).

    A gain is exact at a stretch of 1. Other stretches are taken to widen all columns evenly.
    """
    points, variances, most_stretches, constants, precision, pull, freedom, width = model
    found, stretches, columns = np.empty(pairs.shape), np.ones(pairs.shape), len(pull)
    typical = np.exp(np.log(precision).mean())
    for a in range(len(rows)):
        row = rows[a]
        noise = variances[row]
        for b in range(pairs.shape[1]):
            block, leaver = np.uintp(pairs[a, b]), np.uintp(max(without[a, b], 0))
            leaves = 1.0 if without[a, b] >= 0 else 0.0
            weight = max(blocks[block, 2] - leaves * statistics[leaver, 2], 0.0)
            unit = 1.0 if columns <= _FEW_COLUMNS else 1 / (noise + 1 / (weight + typical))
            misfit, share, product = 0.0, 0.0, 1.0
            for d in range(columns):
                # The predictive variance is noise + 1 / sure, arranged to take one division.
                column, sure = _SUMS + np.uintp(d), weight + precision[d]
                total = blocks[block, column] - leaves * statistics[leaver, column] + pull[d]
                ratio = 1 + noise * sure
                inverse = 1 / (sure * ratio)
                misfit += (total - sure * points[row, d]) ** 2 * inverse
                share += sure * sure * inverse
                product *= ratio * ratio * inverse * unit
            logs = math.log(product)
            if not abs(logs) < _LOG_RANGE:
                logs = 0.0
                for d in range(columns):
                    logs += math.log(noise + 1 / (weight + precision[d]))
            elif unit != 1:
                logs -= columns * math.log(unit)
            if freedom < math.inf:
                # The noise's share of the predictive variance, in the columns that vary.
                share = min(max((noise * share - (columns - width)) / width, 0.0), 1.0)
                stretch = _best_stretch(misfit, share, most_stretches[row], freedom, width)
                widening, stretches[a, b] = 1 + share * (stretch - 1), stretch
                misfit = misfit / widening + freedom * (math.log(stretch) + 1 / stretch)
                logs += width * math.log(widening)
            found[a, b] = constants[row] - (misfit + logs) / 2
    return found, stretches


@_compiled
def residuals(
    model: Model, rows: Indices, blocks: Floats, labels: Indices
) -> tuple[Floats, Floats]:
    """Return atoms' squared distances from their blocks' centres, and those centres' variances.

    Both are summed over the columns, and are (n,), as `rows` and `labels` are.
    """
    points, precision, pull = model.points, model.precision, model.pull
    distances, doubts = np.empty(len(rows)), np.empty(len(rows))
    for a, row in enumerate(rows):
        block, distance, doubt = labels[a], 0.0, 0.0
        weight = max(blocks[block, 2], 0.0)
        for d in range(len(pull)):
            own_doubt = 1 / (weight + precision[d])
            distance += (
                (blocks[block, _SUMS + np.uintp(d)] + pull[d]) * own_doubt - points[row, d]
            ) ** 2
            doubt += own_doubt
        distances[a], doubts[a] = distance, doubt
    return distances, doubts


@_compiled
def statistics(model: Model, rows: Indices, stretches: Floats) -> Floats:
    """Return the statistics, (n, S), of atoms, (n,), with these stretches, (n,)."""
    points, columns = model.points, len(model.pull)
    table = np.empty((len(rows), 3 + columns))
    for a, row in enumerate(rows):
        weight, length = 1 / (model.variances[row] * stretches[a]), 0.0
        for d in range(columns):
            table[a, _SUMS + np.uintp(d)] = weight * points[row, d]
            length += points[row, d] ** 2
        terms = model.constants[row]
        if model.freedom < math.inf:
            # The stretch's part of `_tails.log_prior`, and a refund for the constant columns.
            refund = (columns - model.width) * math.log(stretches[a])
            terms += (refund - model.freedom * (math.log(stretches[a]) + 1 / stretches[a])) / 2
        table[a, 0], table[a, 2] = 1, weight
        table[a, 1] = terms + (columns * math.log(weight) - weight * length) / 2
    return table


@_compiled
def _best_stretch(misfit: float, share: float, most: float, freedom: float, width: int) -> float:
    """Maximise a gain over the stretch, by the fixed-point form of its derivative."""
    stretch = 1.0
    for _ in range(_STRETCH_STEPS):
        ratio = stretch / (1 + share * (stretch - 1))
        stretch = (freedom + misfit * share * ratio**2) / (freedom + width * share * ratio)
        stretch = min(stretch, most)
    return stretch
