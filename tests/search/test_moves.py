from functools import partial

import numpy as np
import pytest

from tests import oracles
from tests.search.states import FAMILY, assignments_of, moved, random_problem, state_of
from torch_spahm import Gaussian
from torch_spahm.search import moves
from torch_spahm.search.combine import combine
from torch_spahm.search.moves import merge, rematch, split

dissolve = partial(moves.dissolve, largest=12)


@pytest.mark.parametrize("move", [rematch, merge, split, dissolve])
def test_no_move_lowers_the_log_joint_or_puts_a_client_in_a_block_twice(move, device):
    moves_made = 0
    for seed in range(15):
        local_atoms, assignments = random_problem(seed, clients=7, most=4)
        if move is merge:
            assignments = [np.where(np.arange(len(own)) % 2, -1, own) for own in assignments]
        state = state_of(local_atoms, assignments, device)
        before = oracles.log_joint(local_atoms, assignments_of(state), FAMILY, state.prior)
        while (later := moved(state, move)) is not state:
            assignments = assignments_of(later)
            after = oracles.log_joint(local_atoms, assignments, FAMILY, state.prior)
            assert all(len(set(labels)) == len(labels) for labels in assignments)
            assert later.log_joint == pytest.approx(after, abs=1e-8)
            assert after > before
            state, before, moves_made = later, after, moves_made + 1
    assert moves_made >= 5


def stuck(points, labels, family=FAMILY):
    """One atom a client, in a partition that no single client would leave."""
    state = state_of([[[point]] for point in points], [[label] for label in labels], family=family)
    assert moved(state, rematch) is state
    return state


def test_merge_joins_twins_that_no_single_client_would():
    state = stuck([-0.5] * 6 + [0.5] * 6, [0] * 6 + [1] * 6)
    assert moved(state, merge).counts.tolist() == [12]


def test_merge_leaves_behind_an_atom_whose_client_is_in_both():
    local_atoms = [[[0.0], [0.2]], *[[[0.1]]] * 8]
    state = state_of(local_atoms, [[0, 1], *[[0]] * 4, *[[1]] * 4])
    assert sorted(moved(state, merge).counts) == [1, 9]


def test_split_parts_groups_that_no_single_client_would():
    state = stuck([-2.0] * 10 + [2.0] * 10, [0] * 20)
    assert oracles.grouping([moved(state, split).labels]) == [[0] * 10 + [1] * 10]


def test_dissolve_shares_a_block_out_between_two_others():
    family = Gaussian(mean=0.0, prior_variance=1e6, noise_variance=1.0)
    state = stuck(
        [-4.0] * 8 + [4.0] * 8 + [-1.0, -1.0, 1.0, 1.0], [0] * 8 + [1] * 8 + [2] * 4, family
    )
    assert moved(state, merge) is state
    assert moved(state, dissolve).labels[-4:].tolist() == [0, 0, 1, 1]


def test_combine_takes_the_better_part_of_each():
    local_atoms = [[[0.0], [10.0]]] * 3
    first = state_of(local_atoms, [[0, 1], [0, 2], [0, 3]])
    second = state_of(local_atoms, [[0, 3], [1, 3], [2, 3]])
    both = combine(first, second)
    assert oracles.grouping(assignments_of(both)) == [[0, 1]] * 3
    assert combine(both, first) is both
