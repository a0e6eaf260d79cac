"""The local move: take a client's atoms out, and put them back where they fit best."""

import numpy as np
from torch import Tensor

from torch_spahm.search.assignment import assign
from torch_spahm.search.clients import Batch, Floats, Indices, send, take, to_host
from torch_spahm.search.state import MIN_GAIN, State, joining_gains, with_empty_block


def rematch(state: State) -> State:
    """Move the clients that can do better. Return `state` itself if none can.

    All move at once if that raises the log joint, or else the better half, and so on. The best
    client alone always raises it, so the fixed points are those of one-client-at-a-time steps.
    """
    targets, rises = best_responses(state)
    movers = np.argsort(-rises, kind="stable")[: np.count_nonzero(rises > MIN_GAIN)]
    while len(movers):
        moving = np.zeros(len(rises), dtype=bool)
        moving[movers] = True
        labels = np.where(moving[state.clients.owners], targets, state.labels)
        moved = state.relabel(_without_chases(state, labels))
        if moved.log_joint > state.log_joint + MIN_GAIN:
            return moved
        movers = movers[: len(movers) // 2]
    return state


def best_responses(state: State) -> tuple[Indices, Floats]:
    """Solve each client's assignment with all the other clients held fixed.

    Returns:
        Each atom's best block, or -1 for a new one, (N,), and the rise in the log joint if that
        client alone moved, (J,).
    """
    clients = state.clients
    targets, rises = state.labels.copy(), np.zeros(len(clients))
    columns, counts = with_empty_block(state.blocks, state.counts)
    for batch in clients.batches(len(columns)):
        gains, current = _gains_without_own_client(state, batch, columns, counts)
        restless = np.flatnonzero(
            (batch.real & (to_host(gains.amax(-1)) > current + MIN_GAIN)).any(1)
        )
        if len(restless):
            rows, real = batch.rows[restless], batch.real[restless]
            best, values = assign(gains[send(restless, gains)], real)
            targets[rows[real]] = best[real]
            rises[clients.owners[rows[:, 0]]] = ((values - current[restless]) * real).sum(1)
    stays_alone = (targets < 0) & (state.counts[state.labels] == 1)
    return np.where(stays_alone, state.labels, targets), rises


def _gains_without_own_client(
    state: State, batch: Batch, columns: Tensor, counts: Indices
) -> tuple[Tensor, Floats]:
    """Return all gains, (c, n, L + 1), and those of the present assignment, (c, n).

    One product scores every atom against the blocks as they stand. Only the n blocks that hold one
    of the client's own atoms are wrong in it, and a second, small product replaces them.
    """
    family, atoms = state.family, batch.statistics
    gains = joining_gains(family, atoms, columns, state.prior.gains[counts])

    own = state.labels[batch.rows]
    others = counts[own] - 1
    prior_gains = np.where(others > 0, state.prior.gains[others], -np.inf)
    corrected = joining_gains(family, atoms, take(columns, own).sub_(atoms), prior_gains)
    gains.scatter_(2, send(own, gains).unsqueeze(1).expand_as(corrected), corrected)

    staying = to_host(corrected.diagonal(dim1=1, dim2=2))
    return gains, np.where(others > 0, staying, to_host(gains[..., -1]))


def _without_chases(state: State, labels: Indices) -> Indices:
    """Keep two lone atoms that each move to the other's block from passing on the way."""
    leaving = np.flatnonzero((state.counts[state.labels] == 1) & (labels != state.labels))
    vacated = np.zeros(len(state.counts), dtype=bool)
    vacated[state.labels[leaving]] = True
    waiting = leaving[vacated[labels[leaving]] & (labels[leaving] > state.labels[leaving])]
    labels[waiting] = state.labels[waiting]
    return labels
