"""Clients that repeat an earlier one, such as a site that was listed twice.

Their atoms agree far more closely than copies do, so they would pass for the only true copies.
"""

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families._columns import Columns
from torch_spahm.search.arrays import Flags, Indices, chunk_rows, send, take, to_host
from torch_spahm.search.clients import Clients

_MOST_CLIENTS = 64
_NUM_PROBES = 8
_CLOSE = 0.05  # of the distance between one client's own atoms
_GAP = 5


def originals(ranks: Indices, clients: Clients) -> Indices:
    """Return each atom's row, (N,), in the first of the consecutive clients that equal its own.

    Equal atoms have equal `ranks`, (N,).
    """
    rows, owners = np.arange(len(ranks)), clients.owners
    differences = np.bincount(owners, ranks != ranks[rows - clients.sizes[owners]])
    repeats = (differences == 0) & (np.diff(clients.sizes, prepend=0) == 0)
    starts = clients.offsets[:-1]
    return rows - (starts - np.maximum.accumulate(np.where(repeats, 0, starts)))[owners]


def near_repeats(atoms: Tensor, clients: Clients) -> Flags:
    """Flag, (J,), the clients whose atoms, (N, D), nearly all lie on those of one that is kept.

    That needs three scales: the repeat, then the other clients' copies, then distinct atoms. With
    two, the repeats are simply good copies. Among many clients, twins seldom meet in the pilot.
    """
    flags = np.zeros(len(clients), dtype=bool)
    if not 2 < len(clients) <= _MOST_CLIENTS:
        return flags
    columns = Columns.of(atoms)
    points = (atoms - columns.mean) * columns.variance.rsqrt()
    distances, spacings = _probe(points, clients, 2)  # a glance settles nearly every case
    if not (distances.min((1, 2)) < _CLOSE * spacings.max(1)).any():
        return flags
    distances, spacings = _probe(points, clients, _NUM_PROBES)
    typical = np.sort(distances, axis=1)[:, -2]  # (J, J): of all but the probe that is furthest
    spacing = np.median(spacings, axis=1)
    close = (typical < _CLOSE * spacing[:, None]) & ((clients.sizes > 2) & (spacing < np.inf))[
        :, None
    ]
    for client in np.flatnonzero(close.any(1))[::-1].tolist():
        twins = close[client] & ~flags
        outside = ~(close[client] | close[:, client])
        copies = np.sort(distances[client][:, outside].min(1, initial=np.inf))[1]
        least = typical[client, twins].min(initial=np.inf)
        flags[client] = _GAP * least < copies < spacing[client]
    return flags


def _probe(points: Tensor, clients: Clients, num_probes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how far some atoms of each client lie from each other client and from their own.

    The shapes are (J, P, J) and (J, P).
    """
    count, steps = len(clients), np.arange(num_probes) * clients.sizes[:, None] // num_probes
    rows = (clients.offsets[:-1, None] + steps).ravel()
    # Clients are padded to one size by repeating their last atom.
    slots = np.minimum(np.arange(clients.sizes.max()), clients.sizes[:, None] - 1)
    members = (clients.offsets[:-1, None] + slots).ravel()
    others, index, found = take(points, members), send(members, points), []
    lengths = others.square().sum(1)
    for own in send(rows, points).split(max(_NUM_PROBES, chunk_rows(points, len(members)))):
        squares = torch.addmm(lengths, points[own], others.T, alpha=-2)
        squares.masked_fill_(own[:, None] == index, torch.inf)
        found.append(squares.view(len(own), count, -1).amin(2) + points[own].square().sum(1, True))
    nearest = to_host(torch.cat(found).clamp_(min=0).sqrt_()).reshape(count, num_probes, count)
    own_client = np.arange(count), slice(None), np.arange(count)
    spacings, nearest[own_client] = nearest[own_client], np.inf
    return nearest, spacings
