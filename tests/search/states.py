import numpy as np
import torch

from torch_spahm import Gaussian
from torch_spahm.prior import BlockPrior
from torch_spahm.search.arrays import to_host
from torch_spahm.search.candidates import Candidates
from torch_spahm.search.clients import Clients
from torch_spahm.search.likelihoods.dispatch import likelihood_of
from torch_spahm.search.moves import rematch
from torch_spahm.search.state import State
from torch_spahm.search.transfer import Proposals, transfer

FAMILY = Gaussian(mean=0.5, prior_variance=25.0, noise_variance=1.0)


def state_of(local_atoms, assignments, device="cpu", family=FAMILY):
    atoms = torch.tensor(np.concatenate(local_atoms), dtype=torch.float64, device=device)
    clients = Clients(np.array([len(own) for own in local_atoms]))
    labels = np.concatenate(assignments).astype(np.int64)
    likelihood = likelihood_of(family, atoms, clients.sizes[clients.sizes > 0])
    return State.of(clients, likelihood, BlockPrior.tabulate(1.5, 2.0, len(local_atoms)), labels)


def options_of(state):
    return Candidates(state, 100).at(state)


def moved(state, propose):
    proposed = propose(state, options_of(state))
    proposals = proposed if propose is rematch else Proposals.by_block(state, proposed)
    return transfer(state, proposals, propose is rematch, False)[0]


def assignments_of(state):
    return np.split(to_host(state.labels), state.clients.offsets[1:-1])


def random_problem(seed, clients, most, width=2):
    """Overlapping atoms with an arbitrary, valid matching. Some clients are empty."""
    rng = np.random.default_rng(seed)
    sizes = [most, *rng.integers(0, most + 1, clients - 1)]
    local_atoms = [rng.normal(0, 2, (size, width)) for size in sizes]
    return local_atoms, [rng.permutation(most + 1)[:size] for size in sizes]
