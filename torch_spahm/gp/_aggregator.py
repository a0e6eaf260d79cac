"""The server's settings, and each mode's program."""

from collections.abc import Callable
from typing import Any, Unpack

from torch_spahm._checks import require_count
from torch_spahm._columns import column_names
from torch_spahm._rounds.aggregator import MatcherOptions
from torch_spahm._rounds.stages import Step
from torch_spahm.aggregation import Arrays, Program, Repeat
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._messages import MAX_POINTS
from torch_spahm.gp._modes import MODES
from torch_spahm.gp._result.fused import prior_of
from torch_spahm.gp._rows import as_inputs
from torch_spahm.gp._stages import fine, match
from torch_spahm.gp._stages.refine import has_settled, is_spent, refine
from torch_spahm.gp._stages.sums import final_sums


def _refined(s: "GPAggregator") -> list[Step]:
    def until(state: Arrays) -> bool:
        return is_spent(state) or (s._asks.is_exact and has_settled(state))

    return [match.points(s, match.start), Repeat([refine(s)], s.refinement_rounds, until)]


def _exact(s: "GPAggregator") -> list[Step]:
    return [*_refined(s), final_sums(s)]


_PROGRAMS: dict[str, Callable[["GPAggregator"], list[Step]]] = {
    "paper": lambda s: [Repeat([match.points(s, match.values)])],
    "posterior": lambda s: [Repeat([match.points(s, match.posteriors)])],
    "refine": _refined,
    "exact": _exact,
    "personal": _exact,
    "fine": lambda s: [*_exact(s), fine.scales(s), Repeat([fine.points(s)], 1, fine.is_needless)],
}


class GPAggregator(Program):
    """Fuses sparse GPs, for `SPAHMStrategy` or `run_rounds`. Its clients are `GPClient`s.

    Args:
        mode: "posterior" fuses the models' whole posteriors, and "paper" only their points and
            values, each in one round. "refine" adds rounds of sums over the rows, for any
            likelihood, from which the server learns the posterior, the kernel and the points.
            "exact" takes a few of those and then sums at the fused points, which gives the sparse
            GP on the pooled rows. "personal" is "exact" with a local correction. "fine" is "exact"
            with two more rounds, which add a layer of short-range points for what it leaves out.
        max_inducing: The most fused points. Past it, the most informative are kept.
        num_inducing: Exactly how many fused points, up to 8,192, whatever the match finds.
        refinement_rounds: 10 by default. The exact modes stop sooner, once a round raises the
            pooled bound by under 0.002 a row. With 0 they have only the match and the sums.
        learning_rows: The most rows of one client that the exact modes' refinement reads. The last
            sums read all.
        min_rows: In the fine mode, the fewest rows that one of a client's points may stand for.
        max_fine_points: The most points in the fine layer.
        points: Inducing points (L, D) to use, and keep fixed, instead of matching the clients'.
        like: A model of the clients' architecture. Only a custom mean or kernel needs it.
        **options: `Aggregator`'s, for the matcher. The server computes on `device`, or else where
            the replies are.
    """

    def __init__(
        self,
        mode: str = "posterior",
        *,
        max_inducing: int = 1000,
        num_inducing: int | None = None,
        refinement_rounds: int | None = None,
        learning_rows: int | None = None,
        min_rows: int = 3,
        max_fine_points: int = 50_000,
        points: Any = None,
        like: Any = None,
        **options: Unpack[MatcherOptions],
    ) -> None:
        if not isinstance(mode, str) or mode not in MODES:
            raise InputError(f"mode: expected one of {', '.join(map(repr, MODES))}, got {mode!r}.")
        self.mode, self._asks = mode, MODES[mode]
        if refinement_rounds is None:
            refinement_rounds = self._asks.plan.rounds if self._asks.plan else 0
        self.max_inducing = require_count(max_inducing, "max_inducing")
        self.refinement_rounds = require_count(refinement_rounds, "refinement_rounds", least=0)
        self.min_rows = require_count(min_rows, "min_rows")
        self.max_fine_points = require_count(max_fine_points, "max_fine_points")
        self.num_inducing, self.learning_rows = num_inducing, learning_rows
        if learning_rows is not None:
            require_count(learning_rows, "learning_rows")
        self.points = None if points is None else as_inputs(points, "points").detach().clone()
        self._point_names = column_names(points)
        self._like_prior = None if like is None else prior_of(like)
        super().__init__(_PROGRAMS[mode](self), **options)
        self._check_sizes()

    def _check_sizes(self) -> None:
        given = None if self.points is None else len(self.points)
        sizes = {"num_inducing": self.num_inducing, "num_atoms": self.num_atoms, "points": given}
        for name, size in sizes.items():
            if size is not None:
                require_count(size, name, most=MAX_POINTS)
            if given and size and name != "points":
                raise InputError(f"Expected points or {name}, got both.")
        if self.refinement_rounds and not self._asks.plan:
            raise InputError(
                f"refinement_rounds needs mode='refine' or an exact mode, got {self.mode!r}."
            )
        if (given or self.num_inducing) and not self._asks.sends_factor:
            raise InputError(
                "mode='paper' finds its values by matching, so it takes no points or num_inducing."
            )

    def _prior_of(self, arrays: Arrays) -> Prior:
        return Prior.from_blueprint(
            arrays["blueprint"], arrays["hyperparameters"], self._like_prior
        )
