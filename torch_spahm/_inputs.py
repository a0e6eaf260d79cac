"""Turning what the user passed into checked float64 tensors."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor

from torch_spahm._checks import (
    MAX_MAGNITUDE,
    convert_array,
    first_unbounded,
    require_count,
    require_real,
)
from torch_spahm.errors import InputError
from torch_spahm.families import Family

MAX_CLIENTS = 1_000_000
MAX_ATOMS_PER_CLIENT = 10_000
MAX_VALUES = 2**28


def read_clients(local_atoms: Iterable[Any]) -> tuple[list[Tensor], list[str] | None]:
    """Return one (L_j, D) tensor a client, without copying, and the columns' names if all agree."""
    if isinstance(local_atoms, Mapping | str | bytes) or not isinstance(local_atoms, Iterable):
        raise TypeError(
            "Expected a sequence with one (atoms, columns) array for each client, "
            f"got {type(local_atoms).__name__}."
        )
    given, names, values = [], {}, 0
    for index, atoms in enumerate(local_atoms):
        if hasattr(atoms, "columns") and len(atoms):
            names[index] = list(atoms.columns)
        given.append(_table(atoms, f"Client {index}"))
        values += math.prod(given[-1].shape)
        if index == MAX_CLIENTS or values > MAX_VALUES:
            raise InputError(
                f"Client {index} takes the input over the limit of {MAX_CLIENTS:,} clients "
                f"and {MAX_VALUES:,} values in all."
            )
    clients = [_as_tensor(atoms) for atoms in given]
    if not clients:
        raise InputError("Expected at least one client, got no clients.")
    _check_column_order(names)

    widths = [(index, atoms.shape[1]) for index, atoms in enumerate(given) if atoms.shape[0]]
    first, width = widths[0] if widths else (0, max(atoms.shape[1] for atoms in clients))
    for index, other in widths:
        if other != width:
            raise InputError(
                f"Client {index}: expected atoms of width {width}, as client {first} has, "
                f"got width {other}."
            )
    own = next(iter(names.values()), [])
    is_named = all(isinstance(name, str) for name in own) and all(n == own for n in names.values())
    shaped = [atoms if atoms.numel() else atoms.reshape(0, width) for atoms in clients]
    return shaped, own if own and is_named else None


def _check_column_order(names: dict[int, list[Any]]) -> None:
    """Refuse data frames, by client, that have the same columns in different orders."""
    first: dict[frozenset[Any], int] = {}
    for index, own in names.items():
        other = first.setdefault(frozenset(own), index)
        if own != names[other]:
            raise InputError(
                f"Client {index}: expected the columns {names[other]}, as client {other} has, "
                f"got {own}. Columns are compared by position, so put them in one order."
            )


def read_atoms(atoms: Any, who: str) -> Tensor:
    """Return one client's atoms as an (L_j, D) tensor. Errors start with `who`."""
    return _as_tensor(_table(atoms, who))


def _table(atoms: Any, who: str) -> Any:
    """Check the shape and the type, without copying a tensor, an array or a sparse matrix."""
    if isinstance(atoms, Tensor) or issparse(atoms):
        require_real(atoms, who)
    else:
        atoms = _as_array(atoms, who)
    shape = tuple(atoms.shape)
    if shape == (0,):
        atoms = atoms.reshape(0, 0)
    elif len(shape) != 2 or (shape[0] and not shape[1]):
        raise InputError(
            f"{who}: expected atoms of shape (atoms, columns), got shape {shape}. "
            "One atom is [[x, y]], and one-dimensional atoms are [[x], [y]]."
        )
    elif shape[0] > MAX_ATOMS_PER_CLIENT or shape[0] * shape[1] > MAX_VALUES:
        raise InputError(
            f"{who}: got shape {shape}, over the limit of {MAX_ATOMS_PER_CLIENT:,} atoms a client "
            f"and {MAX_VALUES:,} values in all."
        )
    return atoms


def _as_tensor(atoms: Any) -> Tensor:
    if isinstance(atoms, Tensor):
        return atoms.detach().to_dense()
    if issparse(atoms):
        atoms = atoms.toarray()
    dtype = np.float32 if atoms.dtype.kind == "f" and atoms.itemsize <= 4 else np.float64
    return torch.from_numpy(np.require(atoms, dtype, ["C", "W"]))


def _as_array(atoms: Any, who: str) -> np.ndarray:
    if isinstance(atoms, list | tuple):
        atoms = [row.tolist() if isinstance(row, Tensor) else row for row in atoms]
        rows = (row for row in atoms if isinstance(row, list | tuple | np.ndarray))
        widths = [len(row) for row in rows if getattr(row, "shape", None) != ()]
        for row, width in enumerate(widths):
            if width != widths[0]:
                raise InputError(
                    f"{who}, row {row}: expected width {widths[0]}, as row 0 has, got {width}."
                )
    array = convert_array(atoms, who, np.asarray, "a table of numbers: {}")
    if array.dtype == object:
        _check_cells(array, who)
    else:
        require_real(array, who)
    return array


