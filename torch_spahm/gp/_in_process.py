"""The same rounds in plain Python, with no transport."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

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
    if not clients:
        raise InputError("Expected at least one client, got none.")
    state: Arrays = {}
    for _ in range(aggregator.num_rounds):
        if (stage := aggregator.next_stage(state)) is None:
            break
        request = aggregator.request(stage, state)
        replies: list[Arrays] = []
        for index, client in enumerate(clients):
            with _naming(index):
                replies.append(client.reply(stage, request))
                aggregator.check(stage, state, replies[-1])
                expected, got = (aggregator.layout(stage, replies[j]) for j in (0, -1))
                if got != expected:
                    raise InputError(f"expected {expected}, like client 0; got {got}.")
        state = aggregator.aggregate(stage, state, replies).state
    return aggregator.result(state)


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
    likelihoods = _one_each(likelihoods, "likelihoods", len(models))
    data = _one_each(data, "data", len(models))
    clients = []
    for index, (model, likelihood, rows) in enumerate(zip(models, likelihoods, data, strict=True)):
        with _naming(index):
            if rows is not None and not (isinstance(rows, tuple | list) and len(rows) == 2):
                raise InputError(f"data: expected a pair (x, y), got {type(rows).__name__}.")
            clients.append(GPClient(model, *(rows or ()), likelihood=likelihood))
    aggregator = GPAggregator(mode, **({"like": models[0]} | options))
    return FusedGP.from_arrays(run_rounds(aggregator, clients), like=models[0])


def _one_each(values: Iterable[Any] | None, name: str, count: int) -> list[Any]:
    if isinstance(values, torch.nn.Module) and not isinstance(values, torch.nn.ModuleList):
        raise InputError(f"{name}: expected a list with one for each model.")
    listed = [None] * count if values is None else list(values)
    if len(listed) != count:
        raise InputError(f"{name}: expected one for each of {count} models, got {len(listed)}.")
    return listed


@contextmanager
def _naming(client: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"Client {client}: {error}") from error
