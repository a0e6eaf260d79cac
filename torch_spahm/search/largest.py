"""Each atom's few largest scores. On a CPU this takes a twentieth of the time of `torch.topk`."""

import math

import numpy as np
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import Floats, Indices, twin

_MOST_INSERTED = 32
_LEAST_GROUP = 3


def _largest(scores: Floats, count: int) -> Indices:
    if count > _MOST_INSERTED:
        found = np.argpartition(-scores, count - 1)[:, :count]
        return np.take_along_axis(found, np.argsort(-np.take_along_axis(scores, found, 1)), 1)
    # The largest scores lie in the groups that have the largest maxima. This size makes the two
    # selections, among the groups and then within the chosen ones, about equally costly.
    columns, size = np.ascontiguousarray(scores.T), int(math.sqrt(scores.shape[1] / count / 2))
    if size < _LEAST_GROUP:
        return _insert(columns, count).T
    groups = _insert(_group_maxima(columns, size), count)
    places = _insert(_group_members(columns, groups, size), count)
    return _group_columns(groups, places, size, len(columns))


@twin(_largest)
def largest(scores: Tensor, count: int) -> Tensor:
    """Return the columns of each row's largest scores, best first: (n, L) to (n, count)."""
    return scores.topk(count).indices


@compiled(nogil=True)
def _insert(columns: Floats, count: int) -> np.ndarray:
    """Select from (L, n) into (count, n) by an insertion sort of all n at once, with no branch."""
    tops = np.full((count, columns.shape[1]), -np.inf, columns.dtype)
    found = np.empty((count, columns.shape[1]), np.int32)
    for place in range(count):
        for atom in range(columns.shape[1]):
            found[place, atom] = place  # in case too few scores are finite
    for column in range(len(columns)):
        for place in range(count - 1, 0, -1):
            for atom in range(columns.shape[1]):
                new, above, own = columns[column, atom], tops[place - 1, atom], tops[place, atom]
                upper, holder = found[place - 1, atom], found[place, atom]
                holder, own = np.int32(column) if new > own else holder, new if new > own else own
                found[place, atom] = upper if new > above else holder
                tops[place, atom] = above if new > above else own
        for atom in range(columns.shape[1]):
            new, own, holder = columns[column, atom], tops[0, atom], found[0, atom]
            found[0, atom] = np.int32(column) if new > own else holder
            tops[0, atom] = new if new > own else own
    return found


@compiled(nogil=True)
def _group_maxima(columns: Floats, size: int) -> Floats:
    maxima = np.full((-(-len(columns) // size), columns.shape[1]), -np.inf, columns.dtype)
    for column in range(len(columns)):
        group = np.uintp(column // size)
        for atom in range(columns.shape[1]):
            new, own = columns[column, atom], maxima[group, atom]
            maxima[group, atom] = new if new > own else own
    return maxima


@compiled(nogil=True)
def _group_members(columns: Floats, groups: Indices, size: int) -> Floats:
    """Return the scores, (k · size, n), in each atom's groups, (k, n)."""
    members = np.empty((len(groups) * size, columns.shape[1]), columns.dtype)
    for place in range(len(members)):
        choice, step = np.uintp(place // size), place % size
        for atom in range(columns.shape[1]):
            column = groups[choice, atom] * size + step
            is_real = column < len(columns)
            members[place, atom] = columns[np.uintp(column), atom] if is_real else -np.inf
    return members


@compiled(nogil=True)
def _group_columns(groups: Indices, places: Indices, size: int, length: int) -> Indices:
    """Turn `places` among `_group_members`, (k, n), into columns below `length`, (n, k)."""
    found = np.empty((places.shape[1], len(places)), np.int64)
    for atom in range(len(found)):
        for choice in range(len(places)):
            group, step = divmod(np.uint32(places[choice, atom]), np.uint32(size))
            found[atom, choice] = min(groups[group, atom] * size + step, length - 1)
    return found
