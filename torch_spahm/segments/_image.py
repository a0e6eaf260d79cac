"""Check an image, and bring it to the size and colour space that the settings were chosen for."""

import math
import warnings
from typing import Any

import numpy as np
from skimage import color, transform

from torch_spahm._checks import convert_array, require_real
from torch_spahm.errors import InputError

_MIN_SIDE = 16
_MAX_PIXELS = 481 * 321  # a Berkeley photograph
_OVERSAMPLING = 3
_LONG_SIDE = 2000
_NEARLY_BLACK = 1 / 16  # the brightest 12-bit value in uint16
# Their arrays only look like colours and alpha.
_PILLOW_CODES = ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa")


def read(image: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the image in CIELAB, (h, w, 3), shrunk if it is large, and its own (H, W)."""
    if getattr(image, "mode", None) in _PILLOW_CODES:
        image = image.convert("RGBA")
    pixels = convert_array(image, "image", np.asarray, "an array of pixels ({}).")
    if pixels.ndim not in (2, 3) or (pixels.ndim == 3 and not 1 <= pixels.shape[2] <= 4):
        raise InputError(
            f"image: expected shape (H, W), or (H, W, C) with 1 to 4 channels, got {pixels.shape}. "
            "Pass the pixels of one image, with the channels last."
        )
    require_real(pixels, "image")
    shape = pixels.shape[:2]
    if min(shape) < _MIN_SIDE:
        raise InputError(
            f"image: expected at least {_MIN_SIDE} pixels a side, got {shape}. Enlarge it first."
        )
    white = _white(pixels)

    factor = min(1.0, math.sqrt(_MAX_PIXELS / math.prod(shape)))
    target = tuple(max(_MIN_SIDE, round(side * factor)) for side in shape)
    # Sampling first spares a huge image a copy in floating point.
    sampled = resample(pixels, tuple(np.minimum(shape, _OVERSAMPLING * np.array(target))))
    values = np.atleast_3d(sampled).astype(np.float32) / white
    if values.shape[2] in (2, 4):
        values = 1 - values[..., -1:] * (1 - values[..., :-1])  # lay it over white
    if values.min() < values.max() <= _NEARLY_BLACK:
        message = (
            f"image: it is nearly black, as white is {white} for {pixels.dtype}, and contrast is "
            "never stretched. Rescale it to floats from 0 to 1."
        )
        warnings.warn(message, stacklevel=3)
    if values.shape[:2] != target:
        values = _shrink(values, target)
    return color.rgb2lab(np.broadcast_to(values, (*target, 3))), shape


def resample(grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize `grid`, (H, W, ...), to (*shape, ...), taking the nearest entry."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(grid.shape[:2], shape, strict=True)
    )
    return grid[np.ix_(rows, columns)]


def _shrink(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Average `values`, (H, W, C), down to (*shape, C)."""
    if max(shape) <= _LONG_SIDE:
        return transform.resize_local_mean(values, shape, channel_axis=2)
    # scikit-image's weights grow as the square of a side, to gigabytes for a long strip.
    fine = resample(values, tuple(_OVERSAMPLING * side for side in shape))
    return fine.reshape(shape[0], _OVERSAMPLING, shape[1], _OVERSAMPLING, -1).mean((1, 3))


def _white(pixels: np.ndarray) -> int:
    """Return the value that stands for full brightness, which no pixel may exceed."""
    kind = pixels.dtype.kind
    white = 1 if kind in "bf" else 65535 if (kind, pixels.itemsize) == ("u", 2) else 255
    low, high = float(pixels.min()), float(pixels.max())
    if not -1e-3 <= low <= high <= white + 1e-3:  # filters overshoot by a rounding error
        raise InputError(
            f"image: expected {pixels.dtype} values from 0 to {white}, got {low:g} to {high:g}. "
            "Rescale them to floats from 0 to 1."
        )
    return white
