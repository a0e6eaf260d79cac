"""A site's fitted model and its rows."""

from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils import check_array

from torch_spahm._checks import convert_array, require_count
from torch_spahm._columns import by_name, column_names
from torch_spahm._rounds.policy import number_people
from torch_spahm.aggregation import Arrays, Policy, Shared, Site
from torch_spahm.errors import InputError
from torch_spahm.mixtures._aggregator import MixtureAggregator
from torch_spahm.mixtures._components import Components
from torch_spahm.mixtures._estimators import read_model
from torch_spahm.mixtures._fused import FusedMixture
from torch_spahm.mixtures._privacy import without_strays
from torch_spahm.mixtures._scaling import Scaling, split_pipeline

_REG_COVAR = 1e-6  # scikit-learn's default


class MixtureClient(Site):
    """Answers a `MixtureAggregator` for one fitted model, which it never changes.

    It remembers nothing between messages, so a new one can be made for each.

    Args:
        model: A fitted `KMeans`, `MiniBatchKMeans`, `BisectingKMeans`, `GaussianMixture`,
            `BayesianGaussianMixture` or `DirichletProcessMixture`; or scalers and one, in a
            pipeline.
        x: Its rows, (N, D). Only refinement needs them.
        num_rows: How many rows the model stands for: by default those of `x`, or those that the
            model counted. A `GaussianMixture` counts none, and then weighs as an average client.
        sample_weight: (N,) how many rows each of `x` counts as, on one scale at every client.
            The policy must have ``min_rows=1``.
        groups: Whose each row is, (N,), so that the policy counts people.
        policy: The site's rules. A component of too few rows is withheld.
    """

    def __init__(
        self,
        model: Any,
        x: Any = None,
        *,
        num_rows: int | None = None,
        sample_weight: Any = None,
        groups: Any = None,
        policy: Policy | None = None,
    ) -> None:
        super().__init__(MixtureAggregator(1)._program, self, policy=policy)
        fitted = [str(name) for name in getattr(model, "feature_names_in_", ())]
        self._features = fitted or column_names(x)
        self._scaling, model = split_pipeline(model)
        self._components, self._counted = read_model(model)
        is_kmeans = self._components.kind == "kmeans"
        self._reg_covar = getattr(model, "reg_covar", 0.0)
        if not is_kmeans and not hasattr(model, "reg_covar"):
            self._reg_covar = _negligible_variance(self._components)
            self._components = self._components.with_added_variance(self._reg_covar)
        centres = model.cluster_centers_ if is_kmeans else model.means_
        self._is_single = bool(centres.dtype == np.float32)
        self._rows = None if x is None else self._read_rows(x)
        self._size = None if self._rows is None else len(self._rows)
        self._weights = _read_weights(sample_weight, self._size or 0)
        self._lacks_weights = sample_weight is None and self._was_weighted(model)
        self._people = number_people(groups, self._size or 0)
        if num_rows is not None:
            require_count(num_rows, "num_rows")
        self._num_rows = num_rows or float(self._weights.sum()) or self._counted

    def predictor(self, result: Arrays) -> Any:
        """Build the fused estimator from the server's result, for rows of this client's dtype."""
        return FusedMixture.from_arrays({**result, "single": torch.tensor(self._is_single)}).model

    def _in(self, scaling: Scaling | None) -> np.ndarray:
        assert self._rows is not None
        return scaling.apply(self._rows) if scaling else self._rows

    def _was_weighted(self, model: Any) -> bool:
        """Say whether these are the rows of a k-means fit whose inertia is not their plain one."""
        fitted = len(getattr(model, "labels_", ()))
        if not (isinstance(model, KMeans) and fitted and fitted == self._size):
            return False
        rows, centres = self._in(self._scaling), model.cluster_centers_.astype(np.float64)
        inertia = np.square(rows - centres[model.labels_]).sum()
        is_own = (pairwise_distances_argmin(rows, centres) == model.labels_).mean() > 0.99
        rounding = np.finfo(model.cluster_centers_.dtype).eps * np.square(rows).sum()
        return bool(is_own and abs(inertia - model.inertia_) > 0.01 * inertia + rounding)

    def _summed(self, fused: Components, shared: Shared) -> np.ndarray:
        return without_strays(self, fused, shared)

    def _worth(self, shared: Shared) -> np.ndarray:
        if shared.policy.min_rows > 1 and (self._weights != 1).any():
            raise shared.policy._refusal("min_rows", "Weights let one row outweigh the rest.")
        return self._weights

    def _read_rows(self, x: Any) -> np.ndarray:
        x = by_name(x, self._features, "x")
        if isinstance(x, torch.Tensor):
            x = x.numpy(force=True)
        try:
            rows = check_array(x, dtype=np.float64, ensure_min_samples=0, input_name="x")
        except (ValueError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"x: expected a dense table of finite numbers. {cause}") from error
        if rows.shape[1] != (width := self._components.means.shape[1]):
            raise InputError(f"x: expected the model's {width} features, got {rows.shape[1]}.")
        return rows


def _read_weights(given: Any, count: int) -> np.ndarray:
    if given is None:
        return np.ones(count)
    weights = convert_array(given, "sample_weight", lambda w: np.asarray(w, float), "numbers ({}).")
    if weights.shape != (count,) or not (0 < weights.sum() < np.inf and weights.min() >= 0):
        raise InputError(f"sample_weight: expected one of at least 0 for each of {count} rows.")
    return weights


def _negligible_variance(components: Components) -> float:
    """Stand in for `reg_covar`, whose default would swamp a model fitted in small units."""
    variances = components.spreads(matrices=False)
    return _REG_COVAR * float(variances.where(variances > 0, 1).min().clamp(max=1))
