"""The compiled twins of the steps in `gaussian_steps`, which says what each computes."""

import math
from typing import NamedTuple

import numpy as np

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import Array, Floats, Indices, in_threads

STRETCH_STEPS = 3

_SUMS = np.uintp(3)  # unsigned, since checking an index for wrap-around stops vectorisation
_FEW_COLUMNS = 16  # past these, the factors of a product are scaled to lie near 1
_LEAST_PRODUCT, _MOST_PRODUCT = 1e-250, 1e250

# Sums may be reordered, so that they are vectorised. Infinities keep their meaning.
_compiled = compiled(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")


class Model(NamedTuple):
    """The whitened atoms and the hyperparameters.

    Attributes:
        points: (N, D) the atoms.
        variances: (N,) each atom's noise variance, before its own stretch.
        most_stretches: (N,) the largest stretch that each may take.
        constants: (N,) the terms of its log density that neither its block nor its stretch affects.
        precision: (D,) the prior's.
        pull: (D,) the prior's mean times its precision.
        typical_precision: The geometric mean of `precision`.
        when_empty: Twice the log normaliser of the prior.
        freedom: The degrees of freedom of the stretches. Infinity fixes them at 1.
        width: The number of columns that are not constant.
    """

    points: Array
    variances: Array
    most_stretches: Array
    constants: Array
    precision: Array
    pull: Array
    typical_precision: float
    when_empty: float
    freedom: float
    width: int


def log_marginals(blocks: Floats, model: Model) -> Floats:
    fits, products, units = _log_marginals(blocks, model)
    return fits - _logs(products, units, model) / 2


def misfits(
    rows: Indices,
    hosts: Indices,
    without: Indices,
    blocks: Floats,
    statistics: Floats,
    model: Model,
) -> tuple[Floats, Floats, Floats]:
    squares, products, units, shares = found = np.empty((4, len(rows)))

    def fill(own: slice) -> None:
        pairs = rows[own], hosts[own], without[own], blocks, statistics
        _misfits(*pairs, model, found, own.start)

    in_threads(fill, len(rows), blocks.shape[1])
    return squares, _logs(products, units, model), shares


def _logs(products: Floats, units: Floats, model: Model) -> Floats:
    """Return the log of products over the columns whose factors were each scaled by a unit.

    One logarithm then serves all columns. NumPy's is vectorised, and that of a loop is not.
    """
    logs = np.log(products)
    if not (units == 1).all():
        logs -= len(model.pull) * np.log(units)
    return logs


@_compiled
def _log_marginals(blocks: Floats, model: Model) -> tuple[Floats, Floats, Floats]:
    precision, pull, columns = model.precision, model.pull, len(model.pull)
    fits, products, units = np.empty(len(blocks)), np.empty(len(blocks)), np.empty(len(blocks))
    for block in range(len(blocks)):
        weight = max(blocks[block, 2], 0.0)
        fit, product, unit = 0.0, 1.0, 1 / (weight + model.typical_precision)
        for d in range(columns):
            fit += (blocks[block, _SUMS + np.uintp(d)] + pull[d]) ** 2 / (weight + precision[d])
            product *= (weight + precision[d]) * unit
        if not _LEAST_PRODUCT < product < _MOST_PRODUCT:
            log = 0.0
            for d in range(columns):
                log += math.log(weight + precision[d])
            product, unit = 1.0, math.exp(-log / columns)
        fits[block] = blocks[block, 1] + (fit - model.when_empty) / 2
        products[block], units[block] = product, unit
    return fits, products, units


@_compiled
def _misfits(
    rows: Indices,
    hosts: Indices,
    without: Indices,
    blocks: Floats,
    statistics: Floats,
    model: Model,
    found: Floats,
    start: int,
) -> None:
    points, variances, precision, pull = model.points, model.variances, model.precision, model.pull
    columns = len(pull)
    for pair in range(len(rows)):
        row = np.uintp(rows[pair])
        host, joins = np.uintp(max(hosts[pair], 0)), 1.0 * (hosts[pair] >= 0)
        leaver, leaves = np.uintp(max(without[pair], 0)), 1.0 * (without[pair] >= 0)
        weight = max(joins * blocks[host, 2] - leaves * statistics[leaver, 2], 0.0)
        noise, unit = variances[row], 1.0
        if columns > _FEW_COLUMNS:
            unit = 1 / (noise + 1 / (weight + model.typical_precision))
        square, share, product = 0.0, 0.0, 1.0
        for d in range(columns):
            # The predictive variance is noise + 1 / sure, arranged to take one division.
            column, sure = _SUMS + np.uintp(d), weight + precision[d]
            total = joins * blocks[host, column] - leaves * statistics[leaver, column] + pull[d]
            ratio = 1 + noise * sure
            inverse = 1 / (sure * ratio)
            square += (total - sure * points[row, d]) ** 2 * inverse
            share += sure * sure * inverse
            product *= ratio * ratio * inverse * unit
        if not _LEAST_PRODUCT < product < _MOST_PRODUCT:
            log = 0.0
            for d in range(columns):
                log += math.log(noise + 1 / (weight + precision[d]))
            product, unit = 1.0, math.exp(-log / columns)
        place = np.uintp(start + pair)
        found[0, place], found[1, place] = square, product
        found[2, place], found[3, place] = unit, noise * share


@_compiled
def predictions(blocks: Floats, model: Model) -> tuple[Floats, Floats]:
    precision, pull, columns = model.precision, model.pull, len(model.pull)
    terms, squares = np.empty((len(blocks), 2 * columns)), np.empty(len(blocks))
    for block in range(len(blocks)):
        weight, square = max(blocks[block, 2], 0.0), 0.0
        for d in range(columns):
            total, sure = blocks[block, _SUMS + np.uintp(d)] + pull[d], weight + precision[d]
            inverse = 1 / (sure * (sure + 1))
            terms[block, d] = total * sure * inverse
            terms[block, np.uintp(columns + d)] = sure * sure * inverse
            square += total * total * inverse
        squares[block] = square
    return terms, squares


@_compiled
def powers(rows: Indices, points: Floats, like: Floats) -> Floats:
    columns = points.shape[1]
    found = np.empty((len(rows), 2 * columns + 1), like.dtype)
    for index in range(len(rows)):
        row, found[index, 2 * columns] = np.uintp(rows[index]), 1
        for d in range(columns):
            found[index, d] = points[row, d]
        for d in range(columns):
            found[index, np.uintp(columns + d)] = -0.5 * points[row, d] ** 2
    return found


@_compiled
def stretch(squares: Floats, shares: Floats, most: Floats, model: Model) -> tuple[Floats, Floats]:
    freedom, width, constant = model.freedom, model.width, len(model.pull) - model.width
    stretches, widenings = np.empty(len(squares)), np.empty(len(squares))
    for pair in range(len(squares)):
        own, share = 1.0, min(max((shares[pair] - constant) / width, 0.0), 1.0)
        for _ in range(STRETCH_STEPS):
            ratio = own / (1 + share * (own - 1))
            own = (freedom + squares[pair] * share * ratio**2) / (freedom + width * share * ratio)
            own = min(own, most[pair])
        stretches[pair], widenings[pair] = own, 1 + share * (own - 1)
    return stretches, widenings


@_compiled
def statistics(rows: Indices, weights: Floats, terms: Floats, points: Floats) -> Floats:
    table = np.empty((len(rows), 3 + points.shape[1]))
    for index in range(len(rows)):
        row, weight, length = np.uintp(rows[index]), weights[index], 0.0
        for d in range(points.shape[1]):
            table[index, _SUMS + np.uintp(d)] = weight * points[row, d]
            length += points[row, d] ** 2
        table[index, 0], table[index, 2] = 1, weight
        table[index, 1] = terms[index] - weight * length / 2
    return table


@_compiled
def residuals(points: Floats, centres: Floats, labels: Indices, scales: Floats) -> Floats:
    found = np.empty_like(points)
    for row in range(len(points)):
        label, scale = np.uintp(labels[row]), scales[row]
        for d in range(points.shape[1]):
            found[row, d] = (points[row, d] - centres[label, d]) * scale
    return found


@_compiled
def scatter(points: Floats, centres: Floats, labels: Indices, weights: Floats) -> Floats:
    found = np.zeros(points.shape[1])
    for row in range(len(points)):
        label, weight = np.uintp(labels[row]), weights[row]
        for d in range(points.shape[1]):
            found[d] += weight * (points[row, d] - centres[label, d]) ** 2
    return found


@_compiled
def distances(points: Floats, centres: Floats, labels: Indices) -> Floats:
    found = np.empty(len(points))
    for row in range(len(points)):
        label, total = np.uintp(labels[row]), 0.0
        for d in range(points.shape[1]):
            total += (points[row, d] - centres[label, d]) ** 2
        found[row] = total
    return found


@_compiled
def column_sums(
    averages: Floats, weights: Floats, offset: Floats, prior: Floats, noise: Floats, centre: bool
) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    columns = len(offset)
    mean, sure, shares = np.zeros(columns), np.zeros(columns), np.zeros(columns)
    pulls, weighted = np.zeros(columns), np.zeros(columns)
    precisions = np.empty_like(averages)
    for block in range(len(averages)):
        inverse = 1 / weights[block, 0]
        for d in range(columns):
            precisions[block, d] = 1 / (prior[d] + noise[d] * inverse)
        for d in range(columns):
            sure[d] += precisions[block, d]
            shares[d] += precisions[block, d] * inverse
        for d in range(columns):
            mean[d] += precisions[block, d] * averages[block, d]
    for d in range(columns):
        mean[d] = mean[d] / sure[d] if centre else offset[d]
    for block in range(len(averages)):
        inverse = 1 / weights[block, 0]
        for d in range(columns):
            pull = ((averages[block, d] - mean[d]) * precisions[block, d]) ** 2
            pulls[d] += pull
            weighted[d] += pull * inverse
    return mean, sure, shares, pulls, weighted
