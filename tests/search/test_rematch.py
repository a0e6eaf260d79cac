import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from tests import oracles
from tests.search.states import FAMILY, assignments_of, random_problem, state_of
from torch_spahm.search import clients
from torch_spahm.search.assignment import assign
from torch_spahm.search.rematch import best_responses, rematch
from torch_spahm.search.state import open_blocks


@pytest.mark.parametrize("seed", range(12))
def test_each_hungarian_step_agrees_with_brute_force(seed, device):
    local_atoms, assignments = random_problem(seed, clients=3, most=3, width=1)
    state = state_of(local_atoms, assignments, device)
    assignments = assignments_of(state)
    targets, rises = best_responses(state)
    proposals = np.split(open_blocks(targets, 100), state.clients.offsets[1:-1])

    def with_client(client, labels):
        trial = [*assignments[:client], labels, *assignments[client + 1 :]]
        return oracles.log_joint(local_atoms, trial, FAMILY, state.prior)

    for client, own in enumerate(assignments):
        others = {int(i) for j, labels in enumerate(assignments) if j != client for i in labels}
        options = oracles.every_assignment(len(own), sorted(others))
        best = max(with_client(client, labels) for labels in options)
        assert with_client(client, proposals[client]) == pytest.approx(best, abs=1e-8)
        assert state.log_joint + rises[client] == pytest.approx(best, abs=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_pruned_assignment_equals_the_full_one(seed, device):
    rng = np.random.default_rng(seed)
    gains = rng.normal(size=(30, 8, 7)) + rng.normal(0, 2, (30, 1, 7))
    real = np.arange(8) < rng.integers(1, 9, (30, 1))
    columns, values = assign(torch.tensor(gains, device=device), real)
    for table, mask, chosen, won in zip(gains, real, columns, values, strict=True):
        full = np.hstack([table[mask, :-1], np.repeat(table[mask, -1:], 8, axis=1)])
        best = full[linear_sum_assignment(full, maximize=True)].sum()
        taken = chosen[mask & (chosen >= 0)]
        assert len(set(taken)) == len(taken)
        assert table[mask, chosen[mask]].sum() == pytest.approx(best)
        assert won[mask].sum() == pytest.approx(best)


def test_batch_size_does_not_change_the_step(monkeypatch):
    state = state_of(*random_problem(0, clients=20, most=8))
    whole = best_responses(state)
    monkeypatch.setitem(clients._BATCH_VALUES, "cpu", 1)
    one_by_one = best_responses(state)
    assert np.array_equal(whole[0], one_by_one[0])
    assert whole[1] == pytest.approx(one_by_one[1])


def test_two_lone_copies_meet_in_one_step():
    state = state_of([[[0.0], [20.0]], [[20.1], [0.1]]], [[0, 1], [2, 3]])
    assert oracles.grouping(assignments_of(rematch(state))) == [[0, 1], [1, 0]]


@pytest.mark.parametrize("seed", range(10))
def test_sweeps_end_where_no_client_can_do_better(seed):
    state = state_of(*random_problem(seed, clients=15, most=6))
    while (moved := rematch(state)) is not state:
        state = moved
    assert best_responses(state)[1].max() <= 1e-6
