"""An aggregator's rounds in plain Python, with no transport."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torch_spahm._arrays import Arrays, as_tensors
from torch_spahm._rounds.aggregator import Aggregator
from torch_spahm._rounds.client import ROUND, STAGE, Client, Shared
from torch_spahm._rounds.masks.roster import GREET, Notes
from torch_spahm._rounds.masks.server import Masks
from torch_spahm._rounds.masks.site import Vault
from torch_spahm._rounds.play import Masking, Rules, play
from torch_spahm._rounds.policy import Policy, checked
from torch_spahm._rounds.program import due_sum, has_sums
from torch_spahm._rounds.result import Outcome
from torch_spahm._rounds.screening import blame
from torch_spahm._rounds.state import ClientId, State, Upload
from torch_spahm._rounds.way_out import answer, assist, greet
from torch_spahm.errors import ConvergenceWarning, InputError


def run_rounds(
    aggregator: Aggregator, clients: Iterable[Client], *, policy: Policy | None = None
) -> Outcome:
    """Run the aggregator's rounds here, and return the result that the clients would be sent.

    The rounds are those that `SPAHMStrategy` plays, masks and all, but no client is ever left out.
    `policy` is that of every client that has none of its own.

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
    sites, state = _Sites(clients, checked(policy)), State()
    with torch.inference_mode(False):  # a search for hyperparameters needs gradients
        for _ in range(aggregator.num_rounds):
            if (stage := aggregator.next_stage(state.arrays)) is None:
                break
            uploads, masking = (
                sites.collect(aggregator, state, stage),
                Masking(sites.masks, sites.ask),
            )
            state, _ = play(aggregator, state, uploads, Rules(strict=True), masking=masking)
    if (outcome := state.outcome(aggregator)).skipped:
        message = f"The run ended before stage {outcome.skipped[0]!r}: raise its num_rounds."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return outcome


class _Sites:
    """The clients, with what each would keep on its own node."""

    def __init__(self, clients: list[Client], policy: Policy | None) -> None:
        self.clients, self.policy, self.masks = clients, policy, Masks()
        self._memories: list[Arrays] = [{} for _ in clients]
        self._vaults: list[Vault] = [{} for _ in clients]

    def collect(self, aggregator: Aggregator, state: State, stage: str) -> dict[ClientId, Upload]:
        everyone, current = range(len(self.clients)), state.server_round + 1
        self._request = state.with_ids(aggregator.request(stage, state.arrays))
        self._config: dict[str, Any] = {ROUND: current, STAGE: stage}
        if due := due_sum(aggregator, state.arrays):
            self.masks.greet(everyone, self.ask)
            self.masks.draw(due, current, everyone, False, self.ask)
        elif has_sums(aggregator, state.arrays):
            self._config[GREET] = True
        uploads: dict[ClientId, Upload] = {}
        for index, client in enumerate(self.clients):
            own, rounds = state.assignments_of(index)
            shared = self._shared(
                index, own, {**rounds, **(self.masks.notes_for(index) if due else {})}
            )
            with naming(index):
                arrays, notes = answer(client, stage, shared, self._vaults[index])
                uploads[index] = Upload(_copies(arrays), current, notes=notes)
                self._memories[index] = _copies(shared.memory, "cpu")
            self.masks.hear(index, notes)
        return uploads

    def ask(self, query: str, asked: Mapping[ClientId, Notes]) -> dict[ClientId, Notes]:
        answers: dict[ClientId, Notes] = {}
        for index in map(int, asked):
            with naming(index):
                vault = self._vaults[index]
                if query == GREET:
                    answers[index] = greet(self.clients[index], self._shared(index, {}, {}), vault)
                else:
                    answers[index] = assist(query, asked[index], vault)
        return answers

    def _shared(self, index: int, arrays: Arrays, config: Notes) -> Shared:
        sent, memory = _copies({**self._request, **arrays}), self._memories[index]
        return Shared(sent, {**self._config, **config}, memory, self.policy)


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


def run_openly(aggregator: Aggregator, clients: Iterable[Client]) -> Outcome:
    """Run rounds for a caller who holds every model already, and so has nothing to hide."""
    return run_rounds(aggregator, clients, policy=Policy.open())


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
