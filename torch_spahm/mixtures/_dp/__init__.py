"""The Dirichlet-process mixture: its objective, its search and its estimator.

Users' pickles name `estimator.DirichletProcessMixture` and `partition.Process` by these paths.
"""

from torch_spahm.mixtures._dp.estimator import DirichletProcessMixture

__all__ = ["DirichletProcessMixture"]
