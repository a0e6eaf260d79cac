"""All that the server remembers between rounds, and what it tells each client of that."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._rounds.aggregator import Aggregator, for_stage
from torch_spahm._rounds.client import UPLOAD_ROUND
from torch_spahm._rounds.program import Program
from torch_spahm._rounds.result import Outcome

ClientId = str | int
"""The name that a client gave itself, or else a number that holds for one run only."""


def _no_rows() -> Tensor:
    return torch.zeros(0, dtype=torch.int64, device="cpu")


def in_order(client: ClientId) -> tuple[int, str]:
    """A sort key under which "9" comes before "10"."""
    return len(str(client)), str(client)


@dataclass(frozen=True)
class Upload:
    """One client's reply in one round.

    Attributes:
        digest: Of its bytes, where it came as bytes. Replies are aggregated in this order, so that
            not even rounding depends on node ids or on who answered first.
        assignment: (L_j,), once it has been matched.
        notes: What came with it to set up masks. They are never saved.
    """

    arrays: Arrays
    server_round: int
    digest: str = ""
    assignment: Tensor = field(default_factory=_no_rows)
    notes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Match:
    """What is remembered of one matching stage.

    Attributes:
        uploads: Each client's latest accepted upload, with its assignment.
        atom_ids: (L,) int64, the lasting identity of each fused atom.
        next_id: The first identity that no atom has ever had.
    """

    stage: str
    uploads: Mapping[ClientId, Upload] = field(default_factory=dict)
    atom_ids: Tensor = field(default_factory=_no_rows)
    next_id: int = 0

    @property
    def example(self) -> Arrays | None:
        """An upload with atoms. New ones are fused with it, so it settles their width."""
        remembered = (upload.arrays for upload in self.uploads.values())
        return next((arrays for arrays in remembered if len(arrays.get("atoms", ()))), None)


@dataclass(frozen=True)
class State:
    """The server's memory after a round.

    Attributes:
        server_round: The last round that was played.
        arrays: The aggregator's state.
        matches: The one played last comes last.
        clients: Those whose uploads were last aggregated.
        num_aggregated: How many rounds have moved the result on.
        num_retries: How many rounds have ended by waiting for a client.
        absent: The clients that are no longer waited for.
        failed: Those that have ever failed to answer.
        played: The stages that have been aggregated.
        summed: By a `Sum`'s subject, the clients that its totals are over.
        pending: The uploads that are waiting for the other clients'.
        awaited: Those other clients.
        attempts: How many rounds they have been waited for.
    """

    server_round: int = 0
    arrays: Arrays = field(default_factory=dict)
    matches: tuple[Match, ...] = ()
    clients: frozenset[ClientId] = frozenset()
    num_aggregated: int = 0
    num_retries: int = 0
    absent: Set[ClientId] = frozenset()
    failed: Set[ClientId] = frozenset()
    played: Set[str] = frozenset()
    summed: Mapping[str, Set[ClientId]] = field(default_factory=dict)
    pending: Mapping[ClientId, Upload] = field(default_factory=dict)
    awaited: Set[ClientId] = frozenset()
    attempts: int = 0

    def with_ids(self, arrays: Arrays) -> dict[str, Tensor]:
        """Add the identities of each fused set in `arrays`."""
        sent = [match for match in self.matches if for_stage("atoms", match.stage) in arrays]
        return {**arrays, **{for_stage("atom_ids", each.stage): each.atom_ids for each in sent}}

    def assignments_of(self, *names: ClientId) -> tuple[dict[str, Tensor], dict[str, int]]:
        """Return the assignments of the client with these names, and the rounds of its uploads."""
        arrays, config = {}, {}
        for stage, match in self._latest().items():
            for name in (name for name in names if name in match.uploads):
                arrays[for_stage("assignment", stage)] = match.uploads[name].assignment
                config[for_stage(UPLOAD_ROUND, stage)] = match.uploads[name].server_round
        return arrays, config

    def outcome(self, aggregator: Aggregator) -> Outcome:
        clients, nothing = sorted(self.clients, key=in_order), Upload({}, 0)
        matches = {
            stage: [match.uploads.get(client, nothing).assignment for client in clients]
            for stage, match in self._latest().items()
        }
        lost = sorted({*self.absent, *self.failed - self.clients}, key=in_order)
        stage = aggregator.next_stage(self.arrays)
        skipped = [stage] if stage is not None and stage not in self.played else []
        if isinstance(aggregator, Program):
            skipped = aggregator._unfinished(self.arrays)
        result = self.with_ids(aggregator.result(self.arrays))
        return Outcome(result, [*map(str, clients)], matches, [*map(str, lost)], skipped)

    def _latest(self) -> dict[str, Match]:
        return {match.stage: match for match in self.matches}
