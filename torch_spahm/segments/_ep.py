"""Expectation propagation (EP) for the probability that a low-rank Gaussian has given signs.

With v ~ N(mean, I) and independent standard normal e_n, the event is that x_n·v + e_n > 0 for every
row x_n. Its probability is E Π_n Φ(x_n·v). EP replaces each factor by a Gaussian site
exp(scale + shift·f - precision·f²/2) in f = x_n·v, so a sweep costs N·D² and not N³.
"""

import math
from typing import NamedTuple

import numpy as np

from torch_spahm._compiled import compiled

_MAX_SWEEPS = 30
_TOLERANCE = 0.02  # nats
_NEGLIGIBLE = 1e-3
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Orthant(NamedTuple):
    """The event's log probability, and the Gaussian that stands for v given the event.

    Attributes:
        mean: (D,).
        covariance: (D, D).
        held_out: (N,) z, where Φ(z) is the probability of a row's sign given all the others'.
    """

    log_probability: float
    mean: np.ndarray
    covariance: np.ndarray
    held_out: np.ndarray


def orthant(rows: np.ndarray, mean: np.ndarray) -> Orthant:
    """Run EP on `rows`, (N, D), from the prior `mean`, (D,). Sites are visited in row order."""
    return Orthant(*_propagate(rows, mean))


@compiled(fastmath=True, error_model="numpy")
def _propagate(
    rows: np.ndarray, start: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    count, width = rows.shape
    mean, natural, covariance = start.copy(), start.copy(), np.eye(width)
    precisions, shifts, held_out = np.zeros(count), np.zeros(count), np.zeros(count)
    column, log_determinant, log_probability = np.empty(width), 0.0, 0.0
    for _ in range(_MAX_SWEEPS):
        scales = 0.0
        for n in range(count):
            x, centre, variance = rows[n], 0.0, 0.0
            for i in range(width):
                total = 0.0
                for j in range(width):
                    total += covariance[i, j] * x[j]
                column[i] = total
                centre += mean[i] * x[i]
                variance += total * x[i]

            cavity_variance = variance / (1 - precisions[n] * variance)
            cavity_mean = centre + cavity_variance * (precisions[n] * centre - shifts[n])
            spread = math.sqrt(1 + cavity_variance)
            held_out[n] = z = cavity_mean / spread
            log_mass = _log_cdf(z)
            slope = math.exp(-0.5 * z * z - _LOG_ROOT_TWO_PI - log_mass) / spread
            curvature = slope * (slope + z / spread)
            precision = curvature / (1 - curvature * cavity_variance)
            shift = slope + precision * (cavity_mean + cavity_variance * slope)

            # Most rows lie far from the threshold, and their sites hardly ever change.
            step = precision - precisions[n]
            pull = shift - shifts[n] - step * centre
            if abs(step) * variance + abs(pull) * math.sqrt(variance) > _NEGLIGIBLE:
                growth = 1 + step * variance
                for i in range(width):
                    mean[i] += column[i] * pull / growth
                    natural[i] += x[i] * (shift - shifts[n])
                    factor = column[i] * step / growth
                    for j in range(width):
                        covariance[i, j] -= factor * column[j]
                log_determinant -= math.log(growth)
                precisions[n], shifts[n] = precision, shift
            scales += log_mass - _log_site_mass(
                precisions[n], shifts[n], cavity_mean, cavity_variance
            )

        before = log_probability
        log_probability = scales + 0.5 * (log_determinant + (mean * natural - start**2).sum())
        if abs(log_probability - before) < _TOLERANCE:
            break
    return log_probability, mean, covariance, held_out


@compiled(fastmath=True, error_model="numpy")
def _log_site_mass(precision: float, shift: float, mean: float, variance: float) -> float:
    """Return log E exp(shift·f - precision·f²/2) for f ~ N(mean, variance)."""
    growth = 1 + precision * variance
    exponent = shift * shift * variance + 2 * shift * mean - precision * mean * mean
    return 0.5 * (exponent / growth - math.log(growth))


@compiled(fastmath=True, error_model="numpy")
def _log_cdf(z: float) -> float:
    if z > -30:
        return math.log(0.5 * math.erfc(-z / math.sqrt(2)))
    # erfc would underflow, so use its asymptotic series.
    return -0.5 * z * z - _LOG_ROOT_TWO_PI + math.log(-(1 - z**-2 + 3 * z**-4) / z)
