"""The server's settings, and its program."""

from functools import partial
from numbers import Real
from typing import Unpack

from torch import Tensor

from torch_spahm._checks import require_count
from torch_spahm._rounds.aggregator import MatcherOptions
from torch_spahm._rounds.stages import Step
from torch_spahm.aggregation import Arrays, Program, Repeat
from torch_spahm.errors import InputError
from torch_spahm.mixtures._components import Components
from torch_spahm.mixtures._matching import match_components
from torch_spahm.mixtures._refine import REFINE, has_converged


class MixtureAggregator(Program):
    """Fuses k-means and Gaussian mixtures, for `SPAHMStrategy`. Its clients are `MixtureClient`s.

    Args:
        refinement_rounds: The most rounds of federated EM (for k-means, Lloyd's steps) after the
            match. With none, every round is a match.
        tol: Refinement ends once a round gains less than this in log likelihood a row or, for
            k-means, as a share of the inertia.
        **options: `Aggregator`'s, for the matcher. The default family is a Gaussian, helped by the
            components' covariances.
    """

    def __init__(
        self, refinement_rounds: int = 0, *, tol: float = 1e-4, **options: Unpack[MatcherOptions]
    ) -> None:
        self.refinement_rounds = require_count(refinement_rounds, "refinement_rounds", least=0)
        if not (isinstance(tol, float | Real) and tol >= 0):
            raise InputError(f"tol: expected a number of at least 0, got {tol!r}.")
        self.tol, match = tol, match_components(self)
        refined: list[Step] = [
            match,
            Repeat([REFINE], refinement_rounds, until=partial(has_converged, tol=tol)),
        ]
        super().__init__(refined if refinement_rounds else [Repeat([match])], **options)

    def reorder(self, state: Arrays, order: Tensor) -> Arrays:
        order = order.to(state["atoms"].device)
        reordered = Components.read(state).take(order)
        return {**state, **reordered.write(), "counts": state["counts"][order]}
