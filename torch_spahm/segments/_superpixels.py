"""Superpixels, their histograms of colour and texture, and the signs of an edge between two."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse, special
from scipy.sparse.csgraph import connected_components
from skimage import segmentation

COLOUR_BINS = (8, 13, 13)  # lightness, green to red, blue to yellow
TEXTURE_BINS = (7, 4)  # the gradient's strength, in octaves, and its direction
_COUNT = 500
_MIN_AREA = 16
_RIM_WEIGHT = 0.02  # a gradient at a region's rim is an edge and not its texture


@dataclass(frozen=True, eq=False)
class Superpixels:
    """N superpixels, and the E pairs of them that touch.

    Attributes:
        index: (h, w), each pixel's superpixel.
        areas: (N,), with a mean of 1.
        histograms: Colour and texture, each (N, B) with rows that sum to 1.
        pairs: (2, E).
        lengths: (E,), of the pairs' borders.
        cues: (E, 7): the distance between the pair's histograms of colour and of texture; the log
            gradient of lightness and of hue along the border; the distance in texture and in hue
            between the two sides' surroundings; and the border's log length.
    """

    index: np.ndarray
    areas: np.ndarray
    histograms: tuple[np.ndarray, np.ndarray]
    pairs: np.ndarray
    lengths: np.ndarray
    cues: np.ndarray

    def graph(self, weights: np.ndarray) -> sparse.csr_array:
        """Return the symmetric (N, N) matrix that has the pairs' `weights`, (E,)."""
        upper = sparse.coo_array((weights, tuple(self.pairs)), (len(self.histograms[0]),) * 2)
        return (upper + upper.T).tocsr()

    def pieces(self, labels: np.ndarray) -> np.ndarray:
        """Give each connected piece of `labels`, (N,), a label of its own."""
        return connected_components(self.graph(np.equal(*labels[self.pairs])))[1]


def superpixels(lab: np.ndarray) -> Superpixels:
    """Cut a CIELAB image, (h, w, 3), into at most about 500 superpixels."""
    index = segmentation.slic(
        lab * [1, 2, 2],  # shadows change the lightness, and seldom the hue
        n_segments=min(_COUNT, lab[..., 0].size // _MIN_AREA),
        compactness=0.07,
        max_num_iter=5,
        sigma=math.sqrt(lab[..., 0].size) / 400,  # blur would fill a small image's superpixels
        convert2lab=False,
        min_size_factor=0.25,
        start_label=0,
    )
    count, flat = index.max() + 1, index.ravel()
    grid = np.arange(index.size).reshape(index.shape)
    sides = np.c_[
        [grid[:, :-1].ravel(), grid[:, 1:].ravel()], [grid[:-1].ravel(), grid[1:].ravel()]
    ]
    sides = sides[:, np.not_equal(*flat[sides])]
    codes = flat[sides].min(0) * count + flat[sides].max(0)
    codes, border, lengths = np.unique(codes, return_inverse=True, return_counts=True)
    pairs = np.stack(np.divmod(codes, count))

    def along_borders(channels: Sequence[int], sigma: float) -> np.ndarray:
        slopes = [ndimage.gaussian_gradient_magnitude(lab[..., c], sigma) for c in channels]
        steepness = sigma * np.linalg.norm(slopes, axis=0).ravel()
        return np.log(np.bincount(border, steepness[sides].mean(0)) / lengths + 0.25)

    shares = histograms(lab, index, count)
    cues = [np.linalg.norm(np.subtract(*np.sqrt(own)[pairs]), axis=1) for own in shares]
    cues += [along_borders([0], sigma=1), along_borders([1, 2], sigma=8)]
    sizes = np.bincount(flat)
    places = np.stack([np.bincount(flat, axis.ravel()) for axis in np.indices(index.shape)], 1)
    near, far = _half_discs(places / sizes[:, None] / math.sqrt(sizes.mean()), sizes, pairs)
    hues = shares[0].reshape(count, COLOUR_BINS[0], -1).sum(1)
    cues += [
        np.linalg.norm((near @ h) ** 0.5 - (far @ h) ** 0.5, axis=1) for h in (shares[1], hues)
    ]
    cues.append(np.log(lengths * len(lengths) / lengths.sum()))
    return Superpixels(index, sizes / sizes.mean(), shares, pairs, lengths, np.stack(cues, axis=1))


def _half_discs(places: np.ndarray, sizes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return weights, (2, E, N), that average the superpixels on either side of each border.

    One superpixel is too small to show a coarse texture. `places`, (N, 2), are in their widths.
    """
    first, second = places[pairs]
    offsets = places - (first + second)[:, None] / 2
    across = (first - second) / np.linalg.norm(first - second, axis=1, keepdims=True).clip(1e-9)
    sides = special.log_expit(np.multiply.outer([4, -4], np.einsum("end,ed->en", offsets, across)))
    return special.softmax(sides + np.log(sizes) - np.square(offsets).sum(2) / 2, axis=2)


def histograms(lab: np.ndarray, index: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the colour and texture, each (count, B), of the regions of `index`, (h, w).

    The bins are fixed, so that different images' histograms can be compared.
    """
    lightness, a, b = np.moveaxis(lab, 2, 0)
    down, across = (ndimage.gaussian_filter(lightness, 0.7, order) for order in ((1, 0), (0, 1)))
    colour = [0.07 * lightness, a / 10 + 5, b / 10 + 5]
    strength = np.log2(np.hypot(down, across) + 0.1) + 2.5
    direction = np.arctan2(down, across) / np.pi * TEXTURE_BINS[1]
    inner = np.where(segmentation.find_boundaries(index), _RIM_WEIGHT, 1.0)
    return (
        _shares(index, count, [*map(_between, colour, COLOUR_BINS)], COLOUR_BINS, 1.0),
        _shares(
            index, count, [_between(strength, TEXTURE_BINS[0]), direction], TEXTURE_BINS, inner
        ),
    )


def _between(position: np.ndarray, bins: int) -> np.ndarray:
    return position.clip(0, bins - 1)


def _shares(
    index: np.ndarray,
    count: int,
    positions: Sequence[np.ndarray],
    bins: tuple[int, ...],
    weights: np.ndarray | float,
) -> np.ndarray:
    """Share each pixel among the bins around it, so that a smooth ramp shows no false steps."""
    totals = np.zeros(count * math.prod(bins))
    lows = [np.floor(position) for position in positions]
    for corner in itertools.product((0, 1), repeat=len(bins)):
        cell, weight = index, weights
        for position, low, step, size in zip(positions, lows, corner, bins, strict=True):
            cell = cell * size + (low + step).astype(int) % size  # directions wrap around
            weight = weight * (1 - np.abs(position - low - step))
        totals += np.bincount(cell.ravel(), np.ravel(weight), len(totals))
    table = totals.reshape(count, -1)
    return table / table.sum(1, keepdims=True).clip(min=1e-12)
