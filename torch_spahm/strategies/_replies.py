"""The replies to one batch of messages, sorted into those to use and those to leave out."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from flwr.app import Message, Metadata, RecordDict

from torch_spahm.errors import InputError

logger = logging.getLogger("flwr")

T = TypeVar("T")
U = TypeVar("U")

_MAX_REASON_LENGTH = 600


@dataclass
class Replies(Generic[T]):
    """What each node sent, for as long as nothing is found wrong with it."""

    accepted: dict[int, T] = field(default_factory=dict)
    rejected: dict[int, str] = field(default_factory=dict)
    discarded: list[tuple[int, str]] = field(default_factory=list)

    def reject(self, node: int, reason: object) -> None:
        self.accepted.pop(node, None)
        self.rejected[node] = str(reason)

    def read(self, decode: Callable[[T], U]) -> "Replies[U]":
        """Decode each accepted reply, and reject those that raise `InputError`."""
        decoded: Replies[U] = Replies({}, dict(self.rejected), self.discarded)
        for node, reply in self.accepted.items():
            try:
                decoded.accepted[node] = decode(reply)
            except InputError as error:
                decoded.reject(node, error)
        return decoded

    def report(self, step: str) -> dict[str, int]:
        """Log every fault, and return the counts that go into the metrics."""
        logger.info(
            "%s: Received %d results and %d failures", step, len(self.accepted), len(self.rejected)
        )
        for node, reason in sorted(self.rejected.items()):
            logger.warning("%s: left out node %d: %s", step, node, printable(reason))
        for node, reason in self.discarded:
            logger.warning("%s: discarded a reply from node %d: %s", step, node, reason)
        return {
            "num-accepted": len(self.accepted),
            "num-rejected": len(self.rejected),
            "num-discarded": len(self.discarded),
        }


def sort_replies(
    replies: Iterable[Message], sent: Sequence[Metadata] | None
) -> Replies[RecordDict]:
    """Keep one reply per node asked. With `sent` unknown, no reply counts as stale or missing."""
    asked = {metadata.dst_node_id: metadata for metadata in sent or ()}
    # The SuperLink answers for a dead node in its own name.
    addressee = {each.message_id: node for node, each in asked.items() if each.message_id}
    found: Replies[RecordDict] = Replies()
    by_node = defaultdict(list)
    for reply in replies:
        node = reply.metadata.src_node_id
        if reply.has_error():
            node = addressee.get(reply.metadata.reply_to_message_id, node)
        if sent is None or (node in asked and _answers(reply.metadata, asked[node])):
            by_node[node].append(reply)
        else:
            found.discarded.append((node, "it is stale, or was not asked for"))

    for node in asked.keys() - by_node.keys():
        found.reject(node, "no reply in time")
    for node, (reply, *repeats) in by_node.items():
        found.discarded += [(node, "it is repeated")] * len(repeats)
        if not all(_same_content(reply, repeat) for repeat in repeats):
            found.reject(node, "expected one reply, got several that differ")
        elif reply.has_error():
            found.reject(node, f"error {reply.error.code}: {reply.error.reason}")
        else:
            found.accepted[node] = reply.content
    return found


def _answers(reply: Metadata, request: Metadata) -> bool:
    if reply.reply_to_message_id and request.message_id:  # the SuperLink's errors echo nothing else
        return reply.reply_to_message_id == request.message_id
    echoes = [(reply.message_type, request.message_type), (reply.group_id, request.group_id)]
    return all(got == expected for got, expected in echoes if got and expected)


def _same_content(first: Message, second: Message) -> bool:
    if first.has_error() or second.has_error():
        return first.has_error() and second.has_error()
    return first.content.object_id == second.content.object_id


def printable(reason: str) -> str:
    """Shorten a client's text, and keep it from forging log lines or steering a terminal."""
    if len(reason) > _MAX_REASON_LENGTH:
        half = _MAX_REASON_LENGTH // 2  # a traceback names its cause last
        reason = f"{reason[:half]} ... {reason[-half:]}"
    return "".join(char if char.isprintable() else " " for char in reason)
