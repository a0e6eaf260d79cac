"""Maximisation-expectation search: local moves, and the larger ones that get them unstuck."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torch_spahm.mixtures._dp.moves import gather, merge, reassign, settle
from torch_spahm.mixtures._dp.partition import Partition, Process
from torch_spahm.search.climb import climb
from torch_spahm.search.likelihoods.plain import Learner

_SAMPLE_ROWS = 1000
_SPLIT_PIECES = (2, 4, 16)
_LLOYD_STEPS = 5
_TRIAL_STEPS = 20


@dataclass(frozen=True)
class Search:
    learner: Learner
    rng: np.random.RandomState

    def run(
        self, process: Process, rows: Tensor, num_clusters: int, max_steps: int
    ) -> tuple[Partition, int, bool]:
        """Climb from random clusters. Return the end, the steps taken, and whether it is a top."""
        start = self._divide(process, rows, num_clusters)
        moves = (reassign, merge, gather, self._split, self._regroup, self._escape)
        return climb(start, lambda state: self._refit(merge(state)), moves, max_steps)

    def _refit(self, state: Partition) -> Partition:
        family = self.learner.fit(state.process.family, state.blocks)
        if family is state.process.family:
            return state
        return state.better_of(replace(state, process=replace(state.process, family=family)))

    def _split(self, state: Partition) -> Partition:
        """Try each cluster in two pieces and in many, since no one cut improves a grid of blobs."""
        labels = state.labels.clone()
        for cluster in range(len(state.blocks)):
            members = (state.labels == cluster).nonzero().squeeze(1)
            whole = Partition.of(state.process, state.rows[members], torch.zeros_like(members))
            for pieces in _SPLIT_PIECES if len(members) > 1 else ():
                if (
                    parts := whole.better_of(self._divide(state.process, whole.rows, pieces))
                ) is not whole:
                    labels[members] = parts.labels + labels.max() + 1
                    break
        return state.better_of(state.relabelled(labels))

    def _regroup(self, state: Partition) -> Partition:
        """Cluster each cluster afresh together with its closest neighbour."""
        for pair in self._neighbours(state):
            members = torch.isin(state.labels, pair).nonzero().squeeze(1)
            now = Partition.of(state.process, state.rows[members], state.labels[members])
            for pieces in _SPLIT_PIECES[:2]:
                if (
                    parts := now.better_of(self._divide(state.process, now.rows, pieces))
                ) is not now:
                    fresh = parts.labels + len(state.blocks)
                    return state.relabelled(state.labels.index_put((members,), fresh))
        return state

    def _escape(self, state: Partition) -> Partition:
        """Cluster everything afresh. Only a few rows leave many partitions so nearly level."""
        for factor in (1, 2, 4) if len(state.rows) <= _SAMPLE_ROWS else ():
            rival = self._divide(state.process, state.rows, factor * (len(state.blocks) + 1))
            rival = settle(self._refit(rival), _TRIAL_STEPS)
            if state.better_of(rival) is rival:
                return rival
        return state

    def _neighbours(self, state: Partition) -> Iterator[Tensor]:
        count = len(state.blocks)
        if count > 1:
            others = state.attraction[:, :count].scatter(1, state.labels[:, None], -torch.inf)
            second = others.argmax(1)
            votes = (state.labels * count + second).bincount(minlength=count**2)
            closest = votes.reshape(count, count).argmax(1).tolist()
            for pair in sorted({tuple(sorted(pair)) for pair in enumerate(closest)}):
                yield state.labels.new_tensor(pair)

    def _divide(self, process: Process, rows: Tensor, pieces: int) -> Partition:
        """Grow clusters from random rows, on a sample, and then extend them to all the rows."""
        order = torch.from_numpy(self.rng.permutation(len(rows)))
        sample = rows[order[: max(_SAMPLE_ROWS, 10 * pieces)]]
        blocks = sample[:pieces]
        for _ in range(_LLOYD_STEPS):
            state = Partition.of(process, sample, process.attraction(sample, blocks).argmax(1))
            if torch.equal(state.blocks, blocks):
                break
            blocks = state.blocks
        state = settle(state, _TRIAL_STEPS)
        if len(sample) == len(rows):
            return Partition.of(process, rows, state.labels[order.argsort()])
        return Partition.of(process, rows, process.attraction(rows, state.blocks).argmax(1))
