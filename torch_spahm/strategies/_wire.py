"""The names used in messages, and tensors to and from Flower's arrays without trusting them."""

import hashlib
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy
from torch import Tensor

from torch_spahm._arrays import as_numpy
from torch_spahm._rounds.state import Upload
from torch_spahm.errors import InputError

CLIENT_ID = "client-id"  # the key under which a client names itself
DELIVER = "deliver"  # the stage of a message that hands over the result and asks for nothing
ROLL_CALL = "spahm_roll_call"  # the action of the query that asks a node for its client id

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_MAX_HEADER_BYTES = 1024
_MAX_DIMENSIONS = 8
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class Limits:
    """The most that one reply may hold. A client that sends more is left out of the round.

    The defaults admit all that the library's own clients send.

    Attributes:
        max_bytes: The size of all its arrays together.
        max_arrays: The number of its arrays.
        max_atoms: The number of its local atoms.
        max_value: The magnitude of any one number, so that sums of squares cannot overflow.
        max_ratio: How many times larger its atoms may be than those of most clients. Beside
            far larger ones, the differences among the rest are lost to rounding. It leaves out
            only a minority, so it cannot judge between two clients.
    """

    max_bytes: int = 2**31
    max_arrays: int = 2**16
    max_atoms: int = 10_000
    max_value: float = 1e30
    max_ratio: float = 1e5

    def __post_init__(self) -> None:
        for field in fields(self):
            if not (value := getattr(self, field.name)) > 0:
                raise InputError(f"Expected a positive {field.name}, got {value!r}.")


def encode(arrays: Mapping[str, Any]) -> ArrayRecord:
    """Serialise tensors on any device, NumPy arrays or nested lists."""
    return ArrayRecord({name: Array(as_numpy(value, name)) for name, value in arrays.items()})


def count_bytes(record: ArrayRecord) -> int:
    return sum(len(array.data) for array in record.values())


def decode(payloads: Mapping[str, bytes], limits: Limits) -> dict[str, Tensor]:
    """Turn a client's .npy payloads into finite CPU tensors, or raise `InputError`."""
    _check_limit(len(payloads), "arrays", limits, "max_arrays")
    _check_limit(sum(map(len, payloads.values())), "bytes", limits, "max_bytes")
    tensors = {}
    for name, payload in payloads.items():
        try:
            _check_name(name)
            tensors[name] = _to_tensor(_view(payload, limits, is_atoms=name == "atoms"), limits)
        except InputError as error:
            raise InputError(f"array {name[:40]!r}: {error}") from error
    return tensors


def read_upload(payloads: Mapping[str, bytes], server_round: int, limits: Limits) -> Upload:
    arrays, digest = decode(payloads, limits), hashlib.sha256()
    for name in sorted(payloads):
        digest.update(name.encode())
        digest.update(payloads[name])
    return Upload(arrays, server_round, digest.hexdigest())


def read_client_id(config: Mapping[str, Any]) -> str | None:
    """Return the name that a client gave itself, if any."""
    value = config.get(CLIENT_ID)
    if value is None:
        return None
    if not isinstance(value, str | int):
        raise InputError(f"expected text or an integer as {CLIENT_ID}, got {type(value).__name__}")
    _check_name(str(value))
    return str(value)


def _view(payload: bytes, limits: Limits, is_atoms: bool) -> np.ndarray:
    """View the payload in place. `numpy.load` would first allocate whatever the header claims."""
    end = payload.find(b"\n", 12, _MAX_HEADER_BYTES) + 1
    shape, fortran_order, dtype, start = _read_header(payload[: end or _MAX_HEADER_BYTES])
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise InputError(f"expected real numbers of at most 64 bits, got dtype {dtype}")
    # An array with no elements fits in any payload, however long its other sides are.
    extent = math.prod(side or 1 for side in shape)
    if len(shape) > _MAX_DIMENSIONS or any(side < 0 or isinstance(side, bool) for side in shape):
        raise InputError(f"its header claims the impossible shape {shape}")
    _check_limit(extent * dtype.itemsize, "bytes by its header", limits, "max_bytes")
    if is_atoms and shape:
        _check_limit(shape[0], "atoms", limits, "max_atoms")
    body = memoryview(payload)[start:]
    if len(body) != (expected := math.prod(shape) * dtype.itemsize):
        raise InputError(f"expected {expected} bytes for shape {shape}, got {len(body)}")
    return np.frombuffer(body, dtype).reshape(shape, order="F" if fortran_order else "C")


@lru_cache(256)  # every site sends the same, and parsing one takes longer than a small array
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return the shape, whether the order is Fortran's, the dtype, and where the values start."""
    stream = io.BytesIO(header)
    try:
        return *_HEADER_READERS[npy.read_magic(stream)](stream), stream.tell()
    except Exception as error:  # the header goes through Python's parser, which raises many kinds
        raise InputError("expected NumPy's .npy format, got an unreadable header") from error


def _to_tensor(values: np.ndarray, limits: Limits) -> Tensor:
    if not np.isfinite(values).all():
        raise InputError("expected finite numbers, got NaN or infinity")
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    _check_limit(largest, "in magnitude", limits, "max_value")
    dtype = values.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:  # torch has little arithmetic for these
        dtype = np.dtype(np.int64 if largest < 2**63 else np.float64)
    return torch.from_numpy(values.astype(dtype, order="C"))


def _check_limit(amount: float, unit: str, limits: Limits, name: str) -> None:
    if amount > (limit := getattr(limits, name)):
        raise InputError(f"expected at most {limit} {unit}, got {amount}; see Limits({name}=...)")


def _check_name(name: str) -> None:
    if len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"expected a name of at most {_MAX_NAME_LENGTH} printable characters")
