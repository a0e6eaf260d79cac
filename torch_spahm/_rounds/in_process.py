"""An aggregator's rounds in plain Python, with no transport."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torch_spahm._arrays import Arrays, as_tensors
from torch_spahm._rounds.aggregator import Aggregator
from torch_spahm._rounds.client import ROUND, STAGE, Client, Shared
from torch_spahm._rounds.play import Rules, play
from torch_spahm._rounds.result import Outcome
from torch_spahm._rounds.screening import blame
from torch_spahm._rounds.site import answer
from torch_spahm._rounds.state import ClientId, State, Upload
from torch_spahm.errors import ConvergenceWarning, InputError


def run_rounds(aggregator: Aggregator, clients: Iterable[Client]) -> Outcome:
    """Run the aggregator's rounds here, and return the result that the clients would be sent.

    The rounds are those that `SPAHMStrategy` plays, but no client is ever left out.

    Raises:
        InputError: Naming the first client that cannot take part.
    """
    if not isinstance(aggregator, Aggregator):
        raise TypeError(f"Expected an Aggregator instance as aggregator, got {aggregator!r}.")
    if not (clients := list(clients)):
        raise InputError("Expected at least one client, got none.")
    for index, client in enumerate(clients):
        if not isinstance(client, Client):
            raise InputError(
                f"Client {index}: expected an object with reply(stage, shared), got "
                f"{type(client).__name__}. Wrap each model in its client, such as GPClient(model)."
            )
    state = State()
    memories: list[Arrays] = [{} for _ in clients]
    with torch.inference_mode(False):  # a search for hyperparameters needs gradients
        for current in range(1, aggregator.num_rounds + 1):
            if (stage := aggregator.next_stage(state.arrays)) is None:
                break
            request = state.with_ids(aggregator.request(stage, state.arrays))
            uploads: dict[ClientId, Upload] = {}
            for index, client in enumerate(clients):
                own, rounds = state.assignments_of(index)
                config = {**rounds, ROUND: current, STAGE: stage}
                shared = Shared(_copies(request | own), config, memories[index])
                with naming(index):
                    uploads[index] = Upload(_copies(answer(client, stage, shared)), current)
                    memories[index] = _copies(shared.memory, "cpu")
            state, _ = play(aggregator, state, uploads, Rules(strict=True))
    if (outcome := state.outcome(aggregator)).skipped:
        message = f"The run ended before stage {outcome.skipped[0]!r}: raise its num_rounds."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return outcome


def make_clients(make: Callable[..., Client], models: Iterable[Any], **each: Any) -> list[Client]:
    """Call `make` with each model and its own value of each optional argument in `each`."""
    if hasattr(models, "fit") or not isinstance(models, Iterable):
        raise InputError(f"Expected a list of models, got one {type(models).__name__}.")
    models, clients = list(models), []
    columns = [one_each(values, name, len(models)) for name, values in each.items()]
    for index, arguments in enumerate(zip(models, *columns, strict=True)):
        with naming(index):
            clients.append(make(*arguments))
    return clients


def one_each(values: Iterable[Any] | None, name: str, count: int) -> list[Any]:
    """List an optional argument that holds one value for each of `count` models."""
    if isinstance(values, str) or not isinstance(values, Iterable | None):
        raise InputError(f"{name}: expected a list with one for each model, got {values!r}.")
    listed = [None] * count if values is None else list(values)
    if len(listed) != count:
        raise InputError(f"{name}: expected one for each of {count} models, got {len(listed)}.")
    return listed


@contextmanager
def naming(client: int) -> Iterator[None]:
    """Say in any error from the block which client it is about."""
    try:
        yield
    except Exception as error:
        raise blame(client, error) from error.__cause__


def _copies(arrays: Mapping[str, Any], device: str | None = None) -> Arrays:
    """Copy, as a transport would, so that neither side can change the other's tensors."""
    return {k: v.detach().to(device, copy=True) for k, v in as_tensors(arrays).items()}
