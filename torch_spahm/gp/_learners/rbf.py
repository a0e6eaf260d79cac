"""The gradient of the collapsed bound for an RBF kernel, worked out by hand.

This is the inner loop of `fit_sparse_gp`. Autograd spends most of its time there on bookkeeping
and on (M, N) temporaries, which the closed form avoids.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.blas import dtrmm
from scipy.linalg.lapack import dtrtri

from torch_spahm.gp._maths.sums import Sums

JITTER = 1e-7
"""Added to the diagonal of K_zz, as a fraction of the kernel's variance."""


class Parameters(NamedTuple):
    points: np.ndarray  # (M, D)
    log_lengthscale: np.ndarray  # (D,)
    log_variance: float
    log_noise: float
    mean: float


def bound_and_gradient(at: Parameters, x: np.ndarray, y: np.ndarray) -> tuple[float, Parameters]:
    """Return the bound on log p(y), for x (N, D) and y (N,), and its gradient."""
    lengthscale = np.exp(at.log_lengthscale)
    z, x, residual = at.points / lengthscale, x / lengthscale, y - at.mean
    variance, noise = np.exp(at.log_variance), np.exp(at.log_noise)
    eye = np.eye(len(z))

    k_zz, k_zx = correlation(z, z), correlation(z, x)
    whiten = inverse_root(k_zz + JITTER * eye)
    features = dtrmm(np.sqrt(variance), whiten, k_zx.T, side=1, lower=1, trans_a=1).T
    statistics = features @ features.T, features @ residual
    misfit = residual @ residual + len(x) * variance - np.trace(statistics[0])
    sums, given = (
        Sums(*map(torch.as_tensor, (*statistics, misfit, np.float64(len(x))))),
        torch.as_tensor(noise),
    )
    q = sums.best_q(given)
    weights, covariance, gram = q[0].numpy(), (q[1] @ q[1].T).numpy(), statistics[0] / noise
    error = residual - weights @ features
    unexplained = len(x) * variance / noise - np.trace(gram)

    # Each pull is the gradient with respect to the logarithms of a kernel matrix's entries.
    shrink = eye - covariance
    back = whiten.T * (np.sqrt(variance) / noise)
    pull_zx = (back @ shrink) @ features
    pull_zx += np.outer(back @ weights, error)
    pull_zx *= k_zx
    pull_zz = -0.5 * (whiten.T @ (shrink @ gram + np.outer(weights, weights)) @ whiten) * k_zz

    d_z = pull_zx @ x - pull_zx.sum(1)[:, None] * z
    d_lengthscale = pull_zx.sum(0) @ x**2 - (z * (d_z + pull_zx @ x)).sum(0)
    among_points = 2 * (pull_zz @ z - pull_zz.sum(1)[:, None] * z)
    d_lengthscale -= (z * among_points).sum(0)
    return float(sums.bound(*q, given)), Parameters(
        points=(d_z + among_points) / lengthscale,
        log_lengthscale=d_lengthscale,
        log_variance=0.5 * (weights @ weights - np.trace(shrink) - unexplained),
        log_noise=0.5 * (error @ error / noise + np.trace(shrink) + unexplained - len(x)),
        mean=error.sum() / noise,
    )


def correlation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return exp(−|a − b|² / 2) as (A, B), with the exponents from a single matrix product."""
    left = np.column_stack([a, -0.5 * (a * a).sum(1), np.ones(len(a))])
    right = np.column_stack([b, np.ones(len(b)), -0.5 * (b * b).sum(1)])
    exponent = left @ right.T
    np.maximum(exponent, -100.0, out=exponent)  # subnormal numbers slow BLAS down many times
    return np.exp(exponent, out=exponent)


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Return L⁻¹, where L is the lower Cholesky factor."""
    return dtrtri(np.linalg.cholesky(matrix), lower=1)[0]
