"""The same rounds in plain Python, with no transport."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_spahm import _rounds
from torch_spahm._rounds import naming, one_each
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp._aggregator import GPAggregator
from torch_spahm.gp._client import GPClient
from torch_spahm.gp._fused import FusedGP
from torch_spahm.gp._scaling import ScalingAggregator, ScalingClient


def run_rounds(
    aggregator: GPAggregator | ScalingAggregator, clients: Sequence[GPClient | ScalingClient]
) -> Arrays:
    """Run the aggregator's rounds here, and return the result that the clients would be sent.

    Raises:
        InputError: Naming the first client that cannot take part. None is left out in silence.
    """
    clients = list(clients)
    for index, client in enumerate(clients):
        if not hasattr(client, "reply"):
            raise InputError(
                f"Client {index}: expected a GPClient or a ScalingClient, got "
                f"{type(client).__name__}. Wrap each model as GPClient(model)."
            )
    with torch.inference_mode(False):  # the search for hyperparameters needs gradients
        return _rounds.run_rounds(aggregator, clients).state


def fuse_models(
    models: Iterable[Any],
    *,
    mode: str = "posterior",
    likelihoods: Iterable[Any] | None = None,
    data: Iterable[tuple[Any, Any]] | None = None,
    **options: Any,
) -> FusedGP:
    """Fuse trained sparse GPs into one. The models are not changed.

    They may differ in their points, hyperparameters, dtype and kind of approximation, but must
    have the same input space and the same kind of mean and kernel.

    Args:
        models: One GPyTorch or BoTorch model a client.
        mode: "posterior", "paper" or "exact"; see `GPAggregator`.
        likelihoods: One a model, for models that do not hold their own.
        data: One pair (x, y) a model, for the exact mode and models that do not hold their rows.
        **options: For `GPAggregator`, such as `max_inducing`, `learning_steps` and `seed`.

    Raises:
        InputError: Naming the client and the cause.
    """
    if isinstance(models, torch.nn.Module) and not isinstance(models, torch.nn.ModuleList):
        raise InputError(f"Expected a list of models, got one {type(models).__name__}.")
    if mode == "personal":
        raise InputError(
            "mode='personal' gives each client a model of its own. Use mode='exact', then "
            "PersonalGP.fit(fused, x, y) for each client."
        )
    models = list(models)
    if not models:
        raise InputError("Expected at least one model, got none.")
    likelihoods = one_each(likelihoods, "likelihoods", len(models))
    data = one_each(data, "data", len(models))
    clients = []
    for index, (model, likelihood, rows) in enumerate(zip(models, likelihoods, data, strict=True)):
        with naming(index):
            if rows is not None and not (isinstance(rows, tuple | list) and len(rows) == 2):
                raise InputError(f"data: expected a pair (x, y), got {type(rows).__name__}.")
            clients.append(GPClient(model, *(rows or ()), likelihood=likelihood))
    aggregator = GPAggregator(mode, **({"like": models[0]} | options))
    return FusedGP.from_arrays(run_rounds(aggregator, clients), like=models[0])
