"""One image's posterior over ordered partitions of its superpixels, and its settings."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.cluster.hierarchy import fcluster, linkage

from torch_spahm.segments._likelihood import Appearance
from torch_spahm.segments._prior import LayerPrior
from torch_spahm.segments._superpixels import Superpixels

# Of the median Berkeley photograph: the mean chance of an edge, and each cue's `_variety`.
_USUAL_EDGE, _USUAL_VARIETY = 0.15, (1.53, 0.5)
_MOST_GAIN = 2.0  # on either, or the grain of a blank picture would be taken for its content


class Settings(NamedTuple):
    """The defaults are calibrated on people's segmentations by `python -m benchmarks.segments`.

    Attributes:
        edge_weights: A logistic regression of people's boundaries on the cues, and then its bias.
        pair_weights: The log odds that people join two superpixels, by their cosine distance under
            the prior and by the share of the searches that part them; and then the bias.
        barrier: How much an edge lowers the correlation across it.
        adaptation: How far edges count relative to the image's own, from 0 to 1. People draw about
            as many boundaries in a faint picture as in a vivid one.
        leak: What passes the sharpest edge, which keeps the graph connected.
        reach: The squared lengthscale, in superpixels.
        rank: Of the layers' covariance.
        noise: The share of a layer's variance that is independent between superpixels.
        discount: Of the Pitman-Yor process.
        concentration: Of the same.
        draws: How many draws a superpixel's histograms of colour and of texture count as, in an
            image of the usual variety. They count for more in a duller one.
        strength: The total of each Dirichlet prior.
        power: Tempers the likelihood, as neighbouring superpixels are far from independent.
        layers: How many the start has.
        searches: How many local optima have a say in the segments.
    """

    edge_weights: tuple[float, ...] = (1.93, 0.79, 0.59, 0.2, 2.86, 0.83, -0.2, -5.63)
    pair_weights: tuple[float, ...] = (-2.4, -1.8, 1.8)
    barrier: float = 45.0
    adaptation: float = 0.6
    leak: float = 4e-4
    reach: float = 2000.0
    rank: int = 19
    noise: float = 0.06
    discount: float = 0.1
    concentration: float = 6.0
    draws: tuple[float, float] = (20.0, 15.0)
    strength: float = 20.0
    power: float = 0.03
    layers: int = 14
    searches: int = 3


class Model:
    """Labels are (N,) integers from 0, the front layer, with no gaps."""

    def __init__(self, parts: Superpixels, settings: Settings) -> None:
        self.parts, self._layers = parts, settings.layers
        self.edges = edge_probabilities(parts, settings)
        self.prior = LayerPrior(
            _loadings(parts, self.edges, settings), settings.discount, settings.concentration
        )
        cues = zip(settings.draws, _USUAL_VARIETY, parts.histograms, strict=True)
        draws = [worth * _gain(usual, _variety(own)) for worth, usual, own in cues]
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


def edge_probabilities(parts: Superpixels, settings: Settings) -> np.ndarray:
    """Return the chance, (E,), that a person would draw a boundary between each pair."""
    return special.expit(parts.cues @ settings.edge_weights[:-1] + settings.edge_weights[-1])


def _variety(histograms: np.ndarray) -> float:
    """Return the mean divergence of the superpixels' histograms, (N, B), from the image's."""
    return float(special.rel_entr(histograms, histograms.mean(0)).sum(1).mean())


def _gain(usual: float, own: float) -> float:
    return usual / max(own, usual / _MOST_GAIN)


def _loadings(parts: Superpixels, edges: np.ndarray, settings: Settings) -> np.ndarray:
    """Return A, (N, D), where A·Aᵀ is a Matérn covariance on the graph of the superpixels.

    With the graph's Laplacian L it is (I + reach·L)⁻², cut to low rank and scaled to a constant
    diagonal. It falls with distance, and faster across edges, which conduct little.
    """
    barrier = settings.barrier * _gain(_USUAL_EDGE, edges.mean()) ** settings.adaptation
    openness = np.exp(-barrier * edges) + settings.leak
    weights = parts.graph(openness * parts.lengths / parts.lengths.mean()).toarray()
    laplacian = (np.diag(weights.sum(1)) - weights) / np.sqrt(np.outer(parts.areas, parts.areas))
    smoothest = 0, min(settings.rank, len(weights)) - 1
    values, vectors = linalg.eigh(laplacian, subset_by_index=smoothest)
    loadings = vectors / (1 + settings.reach * values)
    return loadings * np.sqrt((1 - settings.noise) / np.square(loadings).sum(1, keepdims=True))
