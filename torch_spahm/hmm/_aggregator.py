"""The one stage of fusing HMMs, and the server's settings."""

from collections.abc import Sequence
from numbers import Real
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from torch_spahm._rounds.aggregator import MatcherOptions
from torch_spahm.aggregation import Aggregate, Arrays, Match, Program, Repeat
from torch_spahm.errors import InputError
from torch_spahm.hmm._counts import match_counts
from torch_spahm.hmm._matching import match_states
from torch_spahm.hmm._parameters import Parameters, pool


class HMMAggregator(Program):
    """Fuses HMMs in one round, for `SPAHMStrategy`. Its clients are `HMMClient`s.

    Args:
        max_frames: The most frames that a state counts as in the matching, though not in the
            pooling. Lower it to match states that differ more. By default it is learned.
        **options: `Aggregator`'s, for the matcher. By default it sees whole emissions, on the CPU.
            A given family sees only each state's mean frame, after the mean of the frame before if
            emissions are autoregressive, and builds its costs on `device`.
    """

    def __init__(
        self, *, max_frames: float | None = None, **options: Unpack[MatcherOptions]
    ) -> None:
        match = Match(
            upload=lambda model, shared: model.write(),
            check=lambda state, reply: Parameters.read(reply),
            layout=lambda reply: Parameters.read(reply).kind,
            combine=self._combine,
        )
        super().__init__([Repeat([match])], **options)
        if max_frames is not None and not (isinstance(max_frames, Real) and max_frames >= 1):
            raise InputError(f"max_frames: expected a number of at least 1, got {max_frames!r}.")
        if max_frames is not None and self.family is not None:
            raise InputError("Expected max_frames or family, got both: a family sees no frames.")
        self.max_frames = max_frames

    def _combine(self, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        models = [Parameters.read(reply) for reply in replies]
        try:
            assignments = self._match(models)
        except np.linalg.LinAlgError as error:
            raise InputError(
                "The clients' states lie too far apart, beside their noise, to be compared. "
                "Check that all use the same units and origin."
            ) from error
        pooled = pool(models, [rows.numpy() for rows in assignments])
        counts = torch.cat([rows.unique() for rows in assignments]).bincount()
        return Aggregate(pooled.write() | {"counts": counts}, assignments)

    def reorder(self, state: Arrays, order: Tensor) -> Arrays:
        reordered = Parameters.read(state).reordered(order.numpy())
        return {**state, **reordered.write(), "counts": state["counts"][order]}

    def _match(self, models: list[Parameters]) -> list[Tensor]:
        if self.family is None and models[0].counted:
            states = [model.moments for model in models]
            return match_counts(states, self.max_frames, self.prior, self.seed, self.num_atoms)
        if self.family is None:
            return match_states(
                models, self.max_frames, self.prior, self.seed, num_atoms=self.num_atoms
            )
        fusion = self._fuse_atoms([torch.from_numpy(model.moments.means) for model in models])
        return [rows.cpu() for rows in fusion.assignments]
