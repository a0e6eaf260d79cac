"""Federated topic models: the HDP, scikit-learn's LDA, and Gaussian topics among word vectors."""

from torch_spahm.topics._aggregator import LDAAggregator
from torch_spahm.topics._client import LDAClient
from torch_spahm.topics._fused import FusedLDA
from torch_spahm.topics._gaussian import fit_gaussian_topics, nearest_words
from torch_spahm.topics._hdp.estimator import HDP
from torch_spahm.topics._in_process import fuse_models
from torch_spahm.topics._words import select_vectors, tokenize

__all__ = [
    "HDP",
    "FusedLDA",
    "LDAAggregator",
    "LDAClient",
    "fit_gaussian_topics",
    "fuse_models",
    "nearest_words",
    "select_vectors",
    "tokenize",
]
