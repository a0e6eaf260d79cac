"""What a kind of model asks of its clients and does with their replies, whatever the transport."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm.families import Family
from torch_spahm.fusion import fuse
from torch_spahm.prior import BetaBernoulli

__all__ = ["MATCH", "Aggregate", "Aggregator", "Arrays"]

MATCH = "match"
"""The stage in which each client sends its local atoms, as ``reply["atoms"]`` of shape (L_j, D)."""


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
    """Matches plain sets of atoms in every round. Subclass it for another kind of model.

    An aggregator holds settings only. All that changes between rounds is in the state, which
    starts empty, so that a run can be checkpointed and resumed by storing tensors.

    The arguments are those of `torch_spahm.fuse`.
    """

    def __init__(
        self,
        *,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
    ) -> None:
        self.family = family
        self.prior = prior
        self.seed = seed
        self.device = device

    @property
    def num_rounds(self) -> int:
        """How many rounds it takes to go through every stage once."""
        return 1

    def next_stage(self, state: Arrays) -> str | None:
        """Name what the clients are asked for next, or None if nothing is left to ask."""
        return MATCH

    def request(self, stage: str, state: Arrays) -> Arrays:
        """Choose what the clients are sent along with the request for `stage`."""
        return self.result(state)

    def result(self, state: Arrays) -> Arrays:
        """Choose what the clients are sent to use and evaluate."""
        return {name: value for name, value in state.items() if not name.startswith("_")}

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        """Raise `InputError` if `aggregate` cannot use this reply.

        The transport has already checked that every value is finite and, in a match, that
        ``reply["atoms"]`` is a matrix as wide as the other clients'.
        """

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        """Describe what all replies must have in common. The majority's layout is the sound one.

        It is any value but None. Outside a match it is every array's name and shape, as sums need.
        """
        if stage == MATCH:
            return ()
        return tuple(sorted((name, tuple(value.shape)) for name, value in reply.items()))

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        """Combine the sound replies, leaving `state` and `replies` as they are.

        A match gets every client's latest upload, however old; other stages get this round's.
        """
        fusion = fuse(
            [reply["atoms"] for reply in replies],
            family=self.family,
            prior=self.prior,
            seed=self.seed,
            device=self.device,
        )
        return Aggregate({"atoms": fusion.atoms, "counts": fusion.counts}, fusion.assignments)

    def reorder(self, state: Arrays, order: Tensor) -> Arrays | None:
        """Return `state` with its fused atoms in this order, (L,), or None to leave it as it is.

        It lets atoms keep their order from one match to the next. A subclass that keeps more
        state must override it to the same end; its atoms keep their identities either way.
        """
        if not state.keys() <= {"atoms", "counts"}:
            return None
        return {name: value[order.to(value.device)] for name, value in state.items()}
