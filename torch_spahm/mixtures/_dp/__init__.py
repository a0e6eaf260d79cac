"""The Dirichlet-process mixture: its objective, its search and its estimator."""

from torch_spahm.mixtures._dp.estimator import DirichletProcessMixture

__all__ = ["DirichletProcessMixture"]
