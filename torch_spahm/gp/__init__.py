"""Federated sparse Gaussian processes, for GPyTorch models."""

from torch_spahm.gp._learner import SparseGP, fit_sparse_gp

__all__ = ["SparseGP", "fit_sparse_gp"]
