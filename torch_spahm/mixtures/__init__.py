"""Federated k-means and Gaussian mixtures, for scikit-learn models, where nobody has to know k."""

from torch_spahm.mixtures._aggregator import MixtureAggregator
from torch_spahm.mixtures._client import MixtureClient
from torch_spahm.mixtures._dp import DirichletProcessMixture
from torch_spahm.mixtures._fused import FusedMixture
from torch_spahm.mixtures._in_process import fuse_models

__all__ = [
    "DirichletProcessMixture",
    "FusedMixture",
    "MixtureAggregator",
    "MixtureClient",
    "fuse_models",
]
