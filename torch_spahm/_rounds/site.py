"""A program's client, and the one function through which every reply leaves a site."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_spahm._arrays import Arrays, as_tensors
from torch_spahm._columns import column_names, write_names
from torch_spahm._rounds.aggregator import is_match
from torch_spahm._rounds.client import Client, Shared
from torch_spahm._rounds.stages import Stage, Step, Sum, by_name
from torch_spahm.errors import InputError


class Site:
    """Answers a `Program`.

    Args:
        stages: The program's. The site answers these and no others.
        data: Whatever the stages' `upload` and `statistics` take as their first argument.
    """

    def __init__(self, stages: Sequence[Step], data: Any) -> None:
        self._stages, self._data = by_name(stages), data

    def reply(self, stage: str, shared: Any) -> Arrays:
        """Compute what the server asks for in `stage`."""
        found, data = self._find(stage, shared)
        if not isinstance(found, Sum):
            return _as_arrays(found.upload(data, shared), stage)
        statistics = _as_arrays(found.statistics(data, shared), stage)
        if found.check is not None:
            found.check(shared, statistics)
        return statistics

    def _find(self, stage: str, shared: Shared) -> tuple[Stage, Any]:
        if stage not in self._stages:
            raise InputError(
                f"Expected one of the stages {list(self._stages)}, got {stage!r}. "
                f"Give the server the aggregator that goes with {type(self).__name__}."
            )
        return self._stages[stage], self._data


def answer(client: Any, stage: str, shared: Shared) -> Arrays:
    """Return what leaves a site, given its `Client`, or the arrays or atoms that it has ready."""
    return _as_arrays(client.reply(stage, shared) if isinstance(client, Client) else client, stage)


def _as_arrays(reply: Any, stage: str) -> Arrays:
    if not isinstance(reply, Mapping):
        if reply is None or not is_match(stage):
            wanted = "atoms" if is_match(stage) else "arrays by name"
            raise InputError(
                f"Expected {wanted} for the stage {stage!r}, got {type(reply).__name__}. "
                "Use the client that goes with the server's aggregator."
            )
        reply = {"atoms": reply}
    return {**write_names(column_names(reply.get("atoms"))), **as_tensors(reply)}
