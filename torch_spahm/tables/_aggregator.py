"""The server's settings, and its program."""

from collections.abc import Iterable, Sequence

from torch_spahm._rounds.stages import Step
from torch_spahm.aggregation import Arrays, Program
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._report import FINDINGS
from torch_spahm.tables._scores import SCORES
from torch_spahm.tables._settings import SETTINGS, Settings
from torch_spahm.tables._survey import survey
from torch_spahm.tables._tasks import TASKS, task_of

MAX_INDUCING = 100


class TableAggregator(Program):
    """Fits one model to sites' tables, for `SPAHMStrategy`. Its clients are `TableClient`s.

    The arguments are those of `fit`. Read the result with `Report.from_arrays`.
    """

    def __init__(
        self,
        target: str | None = None,
        *,
        features: Iterable[str] | None = None,
        ignore: Iterable[str] = (),
        task: str | None = None,
        holdout: float = 0.2,
        time_column: str | None = None,
        group_column: str | None = None,
        max_inducing: int = MAX_INDUCING,
        fine: bool = False,
        seed: int = 0,
    ) -> None:
        self.settings = Settings(
            target=None if target is None else str(target),
            features=None if features is None else _names(features),
            ignore=_names(ignore),
            task=task,
            holdout=holdout,
            time_column=time_column,
            group_column=group_column,
            max_inducing=max_inducing,
            seed=seed,
            fine=bool(fine),
        )
        vars(self).update(vars(self.settings))  # a checkpoint records attributes of these names
        super().__init__([*survey(self.settings), SCORES], seed=seed)
        self._fusing: dict[str, Sequence[Step]] = {
            name: task_of(Encoding(name, [], None), max_inducing, seed, bool(fine))
            .program()
            ._program
            for name in TASKS
        }

    @property
    def num_rounds(self) -> int:
        """The most rounds that any task takes."""
        return super().num_rounds + max(Program(own).num_rounds for own in self._fusing.values())

    def request(self, stage: str, state: Arrays) -> Arrays:
        asked = super().request(stage, {k: v for k, v in state.items() if k != FINDINGS})
        return {
            **asked,
            SETTINGS: pack(self.settings),
            **{k: state[k] for k in {ENCODING} & {*state}},
        }

    def _steps(self, state: Arrays) -> Sequence[Step]:
        """The columns settle the task, and that the stages in which the sites' models are fused."""
        *first, scores = self._program
        fusing = self._fusing[unpack(state, ENCODING, Encoding).task] if ENCODING in state else []
        return [*first, *fusing, scores]

    def _lasting(self, state: Arrays) -> Arrays:
        own = {name: state[name] for name in (ENCODING, FINDINGS) if name in state}
        return {**super()._lasting(state), **own}


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
