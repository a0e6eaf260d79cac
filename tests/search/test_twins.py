"""The steps in torch, here on CPU tensors, against their compiled twins and against brute force."""

import numpy as np
import pytest
import torch

from benchmarks.problems import class_means, simulated, with_tensors
from tests import oracles
from tests.search.states import random_problem, state_of
from torch_spahm import Gaussian, fuse
from torch_spahm.search import arrays, moves
from torch_spahm.search.candidates import Candidates
from torch_spahm.search.conflicts import compatible
from torch_spahm.search.largest import largest
from torch_spahm.search.transfer import Appraisal, Proposals


@pytest.mark.parametrize(("length", "count"), [(7, 6), (40, 6), (333, 2), (1001, 8), (90, 40)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_largest_scores_are_those_of_a_sort(length, count, dtype):
    scores = np.random.default_rng(0).normal(size=(70, length)).astype(dtype)
    expected = np.argsort(-scores)[:, :count].tolist()
    assert largest(scores, count).tolist() == expected
    assert largest(torch.from_numpy(scores), count).tolist() == expected


@pytest.mark.parametrize("width", [2, 40])
@pytest.mark.parametrize("freedom", [3, np.inf])
def test_both_paths_propose_and_appraise_alike(width, freedom):
    # Past some columns, variances this uneven take a product out of floating point's range.
    prior = np.logspace(-30, 30, width) if width > 2 else 9
    family = Gaussian(mean=0.5, prior_variance=prior, noise_variance=4, degrees_of_freedom=freedom)

    def results(seed):
        state = state_of(*random_problem(seed, 12, 6, width), family=family)
        options = Candidates(state, 4).at(state)
        rivals = moves.merge(state, options), moves.dissolve(state, options, 12)
        rivals += (moves.split(state, options, every=True),)
        found = [state.scores, options.blocks, options.holders, options.gains, *rivals]
        for proposals in (Proposals.by_block(state, *rivals), moves.rematch(state, options)):
            appraisal = Appraisal(state, proposals)
            found += [appraisal.rises, appraisal.growths]
        return found

    for seed in range(5):
        compiled = results(seed)
        with with_tensors():
            for array, tensor in zip(compiled, results(seed), strict=True):
                assert isinstance(array, np.ndarray)
                assert tensor.numpy() == pytest.approx(array)


@pytest.mark.parametrize("sharing", [False, True])
def test_groups_go_ahead_as_if_taken_one_by_one(sharing):
    rng, missed, total = np.random.default_rng(0), 0, 0
    for _ in range(30):
        order, wanted, counts = rng.permutation(40), rng.random(40) < 0.8, rng.integers(1, 7, 30)
        blocks = np.array([rng.permutation(31)[:3] - 1 for _ in order])
        leavers, left, expected = rng.integers(0, 2, blocks.shape), {}, np.zeros(40, dtype=bool)
        for group in order[wanted[order]]:
            own = {b: n for b, n in zip(blocks[group], leavers[group], strict=True) if b >= 0}
            if all(sharing and 2 * (left[b] + own[b]) < counts[b] for b in own if b in left):
                left |= {b: left.get(b, 0) + n for b, n in own.items()}
                expected[group] = True
        tables = order, wanted, np.arange(40).repeat(3), blocks.ravel(), leavers.ravel(), counts
        assert compatible(*tables, sharing).tolist() == expected.tolist()
        in_rounds = compatible(*map(torch.from_numpy, tables), sharing).numpy()
        assert not (in_rounds & ~expected).any()
        missed, total = missed + (expected & ~in_rounds).sum(), total + expected.sum()
    assert missed < 0.05 * total


@pytest.mark.parametrize("problem", [simulated(20, 30, 8, 2), class_means("digits", 30, 3, 6)])
def test_both_paths_find_the_same_matching(problem):
    compiled = fuse(problem.local_atoms)
    with with_tensors():
        in_torch = fuse(problem.local_atoms)
    assert oracles.grouping(in_torch.assignments) == oracles.grouping(compiled.assignments)
    assert in_torch.log_joint == pytest.approx(compiled.log_joint, abs=0.1)


def test_threads_change_nothing(monkeypatch):
    local_atoms = simulated(20, 60, 8, 3).local_atoms
    expected, pools, pool = fuse(local_atoms), [], arrays.ThreadPoolExecutor
    monkeypatch.setattr(arrays, "_WORK_FOR_A_THREAD", 2**12)
    monkeypatch.setattr(arrays, "ThreadPoolExecutor", lambda size: pools.append(size) or pool(size))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(fuse(local_atoms).atoms, expected.atoms)
    assert max(pools) == 2
