"""The mocap6 motion-capture sequences, from their publisher's MATLAB file or from CSV files."""

import re
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from torch_spahm._storage import PathLike
from torch_spahm.datasets._files import decompressed, reporting_damage
from torch_spahm.datasets._table import Spelling, Table, read_columns
from torch_spahm.errors import FormatError, InputError

CHANNELS = (
    "root.ty",
    "lowerback.rx",
    "lowerback.ry",
    "upperneck.ry",
    "rhumerus.rz",
    "rradius.rx",
    "lhumerus.rz",
    "lradius.rx",
    "rtibia.rx",
    "rfoot.rx",
    "ltibia.rx",
    "lfoot.rx",
)

_PUBLISHED_NAME = "mocap6.mat"
_SOURCE = "https://github.com/michaelchughes/mocap6dataset"
_SEQUENCE_FILE = re.compile(r"([0-9]+_[0-9]+)\.csv(\.gz)?", re.IGNORECASE)
_NOT_MATLAB = (MatReadError, NotImplementedError, OSError, zlib.error)
_NOT_MOCAP = (IndexError, KeyError, TypeError, ValueError)


def read_mocap(path: PathLike) -> pd.DataFrame:
    """Read the six labelled exercise recordings of Fox, Hughes, Sudderth and Jordan (2014).

    Args:
        path: mocap6.mat or a folder that holds it. Or a folder of ``<subject>_<trial>.csv`` files
            with the 12 channels and ``label``, and optionally labels.csv with ``label,name``.

    Returns:
        One row a frame, in time order: ``subject``, ``sequence``, ``label`` (an integer),
        ``action`` (its name), and the 12 channels from ``root.ty`` to ``lfoot.rx``.

    Raises:
        InputError: Naming the file and the cause.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Get {_PUBLISHED_NAME} from {_SOURCE}.")
    if path.is_dir():
        path = _find(path, _PUBLISHED_NAME) or path
    sequences, actions = _read_folder(path) if path.is_dir() else _read_matlab(path)
    tables = []
    for name, values in sorted(sequences.items()):
        labels = values[:, -1]
        if not len(values) or not np.isfinite(values).all() or (labels % 1).any():
            raise FormatError(
                f"{path}, sequence {name}: expected at least one frame, with finite numbers and "
                "a whole label in each."
            )
        columns = {
            "subject": name.partition("_")[0],
            "sequence": name,
            "label": labels.astype(np.int64),
            "action": [actions.get(label, f"{label:.0f}") for label in labels],
        }
        tables.append(pd.DataFrame(columns | dict(zip(CHANNELS, values[:, :-1].T, strict=True))))
    return pd.concat(tables, ignore_index=True)


def _find(folder: Path, *names: str) -> Path | None:
    """Return the file with one of these names, in any letter case."""
    found = (path for path in sorted(folder.iterdir()) if path.name.lower() in names)
    return next(filter(Path.is_file, found), None)


def _read_matlab(path: Path) -> tuple[dict[str, np.ndarray], dict[float, str]]:
    """Return each sequence's channels and labels, (T, 13), and the labels' names."""
    expected = f"{path}: expected {_PUBLISHED_NAME}, as published at {_SOURCE}"
    with path.open("rb") as file:
        try:
            content = loadmat(file, simplify_cells=True)
            order = [list(content["ChannelNames"]).index(name) for name in CHANNELS]
            sequences = {}
            for each in np.atleast_1d(content["DataBySeq"]):
                frames, labels = np.atleast_2d(each["X"])[:, order], np.atleast_1d(each["TrueZ"])
                sequences[str(each["filename"])] = np.column_stack([frames, labels]).astype(float)
            actions = [str(name) for name in np.atleast_1d(content["ActionNames"])]
        except (*_NOT_MATLAB, *_NOT_MOCAP) as error:
            raise FormatError(f"{expected}; got another or a damaged file ({error}).") from error
    if not sequences:
        raise FormatError(f"{expected}; got a file with no sequence.")
    return sequences, dict(enumerate(actions, start=1))


def _read_folder(folder: Path) -> tuple[dict[str, np.ndarray], dict[float, str]]:
    sequences = {}
    for path in sorted(folder.iterdir()):
        if found := _SEQUENCE_FILE.fullmatch(path.name):
            if found[1] in sequences:
                raise InputError(f"{folder} holds sequence {found[1]} twice. Remove {path.name}.")
            table = _read_table(path, (*CHANNELS, "label"))
            sequences[found[1]] = np.column_stack([_numbers(table, c) for c in table.cells.columns])
    if not sequences:
        raise InputError(
            f"{folder}: expected {_PUBLISHED_NAME} or files such as 13_29.csv, got neither. "
            f"Get the data from {_SOURCE}."
        )
    if (labels := _find(folder, "labels.csv", "labels.csv.gz")) is None:
        return sequences, {}
    names = _read_table(labels, ("label", "name"))
    return sequences, dict(zip(_numbers(names, "label"), names.text("name"), strict=True))


def _read_table(path: Path, columns: tuple[str, ...]) -> Table:
    with path.open("rb") as file, reporting_damage(str(path)):
        table = read_columns(decompressed(file), str(path), dict.fromkeys(columns, ()), Spelling())
    if missing := [name for name in columns if name not in table.cells.columns]:
        raise FormatError(f"{path}: expected a column named {missing[0]}, got none.")
    return table


def _numbers(table: Table, column: str) -> np.ndarray:
    values = table.numbers(column)
    for line in table.cells.index[np.isnan(values)][:1]:
        raise FormatError(
            f"{table.name}, line {line}, column {column}: expected a finite number, "
            f"got {table.cells.loc[line, column]!r}."
        )
    return values
