"""The one stage of fusing HMMs, and the server's settings."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from torch_spahm._rounds.aggregator import MatcherOptions
from torch_spahm.aggregation import Aggregate, Arrays, Match, Program, Repeat, Shared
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
            upload=_upload,
            check=_check,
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
        for at, reply in enumerate(replies):
            if "shown" in reply:
                own = assignments[at].new_full(reply["shown"].shape, -1)
                assignments[at] = own.masked_scatter_(reply["shown"].cpu().bool(), assignments[at])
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


def _upload(model: Parameters, shared: Shared) -> Arrays:
    """Leave out the states of too few frames, and say which of the model's are ``"shown"``."""
    policy, frames = shared.policy, model.moments.counts
    is_shown = (frames.round() >= policy.min_rows) | (policy.min_rows == 1)
    if not is_shown.any():
        raise policy._refusal("min_rows", "No state of this model has frames enough to be shown.")
    # For each channel, a state's mean and covariances are this many parameters.
    each = 1 if model.counted else (model.moments.means.shape[1] + 3) / 2 * (model.lags + 1)
    if is_shown.sum() * each > policy._most_parameters(frames.sum()):
        problem = f"This model has {is_shown.sum()} states for {frames.sum():.0f} frames."
        raise policy._refusal("max_parameters_per_row", problem)
    if is_shown.all():
        return model.write()
    shared.changes.append(f"Withheld {(~is_shown).sum()} state(s), each of too few frames.")
    kept = model.reordered(np.flatnonzero(is_shown))
    moves = kept.transitions + np.finfo(float).tiny  # a state may have led only to withheld ones
    kept = replace(kept, transitions=moves / moves.sum(1, keepdims=True))
    return kept.write() | {"shown": torch.from_numpy(is_shown)}


def _check(state: Arrays, reply: Arrays) -> None:
    count = len(Parameters.read(reply))
    if "shown" in reply and (reply["shown"].ndim != 1 or reply["shown"].bool().sum() != count):
        raise InputError(f"shown: expected a mark on each of {count} states")
