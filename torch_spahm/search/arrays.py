"""The search's arrays: NumPy's on a CPU, where each call costs less, and tensors on a device.

Most of the search uses what the two have in common, and this module covers the rest. On tensors,
only `fetch` and `flagged` wait for the device. Values are float64, and indices are int64.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = Any
"""Either kind. All the arrays of one search are of the same kind, and on the same device."""

# These are always on the host.
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_COMPILED_FOR = ("cpu",)
_WORK_FOR_A_THREAD = 2**21  # values, which take about ten times as long as starting one


def working(values: Tensor) -> Array:
    """Return a tensor as the kind of array that the search uses where it is."""
    values = values.detach()
    return np.ascontiguousarray(values.numpy()) if values.device.type in _COMPILED_FOR else values


def as_tensor(values: Array) -> Tensor:
    return torch.from_numpy(values) if on_host(values) else values


def on_host(values: Array) -> bool:
    return isinstance(values, np.ndarray)


def library(like: Array) -> Any:
    """Return NumPy or torch, for the functions that have one name and meaning in both."""
    return np if on_host(like) else torch


def twin(loop: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a step in torch a compiled `loop`, which does the same if its first array is NumPy's.

    That pays where the step takes many passes over memory, or does work that a loop can skip.
    """

    def decorate(step: Any) -> Any:
        @wraps(step)
        def either(*arguments: Any) -> Any:
            return (loop if isinstance(arguments[0], np.ndarray) else step)(*arguments)

        return either

    return decorate


def send(values: np.ndarray, like: Array) -> Array:
    """Put host values beside `like`."""
    if on_host(like):
        return values
    return torch.from_numpy(values).to(like.device, non_blocking=like.is_cuda)


def to_host(values: Array) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def fetch(*arrays: Array) -> tuple[Any, ...]:
    """Bring arrays, or single values, to the host in one wait."""
    if not isinstance(arrays[0], Tensor):
        return arrays
    flat = to_host(torch.cat([each.flatten().double() for each in arrays]))
    parts = np.split(flat, np.cumsum([each.numel() for each in arrays[:-1]], dtype=np.int64))
    return tuple(
        part.reshape(each.shape).astype(float if each.is_floating_point() else np.int64)
        for part, each in zip(parts, arrays, strict=True)
    )


def flagged(flags: Array) -> Array:
    """Return the positions, (n,), of the true `flags`, (N,). A device is waited for."""
    return flags.nonzero()[0] if on_host(flags) else flags.nonzero()[:, 0]


def at_least(flags: Array) -> Array:
    """Like `flagged`, where more work does no harm: a device returns all, and so need not wait."""
    return flagged(flags) if on_host(flags) else arange(len(flags), flags)


def arange(count: int, like: Array) -> Array:
    return np.arange(count) if on_host(like) else torch.arange(count, device=like.device)


def full(shape: int | tuple[int, ...], value: float, like: Array) -> Array:
    """Return an array of one value, with the type and the place of `like`."""
    if on_host(like):
        found = np.empty(shape, like.dtype)
        found.fill(value)
        return found
    return like.new_full(shape if isinstance(shape, tuple) else (shape,), value)


def copy(values: Array) -> Array:
    return values.copy() if on_host(values) else values.clone()


def take(table: Array, rows: Array) -> Array:
    """Return ``table[rows]`` for rows (n,) from 0 up, by the operation that is fastest at it."""
    if on_host(table):
        return table.take(rows, axis=0)
    return table.index_select(0, send(rows, table) if on_host(rows) else rows)


def select(table: Tensor, flags: Flags) -> Tensor:
    """Return the flagged rows, without a copy if that is all of them."""
    return table if flags.all() else take(table, np.flatnonzero(flags))


def count_labels(labels: Array, size: int) -> Array:
    """Return how often each label from 0 to size - 1 occurs: (n,) to (size,)."""
    if on_host(labels):
        return np.bincount(labels, minlength=size)
    return labels.new_zeros(size).index_add_(0, labels, torch.ones_like(labels))


def total_by_label(values: Array, labels: Array, size: int) -> Array:
    """Sum values, (n,), by their labels, into (size,). The order of each sum is fixed."""
    if on_host(labels):
        return np.bincount(labels, values, size)
    totals = labels.new_zeros(size, dtype=torch.float64)
    return totals.index_put_((labels,), values.double(), accumulate=True)


def chunk_rows(like: Array, values_per_row: int) -> int:
    """Return how many rows to work on at once: a CPU cache's worth, or enough to fill a GPU."""
    budget = 2**17 if on_host(like) or like.is_cpu else 2**26
    return max(1, budget // max(1, values_per_row))


def slices(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def in_threads(work: Callable[[slice], None], count: int, values_per_row: int) -> None:
    """Share out `count` independent rows among as many of torch's threads as they would repay."""
    threads = min(torch.get_num_threads(), count * values_per_row // _WORK_FOR_A_THREAD)
    if threads < 2:
        return work(slice(0, count))
    own, *others = slices(count, -(-count // threads))
    with ThreadPoolExecutor(threads - 1) as pool:
        running = pool.map(work, others)
        work(own)
        list(running)  # raises what they raised
    return None
