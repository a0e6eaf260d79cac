"""Flower messages to the nodes of a federation, and what comes back."""

from collections.abc import Callable, Iterable
from statistics import fmean

from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import Grid

from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.strategies import _wire as wire
from torch_spahm.strategies._federation import Federation
from torch_spahm.strategies._inbox import Inbox, logger, sort_replies
from torch_spahm.strategies._metrics import average, check_reports
from torch_spahm.strategies._uploads import Upload

MetricsFn = Callable[[list[RecordDict], str], MetricRecord]

# Flower gives a missing handler the error code of any other exception, so only its text tells.
_NO_EVALUATE_HANDLER = "No evaluate function registered"


class Courier:
    """Addresses each batch of messages, and remembers it until its replies are in.

    Attributes:
        download_bytes: The mean size of the arrays in the latest batch.
        up_to_date: The nodes known to hold the current result.
        train_only: The nodes found to have no evaluate handler.
    """

    def __init__(self, federation: Federation, arrays_key: str, config_key: str) -> None:
        self.federation = federation
        self.arrays_key = arrays_key
        self.config_key = config_key
        self.download_bytes = 0.0
        self.up_to_date: set[int] = set()
        self.train_only: set[int] = set()
        self._called: set[int] = set()
        self._sent: dict[tuple[str, int], list[Metadata]] = {}

    def address(
        self, kind: str, server_round: int, nodes: Iterable[int], shared: Arrays, config: dict
    ) -> list[Message]:
        """Give each node the shared arrays and its own assignment, in records of its own."""
        common = wire.encode(shared)
        messages, sizes = [], []
        for node in nodes:
            arrays = ArrayRecord(dict(common))
            settings = ConfigRecord({**config, wire.ROUND: server_round})
            if upload := self.federation.upload_of(node):
                arrays.update(wire.encode({"assignment": upload.assignment}))
                settings[wire.UPLOAD_ROUND] = upload.server_round
            content = RecordDict({self.arrays_key: arrays, self.config_key: settings})
            messages.append(Message(content, node, kind, group_id=str(server_round)))
            sizes.append(wire.count_bytes(arrays))
        self._sent[kind, server_round] = [message.metadata for message in messages]
        self.download_bytes = fmean(sizes or [0])
        return messages

    def collect(
        self, kind: str, server_round: int, replies: Iterable[Message]
    ) -> Inbox[RecordDict]:
        inbox = sort_replies(replies, self._sent.pop((kind, server_round), None))
        if kind == "evaluate":
            unable = {node for node, why in inbox.rejected.items() if _NO_EVALUATE_HANDLER in why}
            inbox.rejected = {n: why for n, why in inbox.rejected.items() if n not in unable}
            self.train_only |= unable
            self.up_to_date |= inbox.sound.keys()
        return inbox

    def read_uploads(
        self, contents: Inbox[RecordDict], server_round: int, limits: wire.Limits
    ) -> Inbox[Upload]:
        inbox: Inbox[Upload] = Inbox({}, contents.rejected, contents.discarded)
        for node, content in contents.sound.items():
            try:
                inbox.sound[node] = self._read_upload(content, server_round, limits)
            except InputError as error:
                inbox.reject(node, error)
        return inbox

    def call_roll(self, grid: Grid, server_round: int, timeout: float) -> None:
        """Ask each new node for its client id. One that cannot say goes by its node id."""
        roster, kind = self.federation.roster, f"query.{wire.ROLL_CALL}"
        if not (nodes := roster.connected - self._called):
            return
        self._called |= nodes
        messages = self.address(kind, server_round, sorted(nodes), {}, {})
        inbox = self.collect(kind, server_round, grid.send_and_receive(messages, timeout=timeout))
        claims = {}
        for node, content in inbox.sound.items():
            try:
                claims[node] = wire.read_client_id(self._config(content))
            except InputError:
                continue  # reported when its upload is left out for the same reason
        disputed = roster.disputes(claims)
        roster.register({node: name for node, name in claims.items() if node not in disputed})

    def deliver(self, grid: Grid, config: ConfigRecord, timeout: float) -> dict[str, float]:
        """Hand the result to every node that lacks it, by a train message if nothing else will."""
        server_round, result = self.federation.ledger.server_round, self.federation.result()
        connected, size = set(grid.get_node_ids()), 0.0
        for kind in ("evaluate", "train"):
            lacking = connected - self.up_to_date
            nodes = lacking & self.train_only if kind == "train" else lacking - self.train_only
            if nodes:
                settings = {**config, wire.STAGE: wire.DELIVER}
                messages = self.address(kind, server_round, sorted(nodes), result, settings)
                replies = grid.send_and_receive(messages, timeout=timeout)
                inbox = self.collect(kind, server_round, replies)
                inbox.report("deliver")
                self.up_to_date |= inbox.sound.keys()
                size = self.download_bytes
        return {"num-delivered": len(self.up_to_date), "delivery-bytes": size}

    def _read_upload(self, content: RecordDict, server_round: int, limits: wire.Limits) -> Upload:
        record = content.get(self.arrays_key)
        if not isinstance(record, ArrayRecord):
            raise InputError(f"expected an ArrayRecord {self.arrays_key!r}, got {sorted(content)}")
        payloads = {name: array.data for name, array in record.items()}
        upload = Upload.read(payloads, self._config(content), server_round, limits)
        for name, array in record.items():
            if tuple(array.shape) != (shape := tuple(upload.arrays[name].shape)):
                raise InputError(f"array {name!r} claims shape {array.shape} but holds {shape}")
        return upload

    def _config(self, content: RecordDict) -> ConfigRecord:
        return content.config_records.get(self.config_key, ConfigRecord())


def combine_metrics(
    contents: dict[int, RecordDict], weight_key: str, combine: MetricsFn | None
) -> tuple[dict, dict[int, str]]:
    """Return the clients' combined metrics, and the faults of those left out of them."""
    reports = {node: _metrics_of(content) for node, content in contents.items()}
    faults = check_reports(reports, weight_key)
    usable = [node for node in reports if reports[node] and node not in faults]
    if combine is not None and usable:
        try:
            return dict(combine([contents[node] for node in usable], weight_key)), faults
        except Exception:  # one client's odd report must not end the run
            logger.exception("The metrics function failed; using weighted means instead.")
    return average([reports[node] for node in usable], weight_key), faults


def _metrics_of(content: RecordDict) -> dict:
    return {k: v for record in content.metric_records.values() for k, v in record.items()}
