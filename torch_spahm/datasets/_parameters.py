"""Parameter sets exported by other tools: one file a client, one row an atom."""

import io
import json
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import safetensors.torch
import scipy.io
import scipy.sparse
import torch
from torch import Tensor

from torch_spahm._inputs import read_atoms
from torch_spahm.datasets._cells import name_key
from torch_spahm.datasets._files import decompressed, reporting_damage
from torch_spahm.datasets._frames import read_parquet
from torch_spahm.datasets._numbers import FIT_HINT, read_numbers
from torch_spahm.errors import FormatError, InputError

# A header that overstates its array raises MemoryError.
_DAMAGE = (
    pickle.UnpicklingError,
    ValueError,
    EOFError,
    KeyError,
    IndexError,
    MemoryError,
    RuntimeError,
    zipfile.BadZipFile,
    safetensors.SafetensorError,
    scipy.io.matlab.MatReadError,
    OSError,
    TypeError,
    zlib.error,
)
_UNREADABLE = {
    b"MATLAB 7.3": "is in MATLAB's HDF5 format. Save it with save(..., '-v7')",
    b"\x89HDF": "is in HDF5 format. Save the matrix as .npy or CSV",
    b"X\n\0\0": "is in R's own format. Save the matrix with write.csv",
    b"RDX": "is in R's own format. Save the matrix with write.csv",
}
_MANY_ROWS = 100


class ParameterSets(NamedTuple):
    """One (L_j, D) tensor a file, and the columns' names if any file gives them."""

    atoms: list[Tensor]
    columns: list[str] | None


def read_parameter_sets(
    paths: Iterable[Path],
    *,
    key: str | None = None,
    header: bool | None = None,
    index: bool | None = None,
    decimal: str | None = None,
) -> ParameterSets:
    """Read each file, and line named columns up with those of the first file that has names.

    Args:
        key: The array to take from a file that holds several.
    """
    sets: list[Tensor] = []
    first: tuple[Path, list[str]] | None = None
    longest = (0, Path())
    for path in paths:
        table = _load(path, key)
        if table is None:
            table = read_numbers(path, header=header, index=index, decimal=decimal)
        if isinstance(table, pd.DataFrame):
            if len(table) and all(isinstance(name, str) for name in table.columns):
                first = first or (path, list(table.columns))
                table = table.iloc[:, _positions(path, list(table.columns), *first)]
            longest = max(longest, (len(table), path))
            table = table.to_numpy()
        sets.append(read_atoms(table, str(path)))
    if longest[0] >= _MANY_ROWS:
        message = f"{longest[1]} has {longest[0]:,} rows, each taken for one atom. {FIT_HINT}"
        warnings.warn(message, stacklevel=2)
    return ParameterSets(sets, first[1] if first else None)


def _positions(path: Path, names: list[str], first: Path, wanted: list[str]) -> list[int]:
    for spelling in (str, name_key):
        keys, wanted_keys = [*map(spelling, names)], [*map(spelling, wanted)]
        if keys == wanted_keys:
            return list(range(len(keys)))
        if sorted(keys) == sorted(set(wanted_keys)) and len(keys) == len(wanted_keys):
            return [keys.index(each) for each in wanted_keys]
    odd = [n for n in (*wanted, *names) if (name_key(n) in keys) != (name_key(n) in wanted_keys)]
    cause = f"only one of them has {odd[0]!r}" if odd else "a name is repeated"
    raise InputError(
        f"{path}: expected the columns of {first}, but {cause}. "
        "Give them the same names, or remove the header to go by position."
    )


def _load(path: Path, key: str | None) -> Any:
    """Return the file's matrix or frame, or None if it is text or a workbook."""
    if (frame := read_parquet(path)) is not None:
        return frame
    with path.open("rb") as file, reporting_damage(str(path)):
        data = decompressed(file).read()
    for magic, fault in _UNREADABLE.items():
        if data.startswith(magic):
            raise FormatError(f"{path} {fault}.")
    if (load := _loader(data, path.suffix.lower())) is None:
        return None
    try:
        content = load(data)
    except json.JSONDecodeError as error:
        raise FormatError(f"{path} is damaged, or is not JSON: {error}.") from error
    except _DAMAGE as error:
        raise FormatError(
            f"{path}: expected plain arrays in {path.suffix} format, but the file is damaged, of "
            "another kind, or holds Python objects, which are never loaded."
        ) from error
    return _chosen(path, dict(_leaves(content)), key) if isinstance(content, Mapping) else content


def _loader(data: bytes, suffix: str) -> Callable[[bytes], Any] | None:
    """Go by the content first: checkpoints have any suffix, and a .mat file may be text."""
    first_member = data[:256] if data.startswith(b"PK\x03\x04") else b""
    if data.startswith(b"\x80") or b"/data.pkl" in first_member:
        return _torch
    if data.startswith(b"\x93NUMPY") or b".npy" in first_member:
        return _numpy
    if data.startswith(b"MATLAB 5") or (suffix == ".mat" and b"\0\0" in data[:4]):
        return _matlab
    return _BY_SUFFIX.get(suffix)


def _leaves(content: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _chosen(path: Path, content: dict[str, Any], key: str | None) -> Any:
    # A count or a name that is saved beside the matrix is no rival to it.
    arrays = [n for n, v in content.items() if isinstance(v, list) or getattr(v, "ndim", 0) > 0]
    found = (arrays or list(content)) if key is None else [n for n in content if n == key]
    found = found or [name for name in content if name.endswith(f".{key}")]
    if len(found) != 1:
        names = ", ".join(list(content)[:12]) + ", ..." * (len(content) > 12)
        raise InputError(f"{path} holds {names or 'no arrays'}. Choose one array with --key.")
    return content[found[0]]


def _numpy(data: bytes) -> Any:
    content = np.load(io.BytesIO(data), allow_pickle=False)
    if not isinstance(content, np.ndarray):
        return dict(content)
    return pd.DataFrame(content) if content.dtype.names else content


def _torch(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _matlab(data: bytes) -> Any:
    def plain(value: np.ndarray) -> Any:
        if scipy.sparse.issparse(value):
            return scipy.sparse.csr_array(value).toarray()
        if value.dtype.names and value.size == 1:  # a struct
            return {name: plain(value[name].item()) for name in value.dtype.names}
        return value.item() if value.size == 1 else value

    content = scipy.io.loadmat(io.BytesIO(data))
    return {name: plain(value) for name, value in content.items() if not name.startswith("__")}


def _json(data: bytes) -> Any:
    """Read nested lists, or a frame as pandas and R write it: by rows, by columns or split."""
    content = json.loads(data)
    if isinstance(content, dict) and content.keys() - {"index"} == {"columns", "data"}:
        return pd.DataFrame(content["data"], columns=content["columns"])
    parts = list(content.values()) if isinstance(content, dict) else content
    if isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts):
        is_flat = all(isinstance(cell, int | float) for part in parts for cell in part.values())
        return pd.DataFrame(content) if is_flat else content
    return content


_BY_SUFFIX: dict[str, Callable[[bytes], Any]] = {
    ".npy": _numpy,
    ".npz": _numpy,
    ".pt": _torch,
    ".pth": _torch,
    ".safetensors": safetensors.torch.load,
    ".json": _json,
}