def _check_cells(objects: np.ndarray, who: str) -> None:
    """Name the first cell that is no number. A data frame of mixed types yields such arrays."""
    if objects.size > MAX_VALUES:
        return  # refused by its shape
    for place, cell in np.ndenumerate(objects):
        is_number: bool = isinstance(cell, Real | np.bool_)
        if not (is_number and abs(cell) <= MAX_MAGNITUDE):
            where = ", row {}, column {}".format(*place) if objects.ndim == 2 else ""
            raise InputError(
                f"{who}{where}: expected real numbers within ±{MAX_MAGNITUDE}, "
                f"got {reprlib.repr(cell)}."
            )


def stack(clients: list[Tensor], device: torch.device, who: str = "Client {}") -> Tensor:
    """Return all atoms as one finite float64 table, (N, D), on `device`."""
    if all(atoms.is_cpu for atoms in clients):
        atoms = torch.cat([atoms.double() for atoms in clients]).to(device)  # in one upload
    else:
        # Moved first and widened after, as not every device has float64.
        atoms = torch.cat([atoms.to(device).double() for atoms in clients])
    if place := first_unbounded(atoms):
        row, column = place
        value = atoms[row, column].item()
        raise InputError(
            f"{locate(clients, row, who)}, column {column}: expected a finite number within "
            f"±{MAX_MAGNITUDE}, got {'NaN' if np.isnan(value) else value}."
        )
    _unround_constants(atoms, clients)
    return atoms


def _unround_constants(atoms: Tensor, clients: list[Tensor]) -> None:
    """Keep a column constant, in place, though some clients hold it rounded to float32.

    The search ignores units, so it would take the rounding for a gulf between the two groups.
    """
    rounded = [own.dtype == torch.float32 for own in clients]
    if all(rounded) or not any(rounded):
        return
    rows = torch.from_numpy(np.repeat(rounded, [len(own) for own in clients])).to(atoms.device)
    if rows.any() and not rows.all():
        exact = atoms[~rows][0]
        expected = torch.where(rows.unsqueeze(1), exact.float().double(), exact)
        constant = (atoms == expected).all(0)
        atoms[:, constant] = exact[constant]


def check_support(
    family: Family, atoms: Tensor, clients: list[Tensor], who: str = "Client {}"
) -> None:
    """Refuse stacked atoms, (N, D), that the family cannot have produced."""
    if len(atoms) and (found := family.violation(atoms)):
        column = "" if found.column is None else f", column {found.column}"
        raise InputError(f"{locate(clients, found.row, who)}{column}: {found.reason}")


def check_num_atoms(num_atoms: int, sizes: np.ndarray) -> None:
    """Refuse a number of global atoms that clients of these sizes, (J,), cannot be matched to."""
    require_count(num_atoms, "num_atoms")
    if num_atoms < sizes.max():
        raise InputError(
            f"num_atoms: expected at least {sizes.max()}, got {num_atoms}. Client {sizes.argmax()} "
            f"has {sizes.max()} atoms, and no two atoms of one client are copies of the same atom."
        )
    if num_atoms > sizes.sum():
        raise InputError(
            f"num_atoms: expected at most {sizes.sum()}, got {num_atoms}. The clients have only "
            f"{sizes.sum()} atoms in all, and every global atom needs a copy."
        )


def locate(clients: list[Tensor], row: int, who: str) -> str:
    """Name the client, and its own row, behind a row of the stacked table."""
    ends = np.cumsum([len(atoms) for atoms in clients])
    client = int(np.searchsorted(ends, row, side="right"))
    return f"{who.format(client)}, row {row - ends[client] + len(clients[client])}"


def working_device(clients: list[Tensor], device: torch.device | str | None) -> torch.device:
    """Return `device`, or else the one that the atoms are on."""
    if device is None:
        found = {atoms.device for atoms in clients if atoms.numel()} or {clients[0].device}
        if len(found) > 1:
            names = ", ".join(sorted(map(str, found)))
            raise InputError(f"The atoms are on several devices ({names}). Pass `device`.")
        device = found.pop()
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Expected a device such as 'cpu' or 'cuda', got {device!r}.") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"Expected a CPU or CUDA device, got {device}. Pass device='cpu'.")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("Got device 'cuda', but PyTorch finds no GPU. Pass device='cpu'.")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"Expected a device from cuda:0 to cuda:{count - 1}, got {device}.")
    return device


def result_dtype(clients: list[Tensor]) -> torch.dtype:
    """Return float32 if all atoms came as floats of at most that size, or else float64."""
    given = [atoms for atoms in clients if atoms.numel()] or clients
    single = all(atoms.is_floating_point() and atoms.element_size() <= 4 for atoms in given)
    return torch.float32 if single else torch.float64
