"""Fusing mixtures in plain Python, with no transport."""

from collections.abc import Iterable
from typing import Any

from torch_spahm._rounds.in_process import make_clients, run_openly
from torch_spahm.mixtures._aggregator import MixtureAggregator
from torch_spahm.mixtures._client import MixtureClient
from torch_spahm.mixtures._fused import FusedMixture


def fuse_models(
    models: Iterable[Any],
    *,
    data: Iterable[Any] | None = None,
    num_rows: Iterable[int | None] | None = None,
    sample_weights: Iterable[Any] | None = None,
    refinement_rounds: int = 0,
    **options: Any,
) -> FusedMixture:
    """Fuse fitted k-means and Gaussian mixtures into one estimator. The models are not changed.

    They may differ in class, covariance type and number of components, but not in their features.

    Args:
        models: One fitted model a client; see `MixtureClient`.
        data: Each client's rows, (N_j, D), for refinement.
        num_rows: How many rows each model stands for, which a `GaussianMixture` does not record.
        sample_weights: Each client's weights, (N_j,), for its rows in `data`.
        refinement_rounds: The most rounds of federated EM after the match.
        **options: For `MixtureAggregator`, such as `tol`, `family` and `seed`.

    Raises:
        InputError: Naming the client and the cause.
    """
    aggregator = MixtureAggregator(refinement_rounds, **options)
    clients = make_clients(
        lambda model, x, n, w: MixtureClient(model, x, num_rows=n, sample_weight=w),
        models,
        data=data,
        num_rows=num_rows,
        sample_weights=sample_weights,
    )
    return FusedMixture.from_arrays(run_openly(aggregator, clients))
