"""An aggregator's rounds in plain Python, with no transport."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from torch_spahm.aggregation import Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError


class Client(Protocol):
    def reply(self, stage: str, shared: Arrays) -> Arrays: ...


def run_rounds(aggregator: Aggregator, clients: Sequence[Client]) -> Aggregate:
    """Return the result that the clients would be sent, and the last match's assignments.

    Raises:
        InputError: Naming the first client that cannot take part. None is left out in silence.
    """
    if not clients:
        raise InputError("Expected at least one client, got none.")
    state: Arrays = {}
    assignments: Sequence[Tensor] | None = None
    for _ in range(aggregator.num_rounds):
        if (stage := aggregator.next_stage(state)) is None:
            break
        request = aggregator.request(stage, state)
        replies: list[Arrays] = []
        for index, client in enumerate(clients):
            with naming(index):
                replies.append(client.reply(stage, request))
                aggregator.check(stage, state, replies[-1])
                expected, got = (aggregator.layout(stage, replies[j]) for j in (0, -1))
                if got != expected:
                    raise InputError(f"expected {expected}, like client 0; got {got}.")
        outcome = aggregator.aggregate(stage, state, replies)
        state, assignments = outcome.state, outcome.assignments or assignments
    return Aggregate(aggregator.result(state), assignments)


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
    """Start the message of any `InputError` in the block with the client's index."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"Client {client}: {error}") from error
