"""A site's fitted model and its rows."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array

from torch_spahm._checks import require_count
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
        groups: Whose each row is, (N,), so that the policy counts people.
        policy: The site's rules. A component of too few rows is withheld.
    """

    def __init__(
        self,
        model: Any,
        x: Any = None,
        *,
        num_rows: int | None = None,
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
        self._people = number_people(groups, self._size or 0)
        if num_rows is not None:
            require_count(num_rows, "num_rows")
        self._num_rows = num_rows or (0 if self._rows is None else len(self._rows)) or self._counted

    def predictor(self, result: Arrays) -> Any:
        """Build the fused estimator from the server's result, for rows of this client's dtype."""
        return FusedMixture.from_arrays({**result, "single": torch.tensor(self._is_single)}).model

    def _in(self, scaling: Scaling | None) -> np.ndarray:
        assert self._rows is not None
        return scaling.apply(self._rows) if scaling else self._rows

    def _summed(self, fused: Components, shared: Shared) -> np.ndarray:
        return without_strays(self, fused, shared)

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


def _negligible_variance(components: Components) -> float:
    """Stand in for `reg_covar`, whose default would swamp a model fitted in small units."""
    variances = components.spreads(matrices=False)
    return _REG_COVAR * float(variances.where(variances > 0, 1).min().clamp(max=1))
