"""What a federation ends with, and the base of every kind's fused model."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torch_spahm._arrays import Arrays, as_tensors
from torch_spahm._rounds.aggregator import MATCH
from torch_spahm._storage import PathLike, read_tensors, write_tensors
from torch_spahm.errors import InputError

_LISTS = ("clients", "lost", "skipped")


class Outcome(dict[str, Tensor]):
    """The tensors that the clients are sent in the end, and what only the server knows of them.

    The `arrays` of a `SPAHMStrategy`'s result have the same attributes.

    Attributes:
        clients: Who is in the result, as text: client ids, or else node ids; or, from
            `run_rounds`, positions in the list.
        assignments: For each of `clients`, the fused rows, (L_j,), of its atoms in the stage
            ``"match"``, or else in the last match. It is empty for a client that missed that.
        matches: Such a list for each matching stage, by the stage's name.
        lost: The clients that failed and are not in the result, or that stopped answering.
        skipped: The stages that were cut short or never reached.
    """

    def __init__(
        self,
        arrays: Arrays,
        clients: Sequence[str],
        matches: Mapping[str, Sequence[Tensor]],
        lost: Sequence[str] = (),
        skipped: Sequence[str] = (),
    ) -> None:
        super().__init__(arrays)
        self.clients, self.matches = list(clients), dict(matches)
        self.lost, self.skipped = list(lost), list(skipped)
        self.assignments = list(matches.get(MATCH, [(), *matches.values()][-1]))


class Fused:
    """A fused model of any kind. Subclass it to compute with its `arrays`, the result's tensors.

    Attributes:
        counts: (L,) how many clients hold each fused atom.
        clients: Who is in it, as in `Outcome`. It is empty on a client, which is not told.
        assignments: One (L_j,) int64 array for each of `clients`: the fused atom that each of its
            own became, or -1 for one that was not kept.
        matches: Such a list for each matching stage, as tensors, by the stage's name.
        lost: The clients that the run lost, as in `Outcome`.
        skipped: The stages that it cut short or never reached.
    """

    counts: Any
    assignments: Sequence[Any] = ()
    clients: Sequence[str] = ()
    matches: Mapping[str, Sequence[Tensor]] = MappingProxyType({})
    lost: Sequence[str] = ()
    skipped: Sequence[str] = ()

    _KIND: ClassVar[str] = "fused"
    _VERSION: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        if cls._KIND == Fused._KIND:  # so that no kind loads another's files
            cls._KIND = f"fused/{cls.__name__}"

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = dict(arrays)
        self.counts = arrays.get("counts")

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Any], assignments: Sequence[Tensor] = (), **options: Any
    ) -> Self:
        """Build the model from its aggregator's result: tensors, or Flower's `ArrayRecord`."""
        fused = cls._read(as_tensors(arrays), **options)
        matches = {MATCH: assignments} if len(assignments) else getattr(arrays, "matches", {})
        known = Outcome({}, matches=matches, **{k: getattr(arrays, k, ()) for k in _LISTS})
        if isinstance(fused.counts, np.ndarray):
            known.assignments = [rows.numpy(force=True) for rows in known.assignments]  # type: ignore[misc]
        vars(fused).update(vars(known))  # some kinds are frozen
        return fused

    def to_arrays(self) -> Outcome:
        """Return what `from_arrays` builds this model from."""
        matches = self.matches or {MATCH: [*map(torch.as_tensor, self.assignments)]}
        return Outcome(self._write(), self.clients, matches, self.lost, self.skipped)

    def save(self, path: PathLike) -> None:
        """Write one versioned safetensors file, atomically."""
        arrays = self.to_arrays()
        matches = {stage: [r.tolist() for r in rows] for stage, rows in arrays.matches.items()}
        fields = {"assignments": matches.pop(MATCH, []), "matches": matches}
        fields |= {name: getattr(self, name) for name in _LISTS}
        write_tensors(path, self._KIND, self._version(), arrays, fields)

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> Self:
        """Read what `save` wrote, onto the CPU, with `from_arrays`' options. Nothing is unpickled.

        Raises:
            FormatError: If the file is damaged, of another kind, or from a newer release.
        """
        _, tensors, fields = read_tensors(path, cls._KIND, cls._VERSION)
        listed = {MATCH: fields.get("assignments"), **fields.get("matches", {})}.items()
        matches = {k: [torch.tensor(own, dtype=torch.int64) for own in v] for k, v in listed if v}
        known = Outcome(tensors, matches=matches, **{k: fields.get(k, ()) for k in _LISTS})
        return cls.from_arrays(known, **options)

    @classmethod
    def _read(cls, arrays: Arrays, **options: Any) -> Self:
        if not arrays:
            raise InputError(
                "Expected an aggregator's result, got no arrays. Did any round succeed?"
            )
        return cls(arrays, **options)

    def _write(self) -> Arrays:
        return self.arrays

    def _version(self) -> int:
        """Return the oldest version of the format that can hold this model."""
        return self._VERSION


def require_result(arrays: Arrays, names: set[str], of: str) -> None:
    """Raise unless `arrays` has what the result `of` an aggregator has."""
    if missing := names - arrays.keys():
        raise InputError(
            f"Expected the result of {of}, got no {', '.join(sorted(missing))} among "
            f"{sorted(arrays)}. Did any round succeed?"
        )
