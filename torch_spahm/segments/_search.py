"""The stochastic search over ordered partitions, which keeps what raises the posterior."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from torch_spahm.search.climb import climb
from torch_spahm.segments._model import Model, compact

_MAX_STEPS = 100
_LEAST_GAIN = 0.1  # above EP's own error
_SHIFT_ROUNDS = 8
_MERGE_PARTNERS = 3
_BRANCHES = 4
_NEAR_MISS = 15.0  # nats that a proposal may lose and still be worth repairing by shifts
_GEOMETRY = 10.0  # nats that a split's proposal gives to a correlation of 1


class State(NamedTuple):
    labels: np.ndarray
    log_joint: float


def search(model: Model, start: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Climb from the labels `start`, (N,), and return labels that run from front to back."""
    moves = Moves(model, random)
    every = [moves.merge, moves.reorder, moves.split]
    return climb(State(start, model.log_joint(start)), moves.shift, every, _MAX_STEPS)[0].labels


class Moves:
    """Each move returns a likelier state, or else the very one that it was given."""

    def __init__(self, model: Model, random: np.random.Generator) -> None:
        self._model, self._random = model, random
        self._tried: set[tuple[str, bytes]] = set()

    def shift(self, state: State, rounds: int = _SHIFT_ROUNDS) -> State:
        """Move superpixels to the layers that they would choose, given all the others."""
        for _ in range(rounds):
            before, labels = state, state.labels
            scores = self._model.scores(labels)
            gains = scores.max(1) - scores[np.arange(len(labels)), labels]
            movers = np.argsort(-gains)[: np.count_nonzero(gains > _LEAST_GAIN)]
            # Each gain assumes that the others stay, so fall back on the surest few.
            while len(movers) and state is before:
                moved = labels.copy()
                moved[movers] = scores[movers].argmax(1)
                state, movers = self._best(state, [moved]), movers[: len(movers) // 3]
            if state is before:
                break
        return state

    def merge(self, state: State) -> State:
        """Join each layer to one of those most like it, or share it out among all the others."""
        for members in self._layers(state, "merge"):
            labels = state.labels
            if labels.max() == 0:
                break
            own = labels[members][0]
            others = np.delete(np.arange(labels.max() + 1), own)
            gains = self._model.appearance.merge_gains(labels, own)[others]
            partners = others[np.argsort(-gains)[:_MERGE_PARTNERS]]
            targets = [*partners, others[self._model.scores(labels)[:, others].argmax(1)]]
            state = self._best(state, [np.where(members, k, labels) for k in targets], repair=True)
        return state

    def split(self, state: State) -> State:
        """Give part of each layer to another, or to a new one in front of the rest or behind."""
        for members in self._layers(state, "split"):
            labels, proposals = state.labels, []
            fits = self._model.appearance.fits(np.eye(labels.max() + 1)[labels])
            for part in self._parts(members):
                likeliest = np.where(part, fits[part].sum(0).argmax(), labels)
                proposals += [2 * labels - part, 2 * labels + part, likeliest]
            state = self._best(state, proposals, repair=True)
        return state

    def reorder(self, state: State) -> State:
        """Move each layer to the front, to the back, or to a random depth."""
        for members in self._layers(state, "reorder"):
            count = state.labels.max() + 1
            depths = 0, self._random.integers(count), count
            state = self._best(state, [np.where(members, k - 0.5, state.labels) for k in depths])
        return state

    def _parts(self, members: np.ndarray) -> Iterator[np.ndarray]:
        """Yield masks, (N,), of parts of a layer that might stand alone."""
        inside = np.flatnonzero(members)
        if len(inside) < 2:
            return
        pieces = compact(self._model.parts.pieces(members)[inside])
        tree = linkage(self._model.prior.loadings[inside], "average")
        for groups in (pieces, compact(fcluster(tree, _BRANCHES, "maxclust"))):
            for group in np.argsort(-np.bincount(groups))[1:_BRANCHES]:
                yield np.isin(np.arange(len(members)), inside[groups == group])
        yield self._halve(members)

    def _halve(self, members: np.ndarray) -> np.ndarray:
        """Run two-means from two random members, on appearance and on the prior's correlations."""
        loadings, sides = self._model.prior.loadings, np.zeros((len(members), 2))
        sides[self._random.choice(np.flatnonzero(members), 2, replace=False), [0, 1]] = 1
        for _ in range(5):
            centres = loadings.T @ sides
            scores = _GEOMETRY * loadings @ (centres / np.linalg.norm(centres, axis=0))
            chosen = np.eye(2)[(scores + self._model.appearance.fits(sides)).argmax(1)]
            if not chosen[members].any(0).all():
                break
            sides = chosen * members[:, None]
        return sides[:, sides.sum(0).argmin()] > 0

    def _layers(self, state: State, move: str) -> Iterator[np.ndarray]:
        """Yield masks, (N,), of the layers that this move has not yet tried, in random order."""
        for k in self._random.permutation(state.labels.max() + 1):
            members = state.labels == k
            if (key := (move, members.tobytes())) not in self._tried:
                self._tried.add(key)
                yield members

    def _best(self, state: State, depths: list[np.ndarray], repair: bool = False) -> State:
        """Return the likeliest of the proposed `depths`, each (N,), if it beats `state`."""
        best, floor = state, state.log_joint - repair * _NEAR_MISS
        for labels in map(compact, depths):
            if np.array_equal(labels, state.labels):
                continue
            if (log_joint := self._model.log_joint(labels, floor)) > floor:
                best, floor = State(labels, log_joint), log_joint
        if repair and best is not state:
            best = self.shift(best, rounds=2)
        return best if best.log_joint > state.log_joint + _LEAST_GAIN else state
