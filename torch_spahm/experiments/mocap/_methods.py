"""The ways to segment the sequences. None of them is given the labels."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from sklearn.cluster import KMeans

from torch_spahm import fuse, hmm
from torch_spahm.hmm._bp.chain import MONITOR_EVERY

_KMEANS_RESTARTS = 50
_EXERCISES = 12  # which the k-means baselines are told


@dataclass(frozen=True)
class Settings:
    """What may be chosen. The local and the joint models are fitted alike."""

    methods: Sequence[str]
    restarts: int
    noise_prior: float | None
    iterations: int = 300


@dataclass(frozen=True)
class Segmentation:
    """One path for each sequence, the number of states, and the CPU time to fit and fuse."""

    paths: list[np.ndarray]
    num_states: int
    seconds: float
    sampled: hmm.BPHMM | None = None


@dataclass(frozen=True)
class Trial:
    """One repetition's sequences, each one's subject counted from 0, and the models it shares.

    `monitor` scores a sampler's state for its trace, and has no effect on the chain.
    """

    sequences: list[np.ndarray]
    subjects: list[int]
    settings: Settings
    seed: int
    progress: Progress
    monitor: Callable[[np.ndarray], float] | None = None

    @cached_property
    def local(self) -> tuple[list[hmm.HMM], float]:
        """Each subject's model, and the seconds that they took together."""
        started, models = time.process_time(), []
        for subject in sorted(set(self.subjects)):
            own = [
                x for x, who in zip(self.sequences, self.subjects, strict=True) if who == subject
            ]
            models.append(self.fit(own, "Fitting one subject's model"))
        return models, time.process_time() - started

    def fit(self, sequences: list[np.ndarray], description: str) -> hmm.HMM:
        task = self.progress.add_task(description, total=self.settings.restarts)
        model = hmm.fit_hmm(
            sequences,
            "autoregressive",
            seed=self.seed,
            restarts=self.settings.restarts,
            max_states=40,
            noise_prior=self.settings.noise_prior,
            progress=lambda _: self.progress.advance(task),
        )
        self.progress.remove_task(task)
        return model

    def segment(self, build: Callable[[], hmm.HMM], seconds: float) -> Segmentation:
        """Decode every sequence with the model that `build` returns, adding its time."""
        started = time.process_time()
        model = build()
        seconds += time.process_time() - started
        paths = [model.decode(sequence).numpy() for sequence in self.sequences]
        return Segmentation(paths, model.num_states, seconds)


def spahm(trial: Trial) -> Segmentation:
    models, seconds = trial.local
    return trial.segment(lambda: hmm.fuse_models(models, seed=trial.seed), seconds)


def spahm_parameters(trial: Trial) -> Segmentation:
    """Match the states' parameters as plain Gaussian atoms, blind to the frames behind them."""
    models, seconds = trial.local

    def build() -> hmm.HMM:
        fusion = fuse([_parameters(model) for model in models], seed=trial.seed)
        return hmm.fuse_models(models, assignments=fusion.assignments)

    return trial.segment(build, seconds)


def kmeans_matching(describe: Callable[[hmm.HMM], np.ndarray], trial: Trial) -> Segmentation:
    """Cluster the states by the rows that `describe` gives, and pool as SPAHM does."""
    models, seconds = trial.local

    def build() -> hmm.HMM:
        states = np.concatenate([describe(model) for model in models])
        count = min(_EXERCISES, len(states))
        labels = KMeans(count, n_init=_KMEANS_RESTARTS, random_state=trial.seed).fit_predict(states)
        clusters = torch.from_numpy(np.unique(labels, return_inverse=True)[1])
        return hmm.fuse_models(models, assignments=clusters.split([m.num_states for m in models]))

    return trial.segment(build, seconds)


def local(trial: Trial) -> Segmentation:
    """Each subject decodes their own sequences, and no state is shared."""
    models, seconds = trial.local
    offsets = np.cumsum([0, *(model.num_states for model in models)])
    paths = [
        models[subject].decode(sequence).numpy() + offsets[subject]
        for sequence, subject in zip(trial.sequences, trial.subjects, strict=True)
    ]
    return Segmentation(paths, int(offsets[-1]), seconds)


def joint(trial: Trial) -> Segmentation:
    return trial.segment(lambda: trial.fit(trial.sequences, "Fitting the joint model"), 0.0)


def bp_hmm(trial: Trial, **options: Any) -> Segmentation:
    """Sample a library of behaviours for all the sequences together."""
    iterations, started = trial.settings.iterations, time.process_time()
    task = trial.progress.add_task("Sampling behaviours", total=iterations)

    def monitor(states: np.ndarray) -> float:
        trial.progress.advance(task, MONITOR_EVERY)
        return trial.monitor(states) if trial.monitor else np.nan

    options |= {"seed": trial.seed, "iterations": iterations, "monitor": monitor, "verbose": False}
    model = hmm.fit_bphmm(trial.sequences, "autoregressive", **options)
    trial.progress.remove_task(task)
    if len(model.trace["iteration"]) <= iterations:  # a study must not record a cut-off chain
        raise KeyboardInterrupt
    paths = [path.numpy() for path in model.paths]
    return Segmentation(paths, model.num_states, time.process_time() - started, model)


def _parameters(model: hmm.HMM) -> np.ndarray:
    """Return each state's dynamics, intercept and noise as one row."""
    rows, columns = torch.tril_indices(model.num_channels, model.num_channels)
    parts = [model.coefficients.flatten(1), model.intercepts, model.covariances[:, rows, columns]]
    return torch.cat(parts, dim=1).numpy()


def _log_noise(model: hmm.HMM) -> np.ndarray:
    """Return the matrix logarithm of each state's covariance as one row."""
    values, vectors = np.linalg.eigh(model.covariances.numpy())
    return ((vectors * np.log(values)[:, None]) @ vectors.mT).reshape(model.num_states, -1)


METHODS: dict[str, Callable[[Trial], Segmentation]] = {
    "spahm": spahm,
    "local": local,
    "kmeans-matching": partial(kmeans_matching, _parameters),
    "joint": joint,
    "spahm-parameters": spahm_parameters,
    "kmeans-log-noise": partial(kmeans_matching, _log_noise),
    "bp-hmm": bp_hmm,
    "bp-hmm-spahm": partial(bp_hmm, start="spahm"),
    "bp-hmm-unannealed": partial(bp_hmm, annealing=0),
    "bp-hmm-births": partial(bp_hmm, annealing=0, moves=["births"]),
    "bp-hmm-splits": partial(bp_hmm, annealing=0, moves=["splits"]),
    "bp-hmm-prior": partial(bp_hmm, annealing=0, moves=["prior-births"]),
}
DEFAULT_METHODS = [name for name in METHODS if not name.startswith("bp-hmm")]
