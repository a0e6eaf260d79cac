"""Other ways to bring the states' fine points down to the matched layer's size."""

import numpy as np
import torch

from torch_spahm.gp._maths import fine_points as points
from torch_spahm.gp._maths.fine_layer import FineLayer

_BISECTIONS = 12


def sampled(local: FineLayer, count: int, seed: int) -> FineLayer:
    return local.take(torch.from_numpy(np.random.default_rng(seed).permutation(len(local))[:count]))


def thinned(local: FineLayer, count: int, seed: int) -> FineLayer:
    """Keep each point, the heaviest first, unless a kept one is within a radius set by `count`."""
    order = np.random.default_rng(seed).permutation(len(local))
    order = order[np.argsort(-local.rows.numpy()[order], stable=True)]
    low, high, best = 0.0, 4.0, order
    for _ in range(_BISECTIONS):
        near = local.tree.query_ball_point(local.tree.data, radius := (low + high) / 2)
        is_covered, kept = np.zeros(len(local), dtype=bool), []
        for row in order:
            if not is_covered[row]:
                kept.append(row)
                is_covered[near[row]] = True
        low, high, best = (
            (radius, high, np.array(kept)) if len(kept) >= count else (low, radius, best)
        )
    return local.take(torch.from_numpy(best[:count]))


def clustered(local: FineLayer, count: int, seed: int) -> FineLayer:
    """Do all that the fine layer does, with a plain clustering in place of the match."""
    return points.refitted(points.average(local, points.group(local, count)), local)
