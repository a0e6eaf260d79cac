"""The round logic behind both of Flower's strategy APIs, for every kind of model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from torch_spahm._storage import PathLike
from torch_spahm.aggregation import MATCH, Aggregator, Arrays
from torch_spahm.strategies._identities import find_predecessors
from torch_spahm.strategies._inbox import Inbox, logger
from torch_spahm.strategies._ledger import Ledger, Owner
from torch_spahm.strategies._roster import Roster
from torch_spahm.strategies._uploads import Upload, find_culprits, screen, screen_sizes
from torch_spahm.strategies._wire import CLIENT_ID, Limits


class Federation:
    """One run of the server, resumed from the checkpoint in `checkpoint_dir` if there is one."""

    def __init__(
        self, aggregator: Aggregator, min_replies: int, checkpoint_dir: PathLike | None
    ) -> None:
        self.aggregator = aggregator
        self.min_replies = min_replies
        self.roster = Roster()
        self.ledger = Ledger()
        self._checkpoint = None
        if checkpoint_dir is not None:
            Path(checkpoint_dir).mkdir(parents=True, exist_ok=True)  # fail before any training
            self._checkpoint = Path(checkpoint_dir, "checkpoint.safetensors")
            if self._checkpoint.exists():
                self.ledger = Ledger.load(self._checkpoint, type(aggregator).__name__)
        self._unclaimed = {owner for owner in self.ledger.uploads if isinstance(owner, int)}

    @property
    def stage(self) -> str | None:
        return self.aggregator.next_stage(self.ledger.state)

    @property
    def has_result(self) -> bool:
        """Whether there is a fused set, or the outcome of an aggregator that needs none."""
        return bool(self.ledger.uploads) or self.stage is None

    def log_if_unfinished(self) -> None:
        if not self.has_result:
            logger.error("The run ended without a result: see above, or raise num_rounds.")
        elif self.stage not in (None, MATCH):
            logger.warning("The run ended before stage %r: raise num_rounds.", self.stage)

    def begin_with(self, arrays: Arrays) -> None:
        """Take the caller's initial arrays as the state, unless there is one already."""
        if not self.ledger.state:
            self.ledger = replace(self.ledger, state=arrays)

    def request(self, stage: str) -> Arrays:
        return self._with_ids(self.aggregator.request(stage, self.ledger.state))

    def result(self) -> Arrays:
        return self._with_ids(self.aggregator.result(self.ledger.state))

    def upload_of(self, node: int) -> Upload | None:
        uploads = self.ledger.uploads
        return uploads.get(self.roster.owner(node), uploads.get(node))

    def play(
        self, server_round: int, inbox: Inbox[Upload], limits: Limits
    ) -> tuple[bool, dict[str, float]]:
        """Aggregate the sound uploads. Return whether the result moved on, and the metrics."""
        stage, updated = self.stage, None
        if stage is not None:
            screen(inbox, self.aggregator, stage, self.ledger.state, self._precedent())
            if stage == MATCH:
                screen_sizes(inbox, self.ledger.uploads.values(), limits.max_ratio)
            for node, reason in self.roster.disputes(_claims(inbox.sound)).items():
                inbox.reject(node, reason)
            updated = self._aggregate_despite_faults(stage, inbox)
        metrics: dict[str, float] = {**inbox.report("aggregate_train")}
        if updated is None:
            logger.warning(
                "aggregate_train: keeping the previous result (%d sound replies, min_replies=%d)",
                len(inbox.sound),
                self.min_replies,
            )
        else:
            self.roster.register(_claims(inbox.sound))
            if stage == MATCH:
                self._forget_unclaimed()
        self.ledger = replace(updated or self.ledger, server_round=server_round)
        if self._checkpoint:
            self.ledger.save(self._checkpoint, type(self.aggregator).__name__)
        return updated is not None, metrics | {
            "aggregated": int(updated is not None),
            "num-atoms": len(self.ledger.atom_ids),
            "num-uploads": len(self.ledger.uploads),
            "upload-bytes": fmean([upload.size for upload in inbox.sound.values()] or [0]),
        }

    def _aggregate_despite_faults(self, stage: str, inbox: Inbox[Upload]) -> Ledger | None:
        """If aggregation fails though every check passed, try again without the culprits."""
        while len(inbox.sound) >= self.min_replies:
            try:
                return self._aggregate(stage, inbox.sound)
            except Exception as error:
                failure = error
            culprits = find_culprits(
                inbox.sound, self.aggregator, stage, self.ledger.state, self._precedent()
            )
            for node, reason in culprits.items():
                inbox.reject(node, reason)
            if not (culprits and inbox.sound):  # no client stands out, so the fault may be ours
                logger.error("aggregate_train: stage %r failed", stage, exc_info=failure)
                break
        return None

    def _aggregate(self, stage: str, fresh: Mapping[int, Upload]) -> Ledger:
        uploads = self._still_current(fresh) if stage == MATCH else {}
        for node, upload in fresh.items():
            owner = self.roster.owner(node) if upload.client_id is None else upload.client_id
            uploads[owner] = upload
        # Ordered by content, so that not even rounding depends on node ids or arrival.
        owners = sorted(uploads, key=lambda owner: (uploads[owner].digest, str(owner)))
        replies = [uploads[owner].arrays for owner in owners]
        outcome = self.aggregator.aggregate(stage, self.ledger.state, replies)
        if stage != MATCH or outcome.assignments is None:
            return replace(self.ledger, state=outcome.state)
        matched = {
            owner: replace(uploads[owner], assignment=assignment.cpu())
            for owner, assignment in zip(owners, outcome.assignments, strict=True)
        }
        return self._carry_identities(outcome.state, matched)

    def _still_current(self, fresh: Mapping[int, Upload]) -> dict[Owner, Upload]:
        gone = {*fresh, *map(self.roster.owner, fresh), *(self._unclaimed - self.roster.connected)}
        return {owner: kept for owner, kept in self.ledger.uploads.items() if owner not in gone}

    def _forget_unclaimed(self) -> None:
        if lost := self._unclaimed - self.roster.connected:
            logger.warning(
                "Dropped %d uploads of the earlier run, lest their clients count twice under new "
                "node ids. Clients that send a %s keep theirs.",
                len(lost),
                CLIENT_ID,
            )
        self._unclaimed = set()

    def _carry_identities(self, state: Arrays, uploads: dict[Owner, Upload]) -> Ledger:
        old = self.ledger
        rows = find_predecessors(old.uploads.values(), uploads.values(), len(state["atoms"]))
        predecessors = torch.tensor(rows, dtype=torch.int64)
        is_new = predecessors < 0
        ids = old.next_id + is_new.cumsum(0) - 1
        ids[~is_new] = old.atom_ids[predecessors[~is_new]]
        order = ids.argsort()
        if (reordered := self.aggregator.reorder(state, order)) is not None:
            state, ids = reordered, ids[order]
            new_row = torch.cat([order.argsort(), torch.tensor([-1])])  # -1 stays -1
            uploads = {o: replace(u, assignment=new_row[u.assignment]) for o, u in uploads.items()}
        return Ledger(old.server_round, state, uploads, ids, old.next_id + int(is_new.sum()))

    def _precedent(self) -> Arrays | None:
        remembered = (upload.arrays for upload in self.ledger.uploads.values())
        return next((arrays for arrays in remembered if len(arrays["atoms"])), None)

    def _with_ids(self, arrays: Arrays) -> dict[str, Tensor]:
        if self.ledger.uploads and "atoms" in arrays:
            return {**arrays, "atom_ids": self.ledger.atom_ids}
        return dict(arrays)


def _claims(uploads: Mapping[int, Upload]) -> dict[int, str | None]:
    return {node: upload.client_id for node, upload in uploads.items()}
