"""A client's decoded reply, and the checks that it must pass beside the other clients'."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from torch import Tensor

from torch_spahm.aggregation import MATCH, Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.strategies._inbox import Inbox
from torch_spahm.strategies._wire import Limits, decode, read_client_id

# How an error about a list of replies starts. The index means nothing to the reader of the log.
_NAMED_REPLY = re.compile(r"^Client ([0-9]+)[,:] ")
_MAX_REFERENCES = 5


@dataclass(frozen=True)
class Upload:
    """One client's reply in one round. `assignment` is set once it has been matched."""

    arrays: Arrays
    server_round: int
    client_id: str | None
    digest: str
    size: int
    assignment: Tensor | None = None

    @classmethod
    def read(
        cls,
        payloads: Mapping[str, bytes],
        config: Mapping[str, Any],
        server_round: int,
        limits: Limits,
    ) -> "Upload":
        arrays = decode(payloads, limits)
        digest = hashlib.sha256()
        for name in sorted(payloads):
            digest.update(name.encode())
            digest.update(payloads[name])
        size = sum(map(len, payloads.values()))
        return cls(arrays, server_round, read_client_id(config), digest.hexdigest(), size)


def screen(
    inbox: Inbox[Upload],
    aggregator: Aggregator,
    stage: str,
    state: Arrays,
    precedent: Arrays | None,
) -> None:
    """Reject the uploads that `aggregator` cannot use.

    `precedent` is an upload kept from an earlier match. New ones will be fused with it, so it
    settles their width and layout; without one, the majority does.
    """
    settled = None
    if stage == MATCH:
        _screen_atoms(inbox, precedent["atoms"].shape[1] if precedent else None)
        settled = aggregator.layout(stage, precedent) if precedent else None
    layouts = {}
    for node, upload in list(inbox.sound.items()):
        try:
            aggregator.check(stage, state, upload.arrays)
            layouts[node] = aggregator.layout(stage, upload.arrays)
        except Exception as error:  # a check may trip over a reply before it can name the fault
            inbox.reject(node, _describe(error))
    _hold_to(_commonest(layouts) if settled is None else settled, layouts, inbox, "the layout")


def screen_sizes(inbox: Inbox[Upload], remembered: Iterable[Upload], max_ratio: float) -> None:
    """Reject the minority, if any, whose atoms dwarf all the other clients'."""
    fresh = {node: _peak(upload) for node, upload in inbox.sound.items()}
    peaks = sorted(filter(None, [*fresh.values(), *map(_peak, remembered)]))
    upper_half = pairwise(peaks[len(peaks) // 2 :])
    usual = next((low for low, high in upper_half if high > max_ratio * low), math.inf)
    for node, peak in fresh.items():
        if peak > usual:
            inbox.reject(
                node,
                f"expected atoms of magnitude up to about {usual:.3g} like the other clients, "
                f"got {peak:.3g}; see Limits(max_ratio=...)",
            )


def find_culprits(
    uploads: Mapping[int, Upload],
    aggregator: Aggregator,
    stage: str,
    state: Arrays,
    precedent: Arrays | None,
) -> dict[int, str]:
    """Say whose uploads make the aggregation fail though they passed every check, and why.

    They are those that fail alone, or beside `precedent`. Failing any, an upload may be sound in
    itself but unlike the rest, as counts are among probabilities: then the error names it, or it is
    in a minority that fails beside some other upload.
    """

    def failure(replies: Sequence[Arrays]) -> Exception | None:
        try:
            aggregator.aggregate(stage, state, replies)
        except Exception as error:
            return error
        return None

    def failing_beside(*others: Arrays) -> dict[int, str]:
        errors = {node: failure([*others, upload.arrays]) for node, upload in uploads.items()}
        return {node: _describe(error) for node, error in errors.items() if error}

    settled = [precedent] if precedent and stage == MATCH else []
    if culprits := failing_beside(*settled):
        return culprits
    nodes = sorted(uploads, key=lambda node: uploads[node].digest)
    error = failure([uploads[node].arrays for node in nodes])
    if isinstance(error, InputError) and (named := _NAMED_REPLY.match(str(error))):
        return {node: _describe(error) for at, node in enumerate(nodes) if at == int(named[1])}
    for reference in nodes[:_MAX_REFERENCES]:  # a faulty one fails beside the majority
        if 0 < 2 * len(culprits := failing_beside(uploads[reference].arrays)) < len(nodes):
            return culprits
    return {}


def _describe(error: Exception) -> str:
    if isinstance(error, InputError):
        return _NAMED_REPLY.sub("", str(error))
    return f"{type(error).__name__}: {error}"


def _peak(upload: Upload) -> float:
    atoms = upload.arrays["atoms"]
    return float(atoms.double().abs().max()) if atoms.numel() else 0.0


def _screen_atoms(inbox: Inbox[Upload], width: int | None) -> None:
    widths, empty_widths = {}, {}
    for node, upload in list(inbox.sound.items()):
        atoms = upload.arrays.get("atoms")
        if atoms is None:
            inbox.reject(node, f"expected an array 'atoms', got {sorted(upload.arrays)}")
        elif atoms.ndim in (1, 2) and len(atoms) == 0:
            empty_widths[node] = atoms.shape[-1]
        elif atoms.ndim == 2 and atoms.shape[1] > 0:
            widths[node] = atoms.shape[1]
        else:
            inbox.reject(node, f"expected atoms of shape (L, D), got {tuple(atoms.shape)}")

    agreed = width or _commonest(widths or empty_widths)
    _hold_to(agreed, widths, inbox, "atoms of width")
    for node in empty_widths:  # having no atoms, these fit any width
        if agreed:
            upload = inbox.sound[node]
            arrays = {**upload.arrays, "atoms": upload.arrays["atoms"].reshape(0, agreed)}
            inbox.sound[node] = replace(upload, arrays=arrays)
        else:
            inbox.reject(node, "it has no atoms, and the other replies settle no width")


def _commonest(values: Mapping[int, Hashable]) -> Any:
    """Return the value that most nodes sent, or None on a tie: order must not decide it."""
    ranked = Counter(values.values()).most_common(2)
    if not ranked or (len(ranked) == 2 and ranked[0][1] == ranked[1][1]):
        return None
    return ranked[0][0]


def _hold_to(agreed: Any, values: Mapping[int, Hashable], inbox: Inbox[Upload], what: str) -> None:
    for node, value in values.items():
        if agreed is None:
            inbox.reject(node, f"the replies are evenly split; this one has {what} {value}")
        elif value != agreed:
            inbox.reject(node, f"expected {what} {agreed} like the other clients, got {value}")
