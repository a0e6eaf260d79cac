"""Parameter sets exported by other tools: one file a client, one row an atom."""

import io
import json
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from torch_spahm._inputs import read_atoms
from torch_spahm.datasets._cells import name_key
from torch_spahm.datasets._table import read_numbers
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
)


class ParameterSets(NamedTuple):
    """One (L_j, D) tensor a file, and the columns' names if any file gives them."""

    atoms: list[Tensor]
    columns: list[str] | None


def read_parameter_sets(
    paths: Iterable[Path],
    *,
    key: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
) -> ParameterSets:
    """Read each file, and line named columns up with those of the first file that has names.

    Args:
        key: The array to take from a file that holds several.
    """
    sets: list[Tensor] = []
    first: tuple[Path, list[str]] | None = None
    for path in paths:
        if load := _LOADERS.get(path.suffix.lower()):
            sets.append(read_atoms(_array(path, load, key), str(path)))
            continue
        table = read_numbers(path, header=header, decimal=decimal)
        if len(table) and all(isinstance(name, str) for name in table.columns):
            first = first or (path, list(table.columns))
            table = table.iloc[:, _positions(path, list(table.columns), *first)]
        sets.append(read_atoms(table.to_numpy(np.float64), str(path)))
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


def _array(path: Path, load: Callable[[bytes], Any], key: str | None) -> Any:
    try:
        content = load(path.read_bytes())
    except json.JSONDecodeError as error:
        raise FormatError(f"{path} is damaged, or is not JSON: {error}.") from error
    except _DAMAGE as error:
        raise FormatError(
            f"{path}: expected plain arrays in {path.suffix} format, but the file is damaged, of "
            "another kind, or holds Python objects, which are never loaded."
        ) from error
    if not isinstance(content, Mapping):
        return content
    if key is None and len(content) == 1:
        return next(iter(content.values()))
    if key not in content:
        names = ", ".join(map(str, list(content)[:12])) + ", ..." * (len(content) > 12)
        raise InputError(f"{path} holds {names or 'no arrays'}. Choose one array with --key.")
    return content[key]


def _numpy(data: bytes) -> Any:
    content = np.load(io.BytesIO(data), allow_pickle=False)
    return content if isinstance(content, np.ndarray) else dict(content)


def _torch(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


_LOADERS: dict[str, Callable[[bytes], Any]] = {
    ".npy": _numpy,
    ".npz": _numpy,
    ".pt": _torch,
    ".pth": _torch,
    ".safetensors": safetensors.torch.load,
    ".json": json.loads,
}
