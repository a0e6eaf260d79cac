"""Which sequence has which behaviour, the paths, and their joint probability with the frames.

Emissions and transitions are integrated out. A behaviour keeps its number for as long as it lives.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._windows import Windows
from torch_spahm.prior import BlockPrior


class Track(NamedTuple):
    """One sequence's part of the state.

    Attributes:
        behaviours: The K that it may use. Some may hold none of its frames.
        path: (T,) positions in `behaviours`.
        scatter: (K, 1 + W, 1 + W).
        counts: (K, K) transitions.
    """

    behaviours: tuple[int, ...]
    path: np.ndarray
    scatter: np.ndarray
    counts: np.ndarray

    @property
    def labels(self) -> np.ndarray:
        return np.array(self.behaviours)[self.path]


class Behaviour(NamedTuple):
    """How many sequences have it, and the scatter and log evidence of all its frames."""

    holders: int
    scatter: np.ndarray
    evidence: float


@dataclass(frozen=True)
class Model:
    """The frames and the priors. A row of transitions is Dirichlet(`spread` + `stickiness`·δ)."""

    data: Windows
    emissions: EmissionPrior
    stickiness: float
    spread: float = 1.0
    concentration: float = 1.0
    mass: float = 1.0

    @cached_property
    def buffet(self) -> BlockPrior:
        return BlockPrior.tabulate(self.concentration, self.mass, len(self.data.time.spans))

    def pseudocounts(self, size: int) -> np.ndarray:
        return self.spread + self.stickiness * np.eye(size)

    def track(self, sequence: int, behaviours: Sequence[int], path: np.ndarray) -> Track:
        size = len(behaviours)
        scatter = self.data.scatter_by_state(path, size, self.data.time.spans[sequence])
        counts = np.bincount(path[:-1] * size + path[1:], minlength=size**2).reshape(size, size)
        return Track(tuple(behaviours), path, scatter, counts)

    def log_path(self, track: Track) -> float:
        cells = self.pseudocounts(len(track.behaviours))
        rows = gammaln(cells[0].sum()) - gammaln(cells[0].sum() + track.counts.sum(1))
        steps = (gammaln(cells + track.counts) - gammaln(cells)).sum() + rows.sum()
        return float(steps - np.log(len(cells)))


@dataclass(frozen=True)
class State:
    """A point of the chain. `log_paths` is the sum of the tracks' `log_path`."""

    model: Model
    tracks: Mapping[int, Track] = field(default_factory=dict)
    library: Mapping[int, Behaviour] = field(default_factory=dict)
    log_paths: float = 0.0

    @cached_property
    def log_joint(self) -> float:
        buffet = self.model.buffet
        library = sum(buffet.scores[own.holders] + own.evidence for own in self.library.values())
        return float(library + buffet.constant + self.log_paths + self.model.data.log_jacobian)

    @property
    def unused_number(self) -> int:
        return max(self.library) + 1

    def scatter(self, behaviours: Iterable[int]) -> np.ndarray:
        return np.array([self.library[k].scatter for k in behaviours])

    def under(self, model: Model) -> "State":
        return replace(self, model=model, log_paths=sum(map(model.log_path, self.tracks.values())))

    def with_tracks(self, tracks: Mapping[int, Track]) -> "State":
        """Replace these sequences' tracks, and score again only the behaviours that they touch."""
        leaving = [(-1, self.tracks[i]) for i in tracks if i in self.tracks]
        library, log_paths, touched = dict(self.library), self.log_paths, set[int]()
        for sign, track in [*leaving, *((1, track) for track in tracks.values())]:
            log_paths += sign * self.model.log_path(track)
            touched.update(track.behaviours)
            for k, scatter in zip(track.behaviours, sign * track.scatter, strict=True):
                holders, before, _ = library.get(k, (0, 0, 0))
                library[k] = Behaviour(holders + sign, before + scatter, 0.0)
        alive = [k for k in touched if library[k].holders]
        evidence = self.model.emissions.log_evidence(np.array([library[k].scatter for k in alive]))
        library |= {
            k: library[k]._replace(evidence=e) for k, e in zip(alive, evidence, strict=True)
        }
        library = {k: own for k, own in library.items() if own.holders}
        return State(self.model, {**self.tracks, **tracks}, library, log_paths)
