"""Segment an image, and describe its segments as atoms."""

from typing import Any

import numpy as np

from torch_spahm._checks import convert_array, require_count
from torch_spahm.errors import InputError
from torch_spahm.segments._decision import decide, local_optima
from torch_spahm.segments._image import read, resample
from torch_spahm.segments._model import Model, Settings, by_size
from torch_spahm.segments._superpixels import histograms, superpixels


def segment(image: Any, seed: int = 0) -> np.ndarray:
    """Divide an image into connected segments, and find how many there are.

    Args:
        image: (H, W) grey, or (H, W, C) with the channels of grey, grey and alpha, RGB or RGBA.
            An array, a CPU tensor or a Pillow image, read as sRGB and laid over white. Floats run
            from 0 to 1, uint16 to 65535, and other integers to 255. An image of more than about
            154,000 pixels is segmented at that size.
        seed: Draws the search's moves. Global random state is not touched.

    Returns:
        (H, W) int32 labels from 0, the largest segment, with no gaps.

    Raises:
        InputError: For another shape or range, or fewer than 16 pixels a side.

    Warns:
        UserWarning: If the image is nearly black, as 12-bit data in uint16 is.
    """
    require_count(seed, "seed", least=0)
    lab, shape = read(image)
    parts = superpixels(lab)
    if len(parts.areas) == 1:
        return np.zeros(shape, np.int32)
    model = Model(parts, settings := Settings())
    labels = decide(model, local_optima(model, settings.searches, seed), settings.pair_weights)
    return resample(by_size(labels[parts.index]).astype(np.int32), shape)


def describe(image: Any, labels: Any) -> np.ndarray:
    """Return one atom a segment, for `fuse` with ``family=DirichletMultinomial(draws=500)``.

    Args:
        image: As for `segment`.
        labels: (H, W) integers from 0 to K - 1, from `segment` or from anywhere else.

    Returns:
        (K, 1380) rows that sum to 1: a histogram of colour and then one of texture, each with half
        of the mass. They say nothing of where a segment lies, or of its size.

    Raises:
        InputError: For an image that `segment` refuses, or labels that do not fit it.
    """
    lab, shape = read(image)
    labels = convert_array(labels, "labels", np.asarray, "an array of integers ({}).")
    if labels.shape != shape or labels.dtype.kind not in "biu":
        raise InputError(
            f"labels: expected integers of shape {shape}, got {labels.dtype} of {labels.shape}."
        )
    count, index = int(labels.max()) + 1, resample(labels, lab.shape[:2]).astype(np.intp)
    if (found := len(np.unique(index))) != count or labels.min() < 0:
        raise InputError(
            f"labels: expected every label from 0 to {count - 1} and no other, got {found} "
            f"from {int(labels.min())} up. {_remedy(labels, index)}"
        )
    return np.hstack(histograms(lab, index, count)) / 2


def _remedy(labels: np.ndarray, index: np.ndarray) -> str:
    used = np.unique(labels)
    if used[0] != 0 or used[-1] != len(used) - 1:
        return "Renumber them from 0 with no gaps."
    return (
        f"Label {int(np.setdiff1d(used, index)[0])} vanishes when the image is read at "
        f"{index.shape}. Merge such specks with their neighbours."
    )
