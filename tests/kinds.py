"""Three small clients of every kind of model, for the conformance test."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from sklearn.cluster import KMeans
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.mixture import GaussianMixture

from tests.gp import models as m
from tests.hmm.chains import CORNERS, gaussian_hmm
from torch_spahm import Gaussian, Policy, gp, hmm, mixtures, nn, topics

HELD = [[0, 1, 2], [2, 0, 1], [3, 1]]  # only the last client has atom 3
CENTRES = np.array([[0.0, 0], [8, 0], [0, 8], [8, 8]])
BARS = np.kron(np.eye(4), np.ones(5)) / 5


@dataclass(frozen=True)
class Kind:
    """`predict` turns a client's predictor into numbers that no atom's place affects."""

    name: str
    aggregator: Callable
    clients: Callable
    fused: type
    predict: Callable

    def probe(self, fused):
        return self.predict(getattr(fused, "model", fused))


@cache
def gp_clients():
    spans = [(0, 2), (0, 2), (2, 4)]
    return [
        gp.GPClient(m.SGPR(*m.rows(a, b, seed=j), m.grid(a + 0.3, b - 0.3, 3) + j / 100))
        for j, (a, b) in enumerate(spans)
    ]


@cache
def settled_clients():
    """With nothing but q left to learn, refinement ends in one place whoever answers when."""
    clients = []
    for j, (a, b) in enumerate([(0, 2), (0, 2), (2, 4)]):
        noise = FixedNoiseGaussianLikelihood(torch.full((60,), m.NOISE).double())
        model = m.SGPR(*m.rows(a, b, seed=j), m.grid(a + 0.3, b - 0.3, 3), likelihood=noise)
        clients.append(gp.GPClient(model.requires_grad_(False)))
    return clients


def gp_moments(model):
    latent = model.predict(m.grid(0.1, 3.9, 9))
    return np.stack([latent.mean.numpy(), latent.variance.numpy()])


@cache
def mixture_clients(estimator):
    random = np.random.default_rng(0)
    rows = [CENTRES[np.repeat(held, 30)] + random.normal(size=(30 * len(held), 2)) for held in HELD]
    models = [estimator(len(h), random_state=0).fit(x) for h, x in zip(HELD, rows, strict=True)]
    return list(map(mixtures.MixtureClient, models, rows))


@cache
def lda_clients():
    clients = []
    for j, held in enumerate(HELD):
        model = LatentDirichletAllocation(len(held))
        model.doc_topic_prior_ = model.topic_word_prior_ = 0.1
        model.components_ = 0.1 + np.random.default_rng(j).poisson(500 * BARS[held] + 0.5)
        documents = np.random.default_rng(j).poisson(50 * BARS[held] + 0.1)
        words, few = [f"word {i}" for i in range(20)], Policy(min_rows=1, max_features_per_row=1)
        clients.append(topics.LDAClient(model, words, documents, policy=few))
    return clients


@cache
def hmm_clients():
    return [hmm.HMMClient(gaussian_hmm(CORNERS[h], frames=100 + j)) for j, h in enumerate(HELD)]


@cache
def network_clients():
    random = torch.Generator().manual_seed(0)
    first, last = torch.randn(2, 4, 4, generator=random, dtype=torch.float64)
    clients = []
    for held in HELD:
        layers = torch.nn.Linear(2, len(held)), torch.nn.ReLU(), torch.nn.Linear(len(held), 4)
        model = torch.nn.Sequential(*layers).double()
        ring = torch.tensor(CENTRES - 4)[held] + first[held, :2] / 9
        model.load_state_dict(
            {
                "0.weight": ring,
                "0.bias": first[held, 2],
                "2.weight": last[:, held],
                "2.bias": last[0],
            }
        )
        x = torch.randn(40, 2, generator=random, dtype=torch.float64)
        clients.append(nn.NetworkClient(model, x, (x > 0).long() @ torch.tensor([1, 2])))
    return clients


def network(name, rounds):
    aggregator = partial(nn.NetworkAggregator, refinement_rounds=rounds)
    outputs = torch.no_grad()(lambda model: model(torch.tensor(CENTRES - 3)).numpy())
    return Kind(name, aggregator, network_clients, nn.FusedNetwork, outputs)


def mixture(name, estimator, rounds):
    aggregator = partial(mixtures.MixtureAggregator, rounds, tol=0)
    clients = partial(mixture_clients, estimator)
    return Kind(name, aggregator, clients, mixtures.FusedMixture, lambda e: e.score(CENTRES))


def sparse_gp(mode, clients=gp_clients, name=None, **options):
    options = {"family": Gaussian(noise_variance=0.01), **options}
    aggregator = partial(gp.GPAggregator, mode, **options)
    return Kind(f"gp-{name or mode}", aggregator, clients, gp.FusedGP, gp_moments)


def topic_shares(model):
    return np.sort(model.transform(20 * BARS + 1), axis=1)


KINDS = [
    sparse_gp("posterior"),
    sparse_gp("exact", refinement_rounds=0),
    sparse_gp("exact", refinement_rounds=1, name="exact-refined"),
    sparse_gp("refine", settled_clients, refinement_rounds=3),
    mixture("k-means", KMeans, 0),
    mixture("gaussian-mixture", GaussianMixture, 2),
    Kind("lda", topics.LDAAggregator, lda_clients, topics.FusedLDA, topic_shares),
    Kind(
        "lda-refined", partial(topics.LDAAggregator, 2), lda_clients, topics.FusedLDA, topic_shares
    ),
    network("network", 0),
    network("network-sums", 2),
    Kind("hmm", hmm.HMMAggregator, hmm_clients, hmm.FusedHMM, lambda h: h.score(CORNERS)),
]
