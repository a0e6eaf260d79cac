"""The scikit-learn estimator around the search."""

import math
import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torch_spahm._checks import MAX_MAGNITUDE, require_count
from torch_spahm._inputs import MAX_VALUES
from torch_spahm._moments import sum_by_label
from torch_spahm.errors import ConvergenceWarning, InputError
from torch_spahm.families import Family, NormalInverseWishart
from torch_spahm.families._columns import Columns
from torch_spahm.mixtures._dp.gaussian_prior import GaussianPriorLearner
from torch_spahm.mixtures._dp.partition import Partition, Process
from torch_spahm.mixtures._dp.search import Search
from torch_spahm.search.likelihoods.dispatch import learner_for
from torch_spahm.search.likelihoods.plain import Learner


class DirichletProcessMixture(ClusterMixin, BaseEstimator):
    """A mixture that finds its own number of clusters, with no upper limit.

    The clusters' parameters are integrated out, and a search over hard assignments climbs the
    joint probability of the rows and their partition: it moves rows, merges and splits.

    Args:
        family: How a cluster's rows are distributed, from `torch_spahm.families`. By default a
            full-covariance Gaussian, whose typical variance in each column is learned. That
            ignores constant columns, stores N·D²/2 numbers, and refuses more than 2²⁸.
        concentration: α. The larger it is, the more readily a cluster opens.
        n_init_clusters: How many random clusters the search starts from.
        max_iter: The most steps. A step refits the prior and makes one kind of move.
        random_state: Seeds the start and the splits.

    Attributes:
        n_components_: K, the number of clusters found. They are numbered from the largest down.
        labels_: (N,) each row's cluster.
        weights_: (K,) each cluster's share of the rows.
        means_: (K, D) the average of its rows.
        covariances_: (K, D, D) the posterior mean of its covariance. Only for the default family.
        family_: The family, with any unset hyperparameters filled in.
        log_joint_: The log probability of the rows and their partition.
        converged_: Whether the search ended because no move helps.
        n_iter_: The steps taken.
    """

    def __init__(
        self,
        family: Family | None = None,
        *,
        concentration: float = 1.0,
        n_init_clusters: int = 20,
        max_iter: int = 1000,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.family = family
        self.concentration = concentration
        self.n_init_clusters = n_init_clusters
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> Self:
        """Cluster the rows, (N, D).

        Warns:
            ConvergenceWarning: If `max_iter` ended the search.
        """
        self._check_settings()
        x = self._read(X, reset=True)
        # A constant column fits one big cluster ever more tightly, and would vote against a split.
        self._columns = Columns.of(x).varies | (self.family is not None)
        modelled = x[:, self._columns]
        learner = self._learner(modelled)
        start = learner.starts[0]
        if (values := len(x) * start.statistics(modelled[:1]).shape[1]) > MAX_VALUES:
            raise InputError(
                f"The rows' statistics would hold {values:,} values, over the limit of "
                f"{MAX_VALUES:,}. Use fewer rows or columns, or family=Gaussian()."
            )
        search = Search(learner, check_random_state(self.random_state))
        found, self.n_iter_, self.converged_ = search.run(
            Process(start, float(self.concentration)),
            start.statistics(modelled),
            self.n_init_clusters,
            self.max_iter,
        )
        self._describe(found, learner.finish(found.process.family, found.blocks), x)
        if not self.converged_:
            message = f"The search was still improving after max_iter={self.max_iter}. Raise it."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest of the fitted clusters for each row, (N,)."""
        return self._attraction(X)[:, :-1].argmax(1).numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each row's probability of each fitted cluster, (N, K)."""
        return self._attraction(X)[:, :-1].softmax(1).numpy()

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each row's log predictive density, (N,), which allows for a new cluster."""
        total = self._attraction(X).logsumexp(1).numpy()
        return total - math.log(len(self.labels_) + self._process.concentration)

    def score(self, X: Any, y: None = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def _check_settings(self) -> None:
        if not isinstance(self.family, Family | None):
            raise TypeError(
                f"Expected family to be a Family instance or None, got {self.family!r}."
            )
        if not isinstance(self.concentration, Real) or not 0 < self.concentration < math.inf:
            raise InputError(
                f"concentration: expected a positive number, got {self.concentration!r}."
            )
        require_count(self.n_init_clusters, "n_init_clusters")
        require_count(self.max_iter, "max_iter")

    def _learner(self, x: Tensor) -> Learner:
        if self.family is None:
            return GaussianPriorLearner(x)
        _check_support(self.family, x)
        return learner_for(self.family, x, torch.arange(len(x)))

    def _read(self, X: Any, *, reset: bool) -> Tensor:
        # An estimator must refuse rows in scikit-learn's words, and not in those of `_checks`.
        rows = X.numpy(force=True) if isinstance(X, Tensor) else X
        x = torch.tensor(validate_data(self, rows, reset=reset, dtype=np.float64, order="C"))
        if (largest := float(x.abs().max())) > MAX_MAGNITUDE:
            raise InputError(f"Expected numbers within ±{MAX_MAGNITUDE}, got {largest}.")
        return x

    def _describe(self, found: Partition, family: Family, x: Tensor) -> None:
        """Set the fitted attributes. Equal partitions get equal labels, whatever the start."""
        _, first_rows, sizes = np.unique(found.labels, return_index=True, return_counts=True)
        order = np.lexsort((first_rows, -sizes))
        self.labels_ = np.argsort(order)[found.labels.numpy()]
        self.n_components_, self.weights_ = len(order), sizes[order] / len(x)
        self.family_, self._process = family, Process(family, found.process.concentration)
        rows = family.statistics(x[:, self._columns])
        final = Partition.of(self._process, rows, torch.from_numpy(self.labels_))
        self.log_joint_, self._blocks = final.log_joint, final.blocks
        self.means_ = (sum_by_label(x, final.labels, len(order)) / final.blocks[:, :1]).numpy()
        self.__dict__.pop("covariances_", None)
        if self.family is None:
            assert isinstance(family, NormalInverseWishart)
            posterior, kept = family.posterior(final.blocks), np.flatnonzero(self._columns)
            divisor = posterior.degrees_of_freedom - len(kept) - 1
            self.covariances_ = np.zeros((len(order), x.shape[1], x.shape[1]))
            self.covariances_[:, kept[:, None], kept] = posterior.scale / divisor[:, None, None]

    def _attraction(self, X: Any) -> Tensor:
        check_is_fitted(self, "labels_")
        x = self._read(X, reset=False)[:, self._columns]
        _check_support(self.family_, x)
        blocks = torch.cat([self._blocks, torch.zeros_like(self._blocks[:1])])
        return self._process.attraction(self.family_.statistics(x), blocks)


def _check_support(family: Family, x: Tensor) -> None:
    if (violation := family.violation(x)) is not None:
        raise InputError(f"X, row {violation.row}: {violation.reason}")
