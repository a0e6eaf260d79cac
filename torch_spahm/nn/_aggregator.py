"""The server's settings, and its program."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from torch_spahm._checks import require_count
from torch_spahm._rounds.aggregator import MatcherOptions
from torch_spahm.aggregation import Program, Repeat
from torch_spahm.errors import InputError
from torch_spahm.nn._stages import CALIBRATE, PLACE, REFIT, is_regression, match_units

Width = int | Sequence[int | None] | Mapping[str, int] | None


class NetworkAggregator(Program):
    """Fuses neural networks, for `SPAHMStrategy`. Its clients are `NetworkClient`s.

    Args:
        width: Of every hidden layer; or a list with one for each, or None there to learn it; or a
            mapping from layers' names. By default all are learned: at least the widest client's,
            and within half of all the clients' parameters, or twice the largest client's.
        training_rounds: Further matches, before each of which a client trains its own slice.
        refinement_rounds: After the last match, 1 refits the last layer, of up to 8,192 inputs,
            by least squares or discriminant analysis from sums over the clients' rows. 2 also picks
            a classifier's temperature and its blend with the merged layer. With either, one more
            round comes first, and sums the inputs' moments to compare units where the rows lie.
        **options: `Aggregator`'s, for the matcher. A family sees each unit as a row of up to 64
            numbers and a weight. The seed also draws the inputs that units are compared on, and
            `num_atoms` is another name for one `width` of every hidden layer.
    """

    def __init__(
        self,
        width: Width = None,
        *,
        training_rounds: int = 0,
        refinement_rounds: int = 0,
        **options: Unpack[MatcherOptions],
    ) -> None:
        self.width = width
        self.training_rounds = require_count(training_rounds, "training_rounds", least=0)
        self.refinement_rounds = require_count(refinement_rounds, "refinement_rounds", 0, most=2)
        if None not in (width, options.get("num_atoms")):
            raise InputError("Expected width or num_atoms, got both.")
        listed = width.values() if isinstance(width, Mapping) else width
        for each in listed if isinstance(width, Mapping | list | tuple) else [width]:  # type: ignore[union-attr]
            if each is not None:
                require_count(each, "width")
        matches = Repeat([match_units(self)], 1 + training_rounds if refinement_rounds else None)
        # A resumed run may have matched without the moments.
        placing = [Repeat([PLACE], 1, lambda state: "structure" in state)] * bool(refinement_rounds)
        refitting = [Repeat([REFIT], 1), Repeat([CALIBRATE], 1, until=is_regression)]
        super().__init__([*placing, matches, *refitting[:refinement_rounds]], **options)

    @property
    def num_rounds(self) -> int:
        """How many rounds to run."""
        return 1 + self.training_rounds + self.refinement_rounds + bool(self.refinement_rounds)
