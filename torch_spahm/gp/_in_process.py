"""Fusing GPs in plain Python, with no transport."""

from collections.abc import Iterable
from typing import Any

import torch

from torch_spahm._rounds.in_process import make_clients, run_openly
from torch_spahm.aggregation import Site
from torch_spahm.errors import InputError
from torch_spahm.gp._aggregator import GPAggregator
from torch_spahm.gp._client import GPClient, every_stage
from torch_spahm.gp._result.fused import FusedGP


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
        models: One GPyTorch or BoTorch model a client. A `FusedGP` stands for all the clients in
            it, so a site can join after they have gone.
        mode: "posterior", "paper", "exact", "refine" or "fine"; see `GPAggregator`.
        likelihoods: One a model, for models that do not hold their own.
        data: One pair (x, y) a model, for the modes that read rows, unless the model holds them.
        **options: For `GPAggregator`, such as `num_inducing`, `refinement_rounds` and `seed`.

    Raises:
        InputError: Naming the client and the cause.
    """
    if isinstance(models, FusedGP | torch.nn.Module) and not isinstance(models, Iterable):
        raise InputError(f"Expected a list of models, got one {type(models).__name__}.")
    if mode == "personal":
        raise InputError(
            "mode='personal' gives each client a model of its own. Use mode='exact', then "
            "PersonalGP.fit(fused, x, y) for each client."
        )
    models = list(models)
    if not models:
        raise InputError("Expected at least one model, got none.")
    clients = make_clients(_client, models, likelihoods=likelihoods, data=data)
    aggregator = GPAggregator(mode, **({"like": models[0]} | options))
    return FusedGP.from_arrays(run_openly(aggregator, clients), like=models[0])


def _client(model: Any, likelihood: Any, rows: Any) -> Site:
    if isinstance(model, FusedGP):
        if rows is not None:
            raise InputError("data: expected None for a FusedGP, which holds its evidence already.")
        return Site(every_stage(), model)
    if rows is not None and not (isinstance(rows, tuple | list) and len(rows) == 2):
        raise InputError(f"data: expected a pair (x, y), got {type(rows).__name__}.")
    return GPClient(model, *(rows or ()), likelihood=likelihood)
