"""A program's client."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_spahm._arrays import Arrays, as_tensors
from torch_spahm._columns import column_names, write_names
from torch_spahm._rounds.aggregator import is_match
from torch_spahm._rounds.client import Shared
from torch_spahm._rounds.policy import Policy, checked
from torch_spahm._rounds.stages import Stage, Step, Sum, by_name
from torch_spahm.errors import InputError


class Site:
    """Answers a `Program`.

    Args:
        stages: The program's. The site answers these and no others.
        data: Whatever the stages' `upload` and `statistics` take as their first argument.
        num_rows: Its number of rows, without which the policy cannot count those behind a total.
        policy: Its rules, which the stages read as ``shared.policy``.
    """

    def __init__(
        self,
        stages: Sequence[Step],
        data: Any,
        *,
        num_rows: int | None = None,
        policy: Policy | None = None,
    ) -> None:
        self._stages, self._data, self._size = by_name(stages), data, num_rows
        self.policy = checked(policy)
        self._spent = [0.0, 0.0]  # ε and δ, so that a budget outlasts a run

    def reply(self, stage: str, shared: Any) -> Arrays:
        """Compute what the server asks for in `stage`. The transport masks it if it is a sum."""
        shared = shared if isinstance(shared, Shared) else Shared(shared, {})
        shared.policy = self.policy or shared.policy
        found, data = self._find(stage, shared)
        if not isinstance(found, Sum):
            return as_arrays(found.upload(data, shared), stage)
        statistics = as_arrays(found.statistics(data, shared), stage)
        if found.check is not None:
            found.check(shared, statistics)
        return statistics

    def _count_rows(self, shared: Shared) -> int | None:
        return self._size

    def _find(self, stage: str, shared: Shared) -> tuple[Stage, Any]:
        if stage not in self._stages:
            raise InputError(
                f"Expected one of the stages {list(self._stages)}, got {stage!r}. "
                f"Give the server the aggregator that goes with {type(self).__name__}."
            )
        return self._stages[stage], self._data


def as_arrays(reply: Any, stage: str) -> Arrays:
    if not isinstance(reply, Mapping):
        if reply is None or not is_match(stage):
            wanted = "atoms" if is_match(stage) else "arrays by name"
            raise InputError(
                f"Expected {wanted} for the stage {stage!r}, got {type(reply).__name__}. "
                "Use the client that goes with the server's aggregator."
            )
        reply = {"atoms": reply}
    return {**write_names(column_names(reply.get("atoms"))), **as_tensors(reply)}
