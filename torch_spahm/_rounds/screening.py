"""The checks that an upload must pass, alone and beside the other clients'."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from torch_spahm._arrays import Arrays
from torch_spahm._checks import require_shapes
from torch_spahm._columns import read_names
from torch_spahm._rounds.aggregator import Aggregator, is_match
from torch_spahm._rounds.masks.server import Masks
from torch_spahm._rounds.state import ClientId, Match, Upload
from torch_spahm.errors import InputError

# How an error about a list of replies starts. The index means nothing to the reader of the log.
_NAMED_REPLY = re.compile(r"^Client ([0-9]+)[,:] ")
_MAX_REFERENCES = 5


@dataclass
class Screening:
    """One round's uploads, each accepted for as long as nothing is found wrong with it.

    Attributes:
        state: The aggregator's.
        earlier: What is remembered of this stage, which is nothing unless it is a match.
        strict: Whether the first fault raises. The first client then sets the layout.
        masks: Those of a `Sum`. Of a masked reply, only the shapes can be checked.
    """

    aggregator: Aggregator
    state: Arrays
    earlier: Match
    strict: bool
    accepted: dict[ClientId, Upload]
    masks: Masks | None = None
    rejected: dict[ClientId, str] = field(default_factory=dict)

    def run(self, max_ratio: float) -> None:
        # When the first fault raises, the aggregator's checks go first: their errors say more.
        steps = [self._check_atoms, self._check_layouts]
        for step in reversed(steps) if self.strict else steps:
            step()
        self._check_columns()
        if is_match(self.earlier.stage) and max_ratio < math.inf:
            self._check_magnitudes(max_ratio)

    def reject(self, client: ClientId, fault: Exception | str) -> None:
        if self.strict:
            raise blame(client, InputError(fault) if isinstance(fault, str) else fault)
        del self.accepted[client]
        self.rejected[client] = _describe(fault)

    def keep(self, clients: Set[ClientId]) -> dict[ClientId, Upload]:
        """Pass over the uploads of all but these clients, which is no fault of theirs."""
        self.accepted = {c: upload for c, upload in self.accepted.items() if c in clients}
        return self.accepted

    def find_culprits(self) -> dict[ClientId, Exception]:
        """Say whose uploads make the aggregation fail though they passed every check.

        They are those that fail alone, or beside a remembered one. Failing any, an upload may be
        valid in itself but unlike the rest, as counts are among probabilities: then the error names
        it, or it is in a minority that fails beside some other upload.
        """
        replies = {client: upload.arrays for client, upload in self.accepted.items()}

        def failure(*together: Arrays) -> Exception | None:
            try:
                self.aggregator.aggregate(self.earlier.stage, self.state, together)
            except Exception as error:
                return error
            return None

        def failing_beside(*others: Arrays) -> dict[ClientId, Exception]:
            return {c: error for c, own in replies.items() if (error := failure(*others, own))}

        if culprits := failing_beside(*filter(None, [self.earlier.example])):
            return culprits
        clients = sorted(replies, key=lambda client: self.accepted[client].digest)
        error = failure(*(replies[client] for client in clients))
        if isinstance(error, InputError) and (named := _NAMED_REPLY.match(str(error))):
            return {client: error for at, client in enumerate(clients) if at == int(named[1])}
        for reference in clients[:_MAX_REFERENCES]:  # a faulty one fails beside the majority
            if 0 < 2 * len(culprits := failing_beside(replies[reference])) < len(clients):
                return culprits
        return {}

    def _check_layouts(self) -> None:
        stage, example, layouts = self.earlier.stage, self.earlier.example, {}
        for client, upload in list(self.accepted.items()):
            try:
                if self.masks and client in self.masks.masked:
                    layouts[client] = self.aggregator.layout(stage, self.masks.shapes_of(upload))
                    continue
                self.aggregator.check(stage, self.state, upload.arrays)
                layouts[client] = self.aggregator.layout(stage, upload.arrays)
                if self.strict:  # nothing has decoded these, and so checked that they are finite
                    require_shapes(upload.arrays, {k: v.shape for k, v in upload.arrays.items()})
            except Exception as error:  # a check may trip over a reply before it can name the fault
                self.reject(client, error)
        settled = self.aggregator.layout(stage, example) if example else None
        self._hold_to(commonest(layouts.values()) if settled is None else settled, layouts, "")

    def _check_columns(self) -> None:
        """Refuse other columns. Aligned here, the result would come back in the wrong order."""
        named = {}
        for client, upload in list(self.accepted.items()):
            try:
                if names := read_names(upload.arrays):
                    named[client] = str(names)
            except InputError as error:
                self.reject(client, error)
        known = read_names(*(upload.arrays for upload in self.earlier.uploads.values()))
        self._hold_to(str(known) if known else commonest(named.values()), named, "the columns ")

    def _check_atoms(self) -> None:
        if not is_match(self.earlier.stage):
            return
        widths, empty = {}, {}
        for client, upload in list(self.accepted.items()):
            atoms = upload.arrays.get("atoms")
            if atoms is None:
                self.reject(client, f"expected an array 'atoms', got {sorted(upload.arrays)}")
            elif atoms.ndim in (1, 2) and len(atoms) == 0:
                empty[client] = atoms.shape[-1]
            elif atoms.ndim == 2 and atoms.shape[1] > 0:
                widths[client] = atoms.shape[1]
            else:
                self.reject(client, f"expected atoms of shape (L, D), got {tuple(atoms.shape)}")

        example = self.earlier.example
        agreed = example["atoms"].shape[1] if example else commonest((widths or empty).values())
        self._hold_to(agreed, widths, "atoms of width ")
        for client in empty:  # having no atoms, these fit any width
            if agreed:
                upload = self.accepted[client]
                arrays = {**upload.arrays, "atoms": upload.arrays["atoms"].reshape(0, agreed)}
                self.accepted[client] = replace(upload, arrays=arrays)
            else:
                self.reject(client, "it has no atoms, and the other replies settle no width")

    def _check_magnitudes(self, max_ratio: float) -> None:
        """Reject the minority, if any, whose atoms dwarf all the other clients'."""
        fresh = {client: _peak(upload) for client, upload in self.accepted.items()}
        peaks = sorted(filter(None, [*fresh.values(), *map(_peak, self.earlier.uploads.values())]))
        upper_half = pairwise(peaks[len(peaks) // 2 :])
        usual = next((low for low, high in upper_half if high > max_ratio * low), math.inf)
        for client, peak in fresh.items():
            if peak > usual:
                self.reject(
                    client,
                    f"expected atoms of magnitude up to about {usual:.3g} like the other clients, "
                    f"got {peak:.3g}; see Limits(max_ratio=...)",
                )

    def _hold_to(self, agreed: Any, values: Mapping[ClientId, Hashable], noun: str) -> None:
        what = noun or "the layout "
        for client, got in values.items():
            first, wanted = next(iter(values.items()))
            if self.strict and got != wanted:
                self.reject(client, f"expected {noun}{wanted}, like client {first}; got {got}.")
        for client, got in values.items():
            if agreed is None:
                self.reject(client, f"the replies are evenly split; this one has {what}{got}")
            elif got != agreed:
                self.reject(client, f"expected {what}{agreed} like the other clients, got {got}")


def blame(client: ClientId, error: Exception) -> Exception:
    """Start an `InputError`'s message with the client. Any other error gets a note."""
    if isinstance(error, InputError):
        named = type(error)(f"Client {client}: {error}")
        vars(named).update(vars(error))
        return named.with_traceback(error.__traceback__)
    error.add_note(f"This happened for client {client}.")
    return error


def commonest(values: Iterable[Hashable]) -> Any:
    """Return the commonest value, or None on a tie: order must not decide it."""
    ranked = Counter(values).most_common(2)
    if not ranked or (len(ranked) == 2 and ranked[0][1] == ranked[1][1]):
        return None
    return ranked[0][0]


def _describe(fault: Exception | str) -> str:
    if isinstance(fault, InputError | str):
        return _NAMED_REPLY.sub("", str(fault))
    return f"{type(fault).__name__}: {fault}"


def _peak(upload: Upload) -> float:
    atoms = upload.arrays["atoms"]
    return float(atoms.double().abs().max()) if atoms.numel() else 0.0
