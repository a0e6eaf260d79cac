"""From the posterior's local optima to the segments that people are expected to agree with most.

The likeliest partition is a poor answer. Where a boundary is in doubt it leaves it out, and joining
two large regions wrongly costs far more than parting them wrongly.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist, squareform

from torch_spahm.segments._model import Model, compact
from torch_spahm.segments._search import search

BIT = 0.1
"""What a bit of the variation of information costs, in units of the Rand index."""

_MOST_GROUPS = 20
_COHESION = 0.1  # nats, for each of the log odds against an edge along a border of the usual length
_SWEEPS = 6


def local_optima(model: Model, count: int, seed: int) -> list[np.ndarray]:
    """Search from the prior's clusters, and then from random starts."""
    random = np.random.default_rng(seed)
    starts = [model.start(), *(model.random_start(random) for _ in range(count - 1))]
    return [search(model, start, random) for start in starts]


def decide(model: Model, optima: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """Return connected segments, (N,), given the settings' `pair_weights`."""
    if not any(labels.any() for labels in optima):
        return optima[0]  # such as pure noise, whose edges alone would part it
    pieces = np.stack([model.parts.pieces(labels) for labels in optima], axis=1)
    cues = np.c_[pdist(model.prior.loadings, "cosine"), pdist(pieces, "hamming")]
    apart = special.expit(-cues @ weights[:-1] - weights[-1])
    tree, together = linkage(apart, "average"), 1 - squareform(apart)
    cuts = (model.parts.pieces(fcluster(tree, k + 1, "maxclust")) for k in range(_MOST_GROUPS))
    shares = model.parts.areas / model.parts.areas.sum()
    best = max(cuts, key=lambda labels: expected_agreement(labels, together, shares))
    return model.parts.pieces(_tidy(model, best))


def expected_agreement(labels: np.ndarray, together: np.ndarray, shares: np.ndarray) -> float:
    """Return the Rand index less `BIT` times the variation of information, but for a constant.

    The first is its expectation, and the second Jensen's bound on it.

    Args:
        together: (N, N) the chance that a person joins each pair.
        shares: (N,) of the image's area.
    """
    same = labels == labels[:, None]
    size, overlap = same @ shares, (same * together) @ shares
    return float(shares @ (2 * overlap - size - BIT * np.log2(size / overlap**2)))


def _tidy(model: Model, labels: np.ndarray) -> np.ndarray:
    """Give each superpixel to the segment beside it that suits it best, by look and by edge."""
    parts = model.parts
    pull = (0.5 - special.logit(model.edges)).clip(min=0.1)
    graph = parts.graph(_COHESION * pull * parts.lengths / parts.lengths.mean())
    for _ in range(_SWEEPS):
        members = np.eye(labels.max() + 1)[labels]
        ties = graph @ members
        labels = compact(
            np.where(ties > 0, ties + model.appearance.fits(members), -np.inf).argmax(1)
        )
    return labels
