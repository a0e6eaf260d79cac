"""The server's half: agree on the columns, run the task's own rounds, and gather the scores."""

from collections.abc import Hashable, Iterable, Sequence

import torch

from torch_spahm.aggregation import Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.tables._agreement import agree
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._report import FINDINGS, Findings, SiteScores
from torch_spahm.tables._settings import SETTINGS, Settings
from torch_spahm.tables._summary import Summary
from torch_spahm.tables._tasks import Classification, Clustering, Regression, task_of

COLUMNS, SCORES = "columns", "holdout"
"""The first stage and the last. A reply to either is one array of the stage's name."""

SCORED = "table/scored"
MAX_INDUCING = 100


class TableAggregator(Aggregator):
    """Fits one model to sites' tables, for `SPAHMStrategy`. Its clients are `TableClient`s.

    The arguments are those of `fit`. Read the result with `Report.from_arrays`. It holds every
    site's scores: to keep it on the server, give the strategy `fraction_evaluate=0, deliver=False`.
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
        super().__init__(seed=seed)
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

    @property
    def num_rounds(self) -> int:
        """The most rounds that any task takes."""
        blank = Encoding("clustering", [], None)
        kinds = (Regression, Classification, Clustering)
        return 2 + max(
            kind(blank, fine=self.settings.fine).aggregator().num_rounds for kind in kinds
        )

    def next_stage(self, state: Arrays) -> str | None:
        if ENCODING not in state:
            return COLUMNS
        if SCORED in state:
            return None
        return self._inner(state).next_stage(_inner_part(state)) or SCORES

    def may_sample(self, stage: str) -> bool:
        return False

    def clients_changed(self, state: Arrays) -> Arrays:
        if "atoms" not in state:
            return state
        return {**self._inner(state).clients_changed(_inner_part(state)), **_own_part(state)}

    def request(self, stage: str, state: Arrays) -> Arrays:
        settings = {SETTINGS: pack(self.settings)}
        if stage == COLUMNS:
            return settings
        inner, own = self._inner(state), _inner_part(state)
        asked = inner.result(own) if stage == SCORES else inner.request(stage, own)
        return {**asked, **settings, ENCODING: state[ENCODING]}

    def result(self, state: Arrays) -> Arrays:
        fused = self._inner(state).result(_inner_part(state)) if ENCODING in state else {}
        return {**fused, **_own_part(state)}

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        return ()  # the encoding settles every shape

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        if stage == SCORES:
            unpack(reply, SCORES, SiteScores)
        elif stage != COLUMNS:
            self._inner(state).check(stage, _inner_part(state), reply)
        elif (unpack(reply, COLUMNS, Summary).target is None) != (self.settings.target is None):
            raise InputError("expected a summary of the target if there is one, and else none")

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        if stage == COLUMNS:
            summaries = [unpack(reply, COLUMNS, Summary) for reply in replies]
            encoding, notes = agree(summaries, self.settings)
            return Aggregate({ENCODING: pack(encoding), FINDINGS: pack(Findings(notes, []))})
        if stage == SCORES:
            sites = sorted((unpack(r, SCORES, SiteScores) for r in replies), key=lambda s: s.site)
            findings = Findings(unpack(state, FINDINGS, Findings).notes, sites)
            return Aggregate({**state, FINDINGS: pack(findings), SCORED: torch.tensor(True)})
        step = self._inner(state).aggregate(stage, _inner_part(state), replies)
        return Aggregate({**step.state, **_own_part(state)}, step.assignments)

    def _inner(self, state: Arrays) -> Aggregator:
        encoding = unpack(state, ENCODING, Encoding)
        return task_of(
            encoding, self.settings.max_inducing, self.seed, self.settings.fine
        ).aggregator()


def _own_part(state: Arrays) -> Arrays:
    return {name: value for name, value in state.items() if name.startswith("table/")}


def _inner_part(state: Arrays) -> Arrays:
    return {name: value for name, value in state.items() if not name.startswith("table/")}


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
