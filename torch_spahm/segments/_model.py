"""One image's posterior over ordered partitions of its superpixels, and its settings."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.cluster.hierarchy import fcluster, linkage

from torch_spahm.segments._likelihood import Appearance
from torch_spahm.segments._prior import LayerPrior
from torch_spahm.segments._superpixels import Superpixels

# A logistic regression of people's boundaries on the cues: `python -m benchmarks.segments edges`.
EDGE_WEIGHTS, EDGE_BIAS = (2.57, 1.17, 0.67, 0.36), -5.82
_LEAK = 1e-3  # through the sharpest edge, which keeps the graph connected


class Settings(NamedTuple):
    """The defaults are where `python -m benchmarks.segments tune search` ends.

    Attributes:
        barrier: How much an edge lowers the correlation across it.
        reach: The squared lengthscale, in superpixels.
        rank: Of the layers' covariance.
        noise: The share of a layer's variance that is independent between superpixels.
        discount: Of the Pitman-Yor process.
        concentration: Of the same.
        colour_draws: How many draws a superpixel's colour histogram counts as.
        texture_draws: The same for its texture.
        strength: The total of each Dirichlet prior.
        power: Tempers the likelihood, as neighbouring superpixels are far from independent.
        layers: How many the start has.
    """

    barrier: float = 45.0
    reach: float = 2000.0
    rank: int = 19
    noise: float = 0.03
    discount: float = 0.1
    concentration: float = 3.0
    colour_draws: float = 20.0
    texture_draws: float = 15.0
    strength: float = 20.0
    power: float = 0.04
    layers: int = 14


class Model:
    """Labels are (N,) integers from 0, the front layer, with no gaps."""

    def __init__(self, parts: Superpixels, settings: Settings) -> None:
        self.parts, self._layers = parts, settings.layers
        self.prior = LayerPrior(
            _loadings(parts, settings), settings.discount, settings.concentration
        )
        draws = settings.colour_draws, settings.texture_draws
        self.appearance = Appearance(parts.histograms, draws, settings.strength, settings.power)

    def log_joint(self, labels: np.ndarray, floor: float = -np.inf) -> float:
        """Return log p(labels, histograms), or -inf once it is sure to be below `floor`."""
        likelihood = self.appearance.log_likelihood(labels)
        return likelihood + self.prior.log_probability(labels, floor - likelihood)

    def scores(self, labels: np.ndarray) -> np.ndarray:
        """Return how well each superpixel suits each layer, (N, K), given the others' labels."""
        members = np.eye(labels.max() + 1)[labels]
        return self.prior.log_conditionals(labels) + self.appearance.fits(members)

    def start(self) -> np.ndarray:
        """Cluster the superpixels by their correlations under the prior, the largest in front."""
        loadings = self.prior.loadings
        if len(loadings) == 1:
            return np.zeros(1, int)
        return by_size(fcluster(linkage(loadings, "average", "cosine"), self._layers, "maxclust"))

    def random_start(self, random: np.random.Generator) -> np.ndarray:
        """Draw a few superpixels, and put each of the rest with the one it most correlates with."""
        centres = random.permutation(self.prior.loadings)[: self._layers]
        return compact((self.prior.loadings @ centres.T).argmax(1))


def by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber `labels`, of any shape, from 0 for the commonest."""
    return np.argsort(np.argsort(-np.bincount(labels.ravel()), kind="stable"))[labels]


def compact(depths: np.ndarray) -> np.ndarray:
    """Renumber `depths`, (N,), from 0 with no gaps, keeping their order."""
    return np.unique(depths, return_inverse=True)[1]


def edge_probabilities(parts: Superpixels) -> np.ndarray:
    """Return the chance, (E,), that a person would draw a boundary between each pair."""
    return special.expit(parts.cues @ EDGE_WEIGHTS + EDGE_BIAS)


def _loadings(parts: Superpixels, settings: Settings) -> np.ndarray:
    """Return A, (N, D), where A·Aᵀ is a Matérn covariance on the graph of the superpixels.

    With the graph's Laplacian L it is (I + reach·L)⁻², cut to low rank and scaled to a constant
    diagonal. It falls with distance, and faster across edges, which conduct little.
    """
    openness = np.exp(-settings.barrier * edge_probabilities(parts)) + _LEAK
    usual = parts.lengths.mean() if len(parts.lengths) else 1  # a lone superpixel has no border
    weights = parts.graph(openness * parts.lengths / usual).toarray()
    smoothest = 0, min(settings.rank, len(weights)) - 1
    values, vectors = linalg.eigh(np.diag(weights.sum(1)) - weights, subset_by_index=smoothest)
    loadings = vectors / (1 + settings.reach * values)
    return loadings * np.sqrt((1 - settings.noise) / np.square(loadings).sum(1, keepdims=True))
