"""Checking the sequences that users pass in."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_spahm._checks import (
    MAX_MAGNITUDE,
    as_array,
    convert_array,
    first_unbounded,
    require_real,
)
from torch_spahm._columns import by_name, column_names
from torch_spahm.errors import InputError

Names = list[str] | None


def as_sequence(
    values: Any, name: str = "The sequence", width: int | None = None, columns: Names = None
) -> np.ndarray:
    """Return (T, D) finite float64 frames. A vector is T frames of one channel."""
    frames = convert_array(
        by_name(values, columns, name), name, _on_host, "one table of numbers ({})."
    )
    require_real(frames, name)
    shape = frames.shape
    frames = frames[:, None] if frames.ndim == 1 else frames
    if frames.ndim != 2 or 0 in shape or width not in (None, frames.shape[1]):
        raise InputError(
            f"{name}: expected shape (frames, {width or 'channels'}) with at least one frame, "
            f"got {shape}."
        )
    frames = frames.astype(np.float64)
    if place := first_unbounded(torch.from_numpy(frames)):
        frame, channel = place
        raise InputError(
            f"{name}, frame {frame}, channel {channel}: expected a finite number within "
            f"±{MAX_MAGNITUDE}, got {frames[frame, channel]}. Cut the sequence in two at a gap."
        )
    return frames


def as_sequences(
    values: Any, width: int | None = None, columns: Names = None
) -> tuple[list[np.ndarray], Names]:
    """Read one sequence, or a list or (N, T, D) array of them, all of one width.

    hmmlearn's pair ``(X, lengths)`` is cut into its sequences. Data frames are read by the given
    `columns`, or else by the first one's, which are returned too.
    """
    values = list(values) if isinstance(values, Iterator) else values
    parts = values if isinstance(values, list | tuple) else [values]
    columns = columns or next(filter(None, map(column_names, parts)), None)
    if is_stacked(values):
        frames, lengths = as_sequence(values[0], width=width, columns=columns), values[1]
        lengths = _on_host([len(frames)] if lengths is None else lengths)
        if (lengths < 1).any() or (lengths % 1).any() or lengths.sum() != len(frames):
            raise InputError(
                f"lengths: expected positive integers that sum to the {len(frames)} frames of X, "
                f"got a sum of {lengths.sum():g}. Give each sequence as (frames, channels)."
            )
        return np.split(frames, lengths.cumsum()[:-1].astype(np.int64)), columns
    if isinstance(values, list | tuple):
        if not values:
            raise InputError("Expected at least one sequence, got none.")
        if getattr(values[0], "ndim", None) == 1:
            raise InputError(
                "Expected sequences of shape (frames, channels), got a list of vectors. If each is "
                "a sequence, pass x[:, None] for each; if each is a frame, stack them."
            )
    if _depth(values) < 3:
        return [as_sequence(values, width=width, columns=columns)], columns
    sequences: list[np.ndarray] = []
    for index, each in enumerate(values):
        sequences.append(as_sequence(each, f"Sequence {index}", width, columns))
        width = sequences[0].shape[1]
    return sequences, columns


def is_stacked(values: Any) -> bool:
    """Whether this is frames and then their sequences' lengths, as hmmlearn takes them."""
    if not isinstance(values, list | tuple) or len(values) != 2:
        return False
    frames, lengths = values
    if lengths is None or _depth(lengths) != 1:
        return lengths is None and _depth(frames) == 2
    is_flat = getattr(frames, "ndim", None) == 1 and sum(lengths) == len(frames) > len(lengths)
    is_whole = _on_host(lengths).dtype.kind in "iu"
    return is_flat or (_depth(frames) == 2 and (is_whole or sum(lengths) == len(frames)))


def _depth(values: Any) -> int:
    if isinstance(values, list | tuple):
        return 1 + (_depth(values[0]) if values else 0)
    return getattr(values, "ndim", 0)


def _on_host(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return as_array(values)
