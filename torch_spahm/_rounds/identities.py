"""Which fused atom of this round is which of the last."""

from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm._rounds.state import Upload

# Columns are measured in units of their noise, but never of less than this share of their variance.
_NOISE_FLOOR = 0.01
_ROWS_AT_ONCE = 1024


def find_predecessors(
    before: Collection[Upload], after: Collection[Upload], num_after: int
) -> list[int]:
    """Return, for each fused atom `after`, its row in the fused set `before`, or -1 if it is new.

    An atom follows the local atoms of unchanged uploads. Failing those, two atoms are the same
    if each is the other's nearest.
    """
    predecessors = [-1] * num_after
    taken = set()
    for old, new in _sharing_members(before, after) + _mutually_nearest(before, after):
        if predecessors[new] < 0 and old not in taken:
            predecessors[new] = old
            taken.add(old)
    return predecessors


def _sharing_members(
    before: Collection[Upload], after: Collection[Upload]
) -> list[tuple[int, int]]:
    earlier = {upload.digest: upload for upload in before if upload.digest}
    shared: Counter[tuple[int, int]] = Counter()
    for upload in after:
        if upload.digest in earlier:
            shared.update(zip(_rows(earlier[upload.digest]), _rows(upload), strict=True))
    return sorted((pair for pair in shared if min(pair) >= 0), key=lambda p: (-shared[p], p))


def _mutually_nearest(
    before: Collection[Upload], after: Collection[Upload]
) -> list[tuple[int, int]]:
    if not all(any(row >= 0 for u in uploads for row in _rows(u)) for uploads in (before, after)):
        return []
    old_rows, old, _ = _centres(before)
    new_rows, new, scale = _centres(after)
    origin = new.mean(0)
    old, new = (old - origin) / scale, (new - origin) / scale
    to_new, to_old = _nearest(old, new), _nearest(new, old)
    mutual = to_old[to_new] == torch.arange(len(old))
    return list(zip(old_rows[mutual].tolist(), new_rows[to_new[mutual]].tolist(), strict=True))


def _centres(uploads: Collection[Upload]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fused rows in use (L,), their members' means (L, D), and a scale (D,)."""
    atoms = torch.cat([upload.arrays["atoms"].cpu().double() for upload in uploads])
    rows = torch.tensor([row for upload in uploads for row in _rows(upload)])
    atoms, rows = atoms[rows >= 0], rows[rows >= 0]
    used, block, counts = rows.unique(return_inverse=True, return_counts=True)
    means = sum_by_label(atoms, block, len(used)) / counts[:, None]
    variance = (atoms - means[block]).square().mean(0) + _NOISE_FLOOR * atoms.var(0, correction=0)
    return used, means, torch.where(variance > 0, variance.sqrt(), 1.0)


def _nearest(points: Tensor, others: Tensor) -> Tensor:
    return torch.cat([torch.cdist(part, others).argmin(1) for part in points.split(_ROWS_AT_ONCE)])


def _rows(upload: Upload) -> list[int]:
    assert upload.assignment is not None
    return upload.assignment.tolist()
