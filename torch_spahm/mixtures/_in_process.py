"""Fusing mixtures in plain Python, with no transport."""

from collections.abc import Iterable
from typing import Any

from torch_spahm._rounds import naming, one_each, run_rounds
from torch_spahm.errors import InputError
from torch_spahm.mixtures._aggregator import MixtureAggregator
from torch_spahm.mixtures._client import MixtureClient
from torch_spahm.mixtures._fused import FusedMixture


def fuse_models(
    models: Iterable[Any],
    *,
    data: Iterable[Any] | None = None,
    num_rows: Iterable[int | None] | None = None,
    refinement_rounds: int = 0,
    **options: Any,
) -> FusedMixture:
    """Fuse fitted k-means and Gaussian mixtures into one estimator. The models are not changed.

    They may differ in class, covariance type and number of components, but not in their features.

    Args:
        models: One fitted model a client; see `MixtureClient`.
        data: Each client's rows, (N_j, D), for refinement.
        num_rows: How many rows each model stands for, which a `GaussianMixture` does not record.
        refinement_rounds: The most rounds of federated EM after the match.
        **options: For `MixtureAggregator`, such as `tol`, `family` and `seed`.

    Raises:
        InputError: Naming the client and the cause.
    """
    if hasattr(models, "fit") or not isinstance(models, Iterable):
        raise InputError(f"Expected a list of models, got one {type(models).__name__}.")
    aggregator = MixtureAggregator(refinement_rounds, **options)
    models = list(models)
    data = one_each(data, "data", len(models))
    num_rows = one_each(num_rows, "num_rows", len(models))
    clients = []
    for index, (model, x, count) in enumerate(zip(models, data, num_rows, strict=True)):
        with naming(index):
            clients.append(MixtureClient(model, x, num_rows=count))
    outcome = run_rounds(aggregator, clients)
    return FusedMixture.from_arrays(outcome.state, outcome.assignments or ())
