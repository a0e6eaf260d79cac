"""The server's settings, and its program."""

from typing import Unpack

from torch import Tensor

from torch_spahm._checks import require_count
from torch_spahm._rounds.aggregator import MatcherOptions
from torch_spahm._rounds.stages import Step
from torch_spahm.aggregation import Arrays, Program, Repeat
from torch_spahm.topics._stages import COUNTS, VOCABULARY, match_topics


class LDAAggregator(Program):
    """Fuses LDA and HDP models, for `SPAHMStrategy`. Its clients are `LDAClient`s.

    Args:
        refinement_rounds: Steps of federated EM, after the vocabulary is settled and the topics are
            matched. With none, every further round is a match.
        **options: `Aggregator`'s, for the matcher. A given family sees each topic as a probability
            vector. The default is a `DirichletMultinomial`, which sees word counts instead if all
            the models are HDPs.
    """

    def __init__(self, refinement_rounds: int = 0, **options: Unpack[MatcherOptions]) -> None:
        self.refinement_rounds = require_count(refinement_rounds, "refinement_rounds", least=0)
        match = match_topics(self)
        refined: list[Step] = [match, Repeat([COUNTS], refinement_rounds)]
        fusing = refined if refinement_rounds else [Repeat([match])]
        super().__init__([VOCABULARY, *fusing], **options)

    def reorder(self, state: Arrays, order: Tensor) -> Arrays:
        order = order.to(state["atoms"].device)
        return {**state, "atoms": state["atoms"][order], "counts": state["counts"][order]}
