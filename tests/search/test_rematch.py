from itertools import product

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from benchmarks.problems import simulated
from tests import oracles
from tests.search.states import FAMILY, assignments_of, moved, options_of, random_problem, state_of
from torch_spahm import fuse
from torch_spahm.search import nearest
from torch_spahm.search.arrays import to_host
from torch_spahm.search.assignment import assign
from torch_spahm.search.candidates import Candidates
from torch_spahm.search.confidence import marginals
from torch_spahm.search.moves import rematch


@pytest.mark.parametrize("seed", range(12))
def test_each_hungarian_step_agrees_with_brute_force(seed, device):
    local_atoms, assignments = random_problem(seed, clients=3, most=3, width=1)
    state = state_of(local_atoms, assignments, device)
    assignments, labels = assignments_of(state), to_host(state.labels).copy()
    proposals = rematch(state, options_of(state))
    labels[to_host(proposals.rows)] = to_host(proposals.targets)
    proposed = np.split(labels, state.clients.offsets[1:-1])

    def with_client(client, labels):
        trial = [*assignments[:client], labels, *assignments[client + 1 :]]
        return oracles.log_joint(local_atoms, trial, FAMILY, state.prior)

    for client, own in enumerate(assignments):
        others = {int(i) for j, labels in enumerate(assignments) if j != client for i in labels}
        options = oracles.every_assignment(len(own), sorted(others))
        best = max(with_client(client, labels) for labels in options)
        assert with_client(client, proposed[client]) == pytest.approx(best, abs=1e-8)


@pytest.mark.parametrize("ties", [False, True])
def test_the_sparse_assignment_equals_scipys(ties):
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(0, 16, 300).cumsum())
    blocks = np.array([rng.permutation(12)[:5] for _ in range(offsets[-1])])
    gains = rng.normal(1, 2, blocks.shape).round(0 if ties else 12)
    choices = assign(offsets, blocks, gains)
    for rows in np.split(np.arange(offsets[-1]), offsets[1:-1]):
        table = np.zeros((len(rows), 12 + len(rows)))
        np.put_along_axis(table, blocks[rows], gains[rows], 1)
        picked = rows[choices[rows] >= 0], choices[rows][choices[rows] >= 0]
        assert len(set(blocks[picked])) == len(picked[0])
        best = table[linear_sum_assignment(table, maximize=True)].sum()
        assert gains[picked].sum() == pytest.approx(best)


@pytest.mark.parametrize("scale", [1, 30, 1000])
def test_marginals_are_exact_on_a_chain(scale):
    blocks = np.array([[0, 1], [1, 2], [2, 3]])
    gains = np.random.default_rng(0).normal(size=(3, 2)) + np.array([[0], [scale], [0]])
    expected, padded = np.zeros((3, 3)), np.c_[gains, np.zeros(3)]
    for choice in product(range(3), repeat=3):
        taken = [blocks[row, own] for row, own in enumerate(choice) if own < 2]
        if len(set(taken)) == len(taken):
            expected[range(3), choice] += np.exp(padded[range(3), choice].sum() - scale)
    found = np.column_stack(marginals(np.array([0, 3]), blocks, gains))
    assert found == pytest.approx(expected / expected.sum(1, keepdims=True), abs=1e-3)


def test_gains_that_are_kept_up_to_date_equal_fresh_ones():
    state = state_of(*random_problem(0, clients=20, most=8))
    kept = Candidates(state, 4)
    for _ in range(5):
        state = moved(state, rematch)
        options, fresh = kept.at(state), options_of(state)
        table = np.full((len(state.labels), len(state.counts)), -np.inf)
        np.maximum.at(table, (np.arange(len(table))[:, None], fresh.blocks), fresh.gains)
        finite = np.isfinite(options.gains)
        expected = np.take_along_axis(table, options.blocks, 1)
        assert options.gains[finite] == pytest.approx(expected[finite])


def test_the_spatial_index_finds_the_same_matching(monkeypatch):
    problem = simulated(12, 400, 4, 0.1, 0.3)
    expected, trees = fuse(problem.local_atoms), []
    build = nearest.KDTree
    monkeypatch.setattr(nearest, "_LEAST_FOR_TREE", 1)
    monkeypatch.setattr(nearest, "KDTree", lambda *a, **k: trees.append(1) or build(*a, **k))
    found = fuse(problem.local_atoms)
    assert trees
    assert oracles.grouping(found.assignments) == oracles.grouping(expected.assignments)


def test_two_lone_copies_meet_in_one_step():
    state = state_of([[[0.0], [20.0]], [[20.1], [0.1]]], [[0, 1], [2, 3]])
    assert oracles.grouping(assignments_of(moved(state, rematch))) == [[0, 1], [1, 0]]
