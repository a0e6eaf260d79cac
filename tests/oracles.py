"""Slow, plain formulas that share no code with the library."""

import math
from collections import Counter
from itertools import product

import numpy as np
from scipy.stats import multivariate_normal


def dense_log_marginal(block, mean, prior_variance, noise_variance, weights=1):
    """Each column of a block is one draw from a Gaussian with covariance σ²·diag(1/w) + σ0²·11ᵀ."""
    block = np.asarray(block)
    size, width = block.shape
    columns = (np.broadcast_to(value, width) for value in (mean, prior_variance, noise_variance))
    shares = np.eye(size) / weights
    return sum(
        multivariate_normal(np.full(size, centre), noise * shares + prior).logpdf(values)
        for values, centre, prior, noise in zip(block.T, *columns, strict=True)
    )


def buffet_log_prior(assignments, concentration, mass):
    """Seat the clients one by one, as the Indian buffet process does, and shuffle their plates."""
    total, popularity = 0.0, Counter()
    for earlier, dishes in enumerate(assignments):
        dishes = set(map(int, dishes))
        for dish, count in popularity.items():
            chance = count / (concentration + earlier)
            total += math.log(chance if dish in dishes else 1 - chance)
        rate = concentration * mass / (concentration + earlier)
        # The Poisson's 1 / new! cancels against the orders in which the new dishes could be named.
        total += len(dishes - set(popularity)) * math.log(rate) - rate
        total -= math.lgamma(len(dishes) + 1)
        popularity.update(dishes)
    return total


def log_joint(local_atoms, assignments, family, prior):
    atoms, labels = np.concatenate(local_atoms), np.concatenate(assignments)
    values = [
        value.cpu().numpy() for value in (family.mean, family.prior_variance, family.noise_variance)
    ]
    likelihood = sum(dense_log_marginal(atoms[labels == i], *values) for i in np.unique(labels))
    return likelihood + buffet_log_prior(assignments, prior.concentration, prior.mass)


def every_assignment(size, others):
    """Every way for `size` atoms to take distinct labels among `others`, or new ones."""
    fresh = max(others, default=0) + 1
    for choice in product([*others, None], repeat=size):
        labels = [fresh + row if label is None else label for row, label in enumerate(choice)]
        if len(set(labels)) == size:
            yield np.array(labels, dtype=np.int64)


def every_partition(sizes):
    if not sizes:
        yield []
        return
    for earlier in every_partition(sizes[:-1]):
        used = sorted({int(label) for labels in earlier for label in labels})
        for last in every_assignment(sizes[-1], used):
            yield [*earlier, last]


def grouping(assignments):
    """A partition in a form that ignores how its blocks are numbered."""
    names = {}
    return [[names.setdefault(int(label), len(names)) for label in row] for row in assignments]
