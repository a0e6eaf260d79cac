"""What both strategies do around a round: choose nodes, name them, log, and checkpoint."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from torch_spahm._rounds import checkpoints
from torch_spahm._rounds.aggregator import Aggregator, is_match
from torch_spahm._rounds.masks.roster import GREET, Notes
from torch_spahm._rounds.masks.server import Ask, Masks
from torch_spahm._rounds.play import Masking, RoundInfo, Rules, play
from torch_spahm._rounds.program import due_sum, has_sums
from torch_spahm._rounds.result import Outcome
from torch_spahm._rounds.state import ClientId, State, Upload, in_order
from torch_spahm._storage import PathLike
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.strategies._nodes import Nodes
from torch_spahm.strategies._replies import Replies, logger, printable
from torch_spahm.strategies._wire import CLIENT_ID

_MOST_REASONS = 3


class Received(NamedTuple):
    """A node's upload, the client id that it claims, and its size in bytes."""

    upload: Upload
    client_id: str | None
    size: int


class Server:
    """One run, resumed from the checkpoint in `checkpoint_dir` if there is one.

    Attributes:
        failure: Why the last round failed, or "" if it did not.
    """

    def __init__(self, aggregator: Aggregator, checkpoint_dir: PathLike | None) -> None:
        self.aggregator, self.nodes, self.state = aggregator, Nodes(), State()
        self._checkpoint = None
        if checkpoint_dir is not None:
            Path(checkpoint_dir).mkdir(0o700, parents=True, exist_ok=True)  # before any training
            self._checkpoint = Path(checkpoint_dir, "checkpoint.safetensors")
            if self._checkpoint.exists():
                self.state = checkpoints.load(self._checkpoint, aggregator)
        known = self.state.clients.union(*(match.uploads for match in self.state.matches))
        self._earlier_nodes = {client for client in known if isinstance(client, int)}
        self._has_warned_of_sampling = self._has_dropped_uploads = False
        self.failure, self.masks, self._spared = "", Masks(), set[ClientId]()

    @property
    def stage(self) -> str | None:
        return self.aggregator.next_stage(self.state.arrays)

    @property
    def has_result(self) -> bool:
        """Whether there is a fused set, or the outcome of an aggregator that needs none."""
        return bool(self.state.matches) or self.stage is None

    def conclude(self) -> None:
        """Raise if the run failed before it had anything to show, or else log what it lacks."""
        if self.failure and not self.has_result and self.stage not in self.state.played:
            raise InputError(f"The run ended with no result. {self.failure}")
        if skipped := self.result().skipped:
            hint = "" if self.failure or self.stage is None else ": raise num_rounds"
            logger.warning("The run ended before stage %r was done%s.", skipped[0], hint)

    def begin_with(self, arrays: Arrays) -> None:
        """Take the caller's initial arrays as the state, unless there is one already."""
        if not self.state.arrays:
            self.state = replace(self.state, arrays=arrays)

    def request(self, stage: str) -> Arrays:
        return self.state.with_ids(self.aggregator.request(stage, self.state.arrays))

    def result(self) -> Outcome:
        failed = {self.nodes.client_id(c) if isinstance(c, int) else c for c in self.state.failed}
        absent = {self.nodes.client_id(c) if isinstance(c, int) else c for c in self.state.absent}
        return replace(self.state, failed=failed, absent=absent).outcome(self.aggregator)

    def assignments_of(self, node: int) -> tuple[dict[str, Tensor], dict[str, int]]:
        return self.state.assignments_of(node, self.nodes.client_id(node))

    def sample(self, kind: str, server_round: int, fraction: float, at_least: int) -> list[int]:
        """Choose among the connected nodes those to ask to "train" or to "evaluate"."""
        if kind == "train" and (stage := self.stage) and not self.aggregator.may_sample(stage):
            if fraction < 1 and not self._has_warned_of_sampling:
                self._has_warned_of_sampling = True
                logger.warning(
                    "Stage %r needs every client, so the fraction to train does not apply.", stage
                )
            unasked = {*self.state.pending, *self._spared}
            return [node for client, node in self._needed().items() if client not in unasked]
        return self.nodes.sample(
            fraction, at_least, f"{self.aggregator.seed} {kind} {server_round}"
        )

    def prepare_masks(self, server_round: int, ask: Ask, min_replies: int) -> None:
        """Draw up the roster of a `Sum`. The replies that wait under another one are dropped."""
        self._spared = set()
        if due := due_sum(self.aggregator, self.state.arrays):
            self.masks.greet(self._needed(), ask)
            resumes = bool(self.state.pending)
            clients = {*self._needed(), *self.state.summed.get(due.subject, ())}
            if self.masks.draw(due, server_round, clients, resumes, ask):
                self.state = replace(self.state, pending={})
            self._spared = self.masks.exposed(clients, min_replies)

    def notes_for(self, node: int) -> Notes:
        """Return a node's roster in a `Sum`, or else a request for its card if one is to come."""
        if due_sum(self.aggregator, self.state.arrays):
            return self.masks.notes_for(self.nodes.client_id(node))
        return {GREET: True} if has_sums(self.aggregator, self.state.arrays) else {}

    def _needed(self) -> dict[ClientId, int]:
        """Return the connected clients that may answer a stage that is not sampled."""
        nodes = {self.nodes.client_id(node): node for node in sorted(self.nodes.connected)}
        due = due_sum(self.aggregator, self.state.arrays)
        if due is None:
            return nodes
        if (members := self.state.summed.get(due.subject)) is None:
            return {
                c: node for c, node in nodes.items() if c not in self.masks.dropped[due.subject]
            }
        # After a resume, as many nameless clients as have gone are taken for the same ones.
        gone, new = members - nodes.keys(), nodes.keys() - members
        if gone <= self._earlier_nodes and len(gone) == len(new):
            members = frozenset(nodes)
            self.state = replace(self.state, summed={**self.state.summed, due.subject: members})
        return {client: node for client, node in nodes.items() if client in members}

    def play(
        self, server_round: int, replies: Replies[Received], rules: Rules, ask: Ask | None = None
    ) -> tuple[bool, dict[str, Any]]:
        """Play a round. Return whether the result moved on, and the metrics."""
        claims = {node: received.client_id for node, received in replies.accepted.items()}
        for node, reason in self.nodes.disputes(claims).items():
            replies.reject(node, reason)
        node_of: dict[ClientId, int] = {
            self.nodes.client_id(node) if claims[node] is None else str(claims[node]): node
            for node in replies.accepted
        }
        # A node that gives a new name must not also count under its old one.
        old_names = {name for n in node_of.values() for name in (n, self.nodes.client_id(n))}
        lost = self._earlier_nodes - self.nodes.connected
        # Without a name, a client that waits here and comes back on a new node would count twice.
        left = {c for c in self.state.pending if isinstance(c, int)} - self.nodes.connected
        before, stage = self.state, self.stage
        self.masks.doubt([self.nodes.client_id(node) for node in replies.rejected])
        for client, node in node_of.items():
            self.masks.hear(client, replies.accepted[node].upload.notes)
        after, info = play(
            self.aggregator,
            before,
            {client: replies.accepted[node].upload for client, node in node_of.items()},
            rules,
            failed={self.nodes.client_id(node) for node in replies.rejected},
            superseded=(old_names - node_of.keys()) | lost | left,
            masking=Masking(self.masks, ask, self._save) if ask else None,
        )
        self.state = replace(after, server_round=server_round)
        self._save(self.state)

        waiting = {self.nodes.client_id(node): node for node in self.nodes.connected}
        for client, reason in info.rejected.items():
            replies.reject({**waiting, **node_of}.get(client, 0), reason)
        self.nodes.register({node: claims[node] for node in replies.accepted})
        counts = replies.report("aggregate_train")
        self._log(stage, info, counts["num-accepted"], rules)
        self.failure = "" if info.aggregated else _explain(stage, info, replies, rules)
        has_matched = info.aggregated and is_match(stage or "")
        if has_matched:  # the earlier nodes that are still here now belong to this run
            self._earlier_nodes = lost
        if has_matched and lost and not self._has_dropped_uploads:
            self._has_dropped_uploads = True
            logger.warning(
                "Dropped %d uploads of the earlier run, lest their clients count twice under new "
                "node ids. Clients that send a %s keep theirs.",
                len(lost),
                CLIENT_ID,
            )
        return info.aggregated, counts | {
            "aggregated": int(info.aggregated),
            "num-in-result": len(after.clients),
            "num-atoms": sum(len(match.atom_ids) for match in after.matches[-1:]),
            "num-uploads": sum(len(match.uploads) for match in after.matches[-1:]),
            "upload-bytes": fmean([each.size for each in replies.accepted.values()] or [0]),
        }

    def _save(self, state: State) -> None:
        if self._checkpoint:
            checkpoints.save(state, self._checkpoint, self.aggregator)

    def _log(self, stage: str | None, info: RoundInfo, num_accepted: int, rules: Rules) -> None:
        missing = sorted(info.missing, key=in_order)
        if isinstance(info.error, InputError):
            logger.error("aggregate_train: stage %r failed: %s", stage, info.error)
        elif info.error is not None:
            logger.error("aggregate_train: stage %r failed", stage, exc_info=info.error)
        if self.state.awaited:
            logger.warning("aggregate_train: stage %r waits for the clients %s", stage, missing)
        elif info.is_redrawn:
            logger.warning("aggregate_train: asking again, without the clients %s", missing)
        elif stage != self.stage and not info.aggregated:
            logger.warning(
                "aggregate_train: stage %r ends here, since a total without the clients %s, "
                "beside those with them, would show their share",
                stage,
                missing,
            )
        elif not info.aggregated:
            logger.warning(
                "aggregate_train: keeping the previous result (%d sound replies, min_replies=%d)",
                num_accepted,
                rules.min_replies,
            )
        elif missing:
            logger.warning(
                "aggregate_train: the result goes on without the clients %s, until they answer "
                "again; see max_retries",
                missing,
            )


def _explain(stage: str | None, info: RoundInfo, replies: Replies[Received], rules: Rules) -> str:
    """Say why a round failed."""
    if info.error is not None:
        kind = f"{type(info.error).__name__}: " * (not isinstance(info.error, InputError))
        return f"Stage {stage!r} failed. {kind}{info.error}"
    reasons = Counter(map(printable, replies.rejected.values())).most_common(_MOST_REASONS)
    faults = "".join(f" Left out {count}: {reason.rstrip('.')}." for reason, count in reasons)
    return (
        f"Stage {stage!r} had {len(replies.accepted)} sound replies, "
        f"with min_replies={rules.min_replies}.{faults}"
    )
