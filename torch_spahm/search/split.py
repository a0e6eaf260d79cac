"""Split: cut a block in two."""

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families.base import Family
from torch_spahm.search.clients import Indices, send, to_host
from torch_spahm.search.state import State
from torch_spahm.search.transfer import transfer

_REFINEMENTS = 2


def split(state: State) -> State:
    """Try a two-way clustering of each block."""
    return transfer(state, *_halves(state))


def shatter(state: State) -> State:
    """Split every block, even at a loss: the halves may then draw in atoms from elsewhere."""
    rows, targets = _halves(state)
    labels = state.labels.copy()
    labels[rows] = targets
    return state.relabel(labels)


def _halves(state: State) -> tuple[Indices, Indices]:
    """Return the rows of one half of each block, and a new label for each such half."""
    clients = state.clients
    narrow = state.labels.astype(np.min_scalar_type(len(state.counts)))  # allows a radix sort
    members = np.argsort(narrow, kind="stable")
    leaving = np.zeros(len(members), dtype=bool)
    for batch in clients.padded(members, state.counts, 2):
        second = _bisect(state.family, batch.statistics, send(batch.real, state.blocks))
        leaving[batch.rows[to_host(second)]] = True
    rows = np.flatnonzero(leaving)
    return rows, state.labels[rows] + len(state.counts)


def _bisect(family: Family, atoms: Tensor, real: Tensor) -> Tensor:
    """Flag one side, (c, n), of each padded block of `atoms`, (c, n, S)."""
    weights = real.to(atoms.dtype).unsqueeze(1)
    whole = weights @ atoms
    # The sides grow from the block's strangest atom and from the atom least like that one.
    first = _worst_fitting(family, atoms, whole)
    sides = torch.cat([first, _worst_fitting(family, atoms, first)], dim=1)
    for refinement in range(_REFINEMENTS + 1):
        fit = family.log_predictive(atoms, sides)
        second = (fit[..., 1] > fit[..., 0]) & real
        if refinement < _REFINEMENTS:
            part = second.to(atoms.dtype).unsqueeze(1)
            sides = torch.cat([weights - part, part], dim=1) @ atoms
    return second


def _worst_fitting(family: Family, atoms: Tensor, block: Tensor) -> Tensor:
    worst = family.log_predictive(atoms, block).argmin(1, keepdim=True)
    return atoms.gather(1, worst.expand(-1, -1, atoms.shape[2]))
