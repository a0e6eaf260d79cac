"""Flower messages to the nodes, and what comes back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from statistics import fmean

from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, RecordDict
from flwr.serverapp import Grid

from torch_spahm._rounds.client import ROUND, STAGE
from torch_spahm._rounds.masks.roster import GREET, Notes
from torch_spahm._rounds.state import ClientId
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.strategies import _wire as wire
from torch_spahm.strategies._replies import Replies, sort_replies
from torch_spahm.strategies._server import Received, Server

# Flower gives a missing handler the error code of any other exception, so only its text tells.
_NO_EVALUATE_HANDLER = "No evaluate function registered"
_A_CENTURY = 100 * 365 * 24 * 3600.0  # Flower has no lifetime that means "for ever"


class Messages:
    """Addresses each batch of messages, and remembers it until its replies are in.

    Attributes:
        timeout: How long to wait for replies, and so how long a message lives.
        download_bytes: The mean size of the arrays in the latest batch.
        up_to_date: The nodes known to hold the current result.
        train_only: The nodes found to have no evaluate handler.
    """

    def __init__(
        self, server: Server, arrays_key: str, config_key: str, timeout: float | None
    ) -> None:
        self.server, self.timeout = server, timeout
        self.arrays_key, self.config_key = arrays_key, config_key
        self.download_bytes = 0.0
        self.up_to_date: set[int] = set()
        self.train_only: set[int] = set()
        self._called: set[int] = set()
        self._sent: dict[tuple[str, int], list[Metadata]] = {}

    def address(
        self,
        kind: str,
        server_round: int,
        nodes: Iterable[int],
        shared: Arrays,
        config: dict,
        notes_for: Callable[[int], Notes] = lambda node: {},
    ) -> list[Message]:
        """Give each node the shared arrays and its own assignments, in records of its own."""
        common, ttl = wire.encode(shared), float(min(self.timeout or _A_CENTURY, _A_CENTURY))
        messages, sizes = [], []
        for node in nodes:
            assignments, rounds = self.server.assignments_of(node)
            arrays = ArrayRecord({**common, **wire.encode(assignments)})
            settings = ConfigRecord({**config, **rounds, **notes_for(node), ROUND: server_round})
            content = RecordDict({self.arrays_key: arrays, self.config_key: settings})
            messages.append(Message(content, node, kind, ttl=ttl, group_id=str(server_round)))
            sizes.append(wire.count_bytes(arrays))
        self._sent[kind, server_round] = [message.metadata for message in messages]
        self.download_bytes = fmean(sizes or [0])
        return messages

    def exchange(self, grid: Grid, messages: list[Message]) -> Iterable[Message]:
        return grid.send_and_receive(messages, timeout=self.timeout) if messages else []

    def collect(
        self, kind: str, server_round: int, replies: Iterable[Message]
    ) -> Replies[RecordDict]:
        found = sort_replies(replies, self._sent.pop((kind, server_round), None))
        if kind == "evaluate":
            unable = {node for node, why in found.rejected.items() if _NO_EVALUATE_HANDLER in why}
            found.rejected = {n: why for n, why in found.rejected.items() if n not in unable}
            self.train_only |= unable
            self.up_to_date |= found.accepted.keys()
        return found

    def read_upload(self, content: RecordDict, server_round: int, limits: wire.Limits) -> Received:
        record = content.get(self.arrays_key)
        if not isinstance(record, ArrayRecord):
            raise InputError(f"expected an ArrayRecord {self.arrays_key!r}, got {sorted(content)}")
        upload = wire.read_upload({k: v.data for k, v in record.items()}, server_round, limits)
        for name, array in record.items():
            if tuple(array.shape) != (shape := tuple(upload.arrays[name].shape)):
                raise InputError(f"array {name!r} claims shape {array.shape} but holds {shape}")
        upload = replace(upload, notes=self._notes(content))
        return Received(upload, self._client_id(content), wire.count_bytes(record))

    def call_roll(self, grid: Grid, server_round: int) -> None:
        """Ask each new node for its client id. One that cannot say goes by its node id."""
        nodes, kind = self.server.nodes, f"query.{wire.ROLL_CALL}"
        messages = self.address(kind, server_round, sorted(nodes.connected - self._called), {}, {})
        self._called |= nodes.connected
        self._register(self.collect(kind, server_round, self.exchange(grid, messages)))

    def ask(
        self,
        grid: Grid,
        server_round: int,
        config: dict,
        query: str,
        asked: Mapping[ClientId, Notes],
    ) -> dict[ClientId, Notes]:
        """Query some clients about masks. A greeting carries the round's request."""
        server, nodes, kind = self.server, self.server.nodes, f"query.{query}"
        known = {node: nodes.client_id(node) for node in sorted(nodes.connected)}
        notes = {node: asked[client] for node, client in known.items() if client in asked}
        shared, size = server.request(config[STAGE]) if query == GREET else {}, self.download_bytes
        messages = self.address(kind, server_round, notes, shared, config, notes.__getitem__)
        replies = self.collect(kind, server_round, self.exchange(grid, messages))
        self.download_bytes = size
        if query == GREET:
            self._register(replies)
        return {nodes.client_id(node): self._notes(own) for node, own in replies.accepted.items()}

    def _register(self, replies: Replies[RecordDict]) -> None:
        # A bad id is reported when that node's upload is left out for the same reason.
        nodes = self.server.nodes
        claims = replies.read(self._client_id).accepted
        disputed = nodes.disputes(claims)
        nodes.register({node: name for node, name in claims.items() if node not in disputed})

    def deliver(self, grid: Grid, config: ConfigRecord) -> dict[str, float]:
        """Hand the result to every node that lacks it, by a train message if nothing else will."""
        server_round, result = self.server.state.server_round, self.server.result()
        connected, size = set(grid.get_node_ids()), 0.0
        for kind in ("evaluate", "train"):
            lacking = connected - self.up_to_date
            nodes = lacking & self.train_only if kind == "train" else lacking - self.train_only
            if nodes:
                settings = {**config, STAGE: wire.DELIVER}
                messages = self.address(kind, server_round, sorted(nodes), result, settings)
                replies = self.collect(kind, server_round, self.exchange(grid, messages))
                replies.report("deliver")
                self.up_to_date |= replies.accepted.keys()
                size = self.download_bytes
        return {"num-delivered": len(self.up_to_date), "delivery-bytes": size}

    def _notes(self, content: RecordDict) -> Notes:
        return dict(content.config_records.get(self.config_key, {}))

    def _client_id(self, content: RecordDict) -> str | None:
        return wire.read_client_id(self._notes(content))
