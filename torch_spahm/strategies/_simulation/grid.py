"""The grid that a ServerApp sees in `simulate`, whichever engine is behind it."""

import time
from collections.abc import Iterable
from typing import Any, Protocol

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from rich.progress import Progress

from torch_spahm.strategies._strategy import Simulated

_POLL_SECONDS = 0.05


class Engine(Protocol):
    """The part of a `Grid` that differs between engines."""

    @property
    def run(self) -> Any: ...

    def get_node_ids(self) -> Iterable[int]: ...

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]: ...

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]: ...


class SimulationGrid(Grid, Simulated):
    """Shows the progress of each exchange, and catches the `Result` that a ServerApp drops."""

    def __init__(self, engine: Engine, progress: Progress) -> None:
        self.result = Result()
        self._engine = engine
        self._progress = progress

    @property
    def run(self) -> Any:
        return self._engine.run

    def set_run(self, run: Any) -> None:
        raise RuntimeError("A simulation has one run, which cannot be replaced.")

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self._engine.get_node_ids())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return list(self._engine.push_messages(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return list(self._engine.pull_messages(message_ids))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        if not (messages := list(messages)):
            return []
        first = messages[0].metadata
        title = f"Round {first.group_id}: " * bool(first.group_id) + first.message_type
        task = self._progress.add_task(title, total=len(messages))
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        waiting, replies = dict.fromkeys(self.push_messages(messages)), []
        while True:
            for reply in self._engine.pull_messages(list(waiting)):
                replies.append(reply)
                waiting.pop(reply.metadata.reply_to_message_id, None)
                self._progress.advance(task)
            if not waiting or time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        self._progress.remove_task(task)
        return replies
