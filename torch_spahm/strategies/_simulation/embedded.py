"""The embedded engine: every node in this process, one message at a time."""

import random
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.common.constant import ErrorCode

from torch_spahm.strategies._client import VAULT, answer_the_request
from torch_spahm.strategies._simulation import internals
from torch_spahm.strategies._simulation.grid import Engine
from torch_spahm.strategies._simulation.internals import RUN_ID


class EmbeddedEngine:
    """Runs a ClientApp for each node.

    Messages and node state pass through Flower's protobuf types, so that the two sides share no
    object and whatever cannot travel fails here as it would in a deployment. Every message is
    answered by the time that it is pulled, so nobody ever waits.
    """

    def __init__(self, app: ClientApp, node_ids: list[int], run_config: dict) -> None:
        self.run = internals.find("Run", "supercore.run", "common.typing").create_empty(RUN_ID)
        self._app = app
        self._queued: dict[str, Message] = {}
        self._contexts = {}
        for index, node in enumerate(node_ids):
            node_config: dict = {"partition-id": index, "num-partitions": len(node_ids)}
            context = Context(
                RUN_ID, node, node_config, RecordDict({VAULT: ConfigRecord()}), run_config
            )
            self._contexts[node] = serde.context_to_proto(context)

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(uuid.uuid4().hex)
            message.metadata.__dict__["_message_id"] = ids[-1]  # as Flower's own grids do
            self._queued[ids[-1]] = _transmit(message)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        for message_id in message_ids:
            if message_id in self._queued:
                yield self._process(self._queued.pop(message_id))

    def _process(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        if node not in self._contexts:
            return Message(Error(ErrorCode.NODE_UNAVAILABLE, "No such node."), reply_to=message)
        context = serde.context_from_proto(self._contexts[node])
        try:
            # A ClientApp that `client_app` did not build lacks this mod.
            reply = _transmit(answer_the_request(message, context, self._app))
            self._contexts[node] = serde.context_to_proto(context)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        return reply


def run_embedded(
    serve: Callable[[Engine], None], app: ClientApp, num_nodes: int, run_config: dict
) -> None:
    draw = random.Random(0)
    node_ids = [draw.getrandbits(64) for _ in range(num_nodes)]  # as large as Flower's
    with internals.server_identity():
        with internals.explaining_failure():
            engine = EmbeddedEngine(app, node_ids, run_config)
            _transmit(Message(RecordDict(), node_ids[0], "query"))
        serve(engine)


def _transmit(message: Message) -> Message:
    return serde.message_from_proto(serde.message_to_proto(message))
