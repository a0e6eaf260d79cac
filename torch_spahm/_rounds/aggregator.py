"""What a kind of model asks of its clients and does with their replies, whatever the transport."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._checks import require_count
from torch_spahm._columns import NAMES, read_names, write_names
from torch_spahm.families import Family
from torch_spahm.fusion import Fusion, fuse
from torch_spahm.prior import BetaBernoulli

MATCH = "match"
"""The stage in which each client sends its local atoms, as ``reply["atoms"]`` of shape (L_j, D).

A model with several sets of atoms names a match for each, such as ``"match/2"``. That stage's
arrays have the same ending: ``"atoms/2"``, ``"counts/2"``, ``"atom_ids/2"``, ``"assignment/2"``.
"""


def is_match(stage: str) -> bool:
    return stage.partition("/")[0] == MATCH


def for_stage(name: str, stage: str) -> str:
    """Give an array's name the ending of a match's."""
    return name + stage.removeprefix(MATCH)


def public(state: Arrays) -> dict[str, Tensor]:
    """Leave out the entries that stay on the server."""
    return {name: value for name, value in state.items() if not name.startswith("_")}


class MatcherOptions(TypedDict, total=False):
    """The arguments of `torch_spahm.fuse` that every aggregator takes."""

    family: Family | None
    prior: BetaBernoulli | None
    seed: int
    device: torch.device | str | None
    num_atoms: int | None


@dataclass(frozen=True)
class Aggregate:
    """The outcome of one round.

    Attributes:
        state: All that the server knows. From the first match on, ``state["atoms"]`` is the
            fused set, (L, D). Entries whose name starts with an underscore stay on the server.
        assignments: After a match, one (L_j,) int64 tensor per reply: rows of the fused set, or
            -1 for a local atom that was not kept. None after any other stage.
    """

    state: Arrays
    assignments: Sequence[Tensor] | None = None


class Aggregator:
    """Matches plain sets of atoms in every round. Its methods are all that a transport calls.

    For another kind of model, write a `Program`, or override these methods.

    An aggregator holds settings only. All that changes between rounds is in the state, which
    starts empty, so that a run can be checkpointed and resumed by storing tensors. A checkpoint
    records each attribute that is named after one of the constructor's arguments.

    The arguments are those of `torch_spahm.fuse`.
    """

    num_atoms: int | None = None

    def __init__(
        self,
        *,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        num_atoms: int | None = None,
    ) -> None:
        self.family = family
        self.prior = prior
        self.seed = seed
        self.device = device
        self.num_atoms = num_atoms
        if num_atoms is not None:
            require_count(num_atoms, "num_atoms")
        # A bad setting must fail now, and not after the clients have trained.
        fuse(
            [torch.zeros(0, 1, device="cpu")], family=family, prior=prior, seed=seed, device=device
        )

    @property
    def num_rounds(self) -> int:
        """How many rounds it takes to go through every stage once."""
        return 1

    def next_stage(self, state: Arrays) -> str | None:
        """Name what the clients are asked for next, or None if nothing is left to ask."""
        return MATCH

    def may_sample(self, stage: str) -> bool:
        """Say whether some of the clients are enough for `stage`.

        They are for a match that is repeated, as the others' uploads are remembered or come later.
        In any other stage, every client is asked and one that fails is asked again.
        """
        return stage == MATCH

    def revises_match(self, stage: str) -> bool:
        """Say whether a reply to `stage` takes the place of its client's upload in `MATCH`.

        The assignments stay as they are. `aggregate` gets every client's latest, however old, so
        such a stage can be sampled, and a client that has gone still counts, once.
        """
        return False

    def clients_changed(self, state: Arrays) -> Arrays:
        """Drop from `state` what cannot be compared between sets of clients, such as a best score.

        It is called before `aggregate` when a client has joined or left since the last round.
        """
        return state

    def request(self, stage: str, state: Arrays) -> Arrays:
        """Choose what the clients are sent along with the request for `stage`."""
        return self.result(state)

    def result(self, state: Arrays) -> Arrays:
        """Choose what the clients are sent to use and evaluate."""
        return public(state)

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        """Raise `InputError` if `aggregate` cannot use this reply.

        The transport has already checked that every value is finite and, in a match, that
        ``reply["atoms"]`` is a matrix as wide as the other clients'.
        """

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        """Describe what all replies must have in common. The majority's layout is the sound one.

        It is any value but None. Outside a match it is every array's name and shape, as sums need.
        """
        if is_match(stage):
            return ()
        return tuple(sorted((k, tuple(v.shape)) for k, v in reply.items() if k != NAMES))

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        """Combine the sound replies, leaving `state` and `replies` as they are.

        A match, or a stage that revises it, gets every client's latest upload, however old. Other
        stages get the answers to this request.
        """
        fusion = self._fuse_atoms([reply["atoms"] for reply in replies])
        fused = {for_stage("atoms", stage): fusion.atoms, for_stage("counts", stage): fusion.counts}
        fused |= {for_stage(k, stage): v for k, v in write_names(read_names(*replies)).items()}
        return Aggregate(fused if stage == MATCH else {**state, **fused}, fusion.assignments)

    def reorder(self, state: Arrays, order: Tensor) -> Arrays | None:
        """Return `state` with its fused atoms in this order, (L,), or None to leave it as it is.

        It lets atoms keep their order from one `MATCH` to the next. A subclass that keeps more
        state must override it to the same end; its atoms keep their identities either way.
        """
        if not state.keys() <= {"atoms", "counts", NAMES}:
            return None
        return {k: v if k == NAMES else v[order.to(v.device)] for k, v in state.items()}

    def _fuse_atoms(self, atoms: Sequence[Tensor], default_family: Family | None = None) -> Fusion:
        family = self.family or default_family
        return fuse(
            atoms,
            family=family,
            prior=self.prior,
            seed=self.seed,
            device=self.device,
            num_atoms=self.num_atoms,
        )
