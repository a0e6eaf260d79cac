"""From scikit-learn's estimators to components, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.cluster import BisectingKMeans, KMeans, MiniBatchKMeans
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

from torch_spahm.errors import InputError
from torch_spahm.mixtures._components import Components, has_matrices
from torch_spahm.mixtures._dp import DirichletProcessMixture

_MODELS = (
    KMeans,
    MiniBatchKMeans,
    BisectingKMeans,
    GaussianMixture,
    BayesianGaussianMixture,
    DirichletProcessMixture,
)


def read_model(model: Any) -> tuple[Components, float | None]:
    """Return a model's components, with sizes that sum to 1, and its rows if it counted them."""
    if not isinstance(model, _MODELS):
        names = ", ".join(kind.__name__ for kind in _MODELS)
        raise InputError(f"Expected a fitted model among {names}; got {type(model).__name__}.")
    if not hasattr(model, "cluster_centers_") and not hasattr(model, "means_"):
        raise InputError(f"Expected a fitted {type(model).__name__}. Call its fit() first.")
    if isinstance(model, KMeans | MiniBatchKMeans | BisectingKMeans):
        return _read_kmeans(model)
    if isinstance(model, DirichletProcessMixture):
        if not hasattr(model, "covariances_"):
            raise InputError(
                "Expected a DirichletProcessMixture of the default family. For another, pass its "
                "means_ to torch_spahm.fuse."
            )
        found = _components("full", model.weights_, model.means_, model.covariances_)
        return found, len(model.labels_)
    weights, num_rows = model.weights_, None
    if isinstance(model, BayesianGaussianMixture):
        # Its weights_ give the prior's share even to components that hold no rows.
        weights = (model.mean_precision_ - model.mean_precision_prior_).clip(min=0)
        weights, num_rows = np.where(weights < 0.5, 0, weights), float(weights.sum())
    return _components(model.covariance_type, weights, model.means_, model.covariances_), num_rows


def _read_kmeans(model: Any) -> tuple[Components, float | None]:
    means = model.cluster_centers_
    if not hasattr(model, "labels_"):  # it came from a fusion, or has compute_labels=False
        weights = getattr(model, "weights_", np.ones(len(means)))
        variances = getattr(model, "covariances_", np.zeros(len(means)))
        return _components("kmeans", weights, means, variances), None
    sizes = np.bincount(model.labels_, minlength=len(means))
    variances = np.full(len(means), model.inertia_ / (sizes.sum() * means.shape[1]))
    if isinstance(model, KMeans) and model.tol > 0 and hasattr(model, "_tol"):
        variances[:] = _unweighted_variance(model, sizes / sizes.sum(), variances[0])
    if isinstance(model, MiniBatchKMeans) and not (hasattr(model, "n_iter_") and sizes.all()):
        # After partial_fit, labels_ are the last batch's alone. Only `fit` sets n_iter_.
        seen = getattr(model, "_counts", np.ones(len(means))).astype(np.float64)
        num_rows = None if hasattr(model, "n_iter_") else float(seen.sum())
        return _components("kmeans", seen, means, variances), num_rows
    return _components("kmeans", sizes, means, variances), float(sizes.sum())


def _unweighted_variance(model: Any, shares: np.ndarray, stated: float) -> float:
    """Sample weights multiply `inertia_`, which may then misstate the clusters' spread.

    The model's scaled tolerance holds the rows' plain variance, and the centres take the rest.
    """
    total, centres = float(model._tol / model.tol), model.cluster_centers_.astype(np.float64)
    left = abs(total - float(shares @ np.square(centres - shares @ centres).mean(1)))
    is_misstated = max(left, stated) > 3 * min(left, stated) + model.tol * total
    return left if is_misstated else stated


def _components(kind: str, weights: Any, means: Any, covariances: Any) -> Components:
    arrays = (weights / weights.sum(), means, covariances)
    return Components(kind, *(torch.tensor(array, dtype=torch.float64) for array in arrays))


def build_model(components: Components, features: Sequence[str], dtype: Any) -> Any:
    """Return a fitted `KMeans` or `GaussianMixture` whose own `fit` would start from here.

    Args:
        components: Its parameters.
        features: The columns' names, or none.
        dtype: That of k-means' centres, which must be the dtype of the rows it is to label.
    """
    sizes, means, covariances = (array.numpy(force=True).copy() for array in components[1:])
    weights = np.maximum(sizes / sizes.sum(), np.finfo(float).tiny)
    if components.kind == "kmeans":
        model = _build_kmeans(means.astype(dtype))
    else:
        model = _build_gaussian_mixture(components.kind, weights, means, covariances)
    model.weights_, model.covariances_, model.n_features_in_ = weights, covariances, means.shape[1]
    if features:
        model.feature_names_in_ = np.array(features, dtype=object)
    return model


def _build_kmeans(means: np.ndarray) -> KMeans:
    # A fit on stand-in rows sets the private attributes that predict needs.
    stand_ins = np.arange(len(means), dtype=means.dtype)[:, None]
    model = KMeans(len(means), init=stand_ins, n_init=1).fit(stand_ins)
    del model.labels_, model.inertia_
    model.cluster_centers_ = means
    return model.set_params(init=means.copy())


def _build_gaussian_mixture(
    kind: str, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> GaussianMixture:
    if has_matrices(kind):
        root = np.linalg.inv(np.linalg.cholesky(covariances)).mT
        precisions = root @ root.mT
    else:
        root, precisions = covariances**-0.5, 1 / covariances
    model = GaussianMixture(
        len(means),
        covariance_type=kind,
        weights_init=weights.copy(),
        means_init=means.copy(),
        precisions_init=precisions.copy(),
    )
    model.means_, model.precisions_, model.precisions_cholesky_ = means, precisions, root
    return model
