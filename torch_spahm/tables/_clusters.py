"""Clustering, for tables without a target. Inputs `x` are (N, D), with NaN for a blank."""

from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax
from scipy.stats import Covariance, multivariate_normal
from sklearn.impute import KNNImputer
from sklearn.mixture import GaussianMixture

from torch_spahm import mixtures
from torch_spahm._rounds.in_process import run_openly
from torch_spahm.aggregation import Arrays, Program, Site
from torch_spahm.mixtures import FusedMixture

LEARNING_ROWS = 2000
"""The most rows of a site that set its first clusters."""

_EM_ROUNDS = 10


def program(seed: int) -> Program:
    return mixtures.MixtureAggregator(_EM_ROUNDS, seed=seed)


def train(x: np.ndarray, seed: int, sites: int = 1) -> Arrays:
    """Return the clusters of this many `sites`' rows, as tensors to keep between rounds."""
    some = np.random.default_rng(seed).permutation(_filled(x, seed))[: sites * LEARNING_ROWS]
    own = mixtures.DirichletProcessMixture(random_state=seed).fit(some)
    return mixtures.fuse_models([own]).to_arrays()


def client(model: Arrays, x: np.ndarray, seed: int, people: Any = None) -> Site:
    """A site that has no model gets a client that can only add to the sums."""
    if model:
        own = FusedMixture.from_arrays(model).model
    else:
        own = GaussianMixture(1).fit(np.eye(2, x.shape[1]))
    return mixtures.MixtureClient(own, _filled(x, seed), groups=people)


def alone(model: Arrays, x: np.ndarray, seed: int) -> FusedMixture:
    """Finish one client's model as a federation's is."""
    return FusedMixture.from_arrays(run_openly(program(seed), [client(model, x, seed)]))


def predict(fused: FusedMixture, x: np.ndarray) -> dict[str, np.ndarray]:
    shares = softmax(_log_joint(fused, x), axis=1)
    return {"prediction": shares.argmax(1), "probability": shares.max(1)}


def losses(fused: FusedMixture, x: np.ndarray) -> np.ndarray:
    return -logsumexp(_log_joint(fused, x), axis=1)


def _filled(x: np.ndarray, seed: int) -> np.ndarray:
    """Copy blanks from the most similar row, as filling in the mean would make a cluster."""
    donors = np.random.default_rng(seed).permutation(x)[:LEARNING_ROWS]
    return KNNImputer(n_neighbors=1, keep_empty_features=True).fit(donors).transform(x)


def _log_joint(fused: FusedMixture, x: np.ndarray) -> np.ndarray:
    """Return log p(cluster, the cells that a row has), (N, K)."""
    model = fused.model
    joint = np.tile(np.log(model.weights_), (len(x), 1))
    patterns, pattern_of = np.unique(~np.isnan(x), axis=0, return_inverse=True)
    for at, seen in enumerate(patterns):
        rows = pattern_of.ravel() == at
        for k in range(joint.shape[1] * seen.any()):
            root = np.linalg.cholesky(model.covariances_[k][np.ix_(seen, seen)])
            density = multivariate_normal(model.means_[k, seen], Covariance.from_cholesky(root))
            joint[rows, k] += density.logpdf(x[np.ix_(rows, seen)])
    return joint
