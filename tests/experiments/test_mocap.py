from itertools import permutations

import numpy as np
import pytest

from torch_spahm.experiments.mocap._scores import score


@pytest.mark.parametrize(("num_states", "num_labels"), [(2, 4), (4, 4), (5, 3)])
def test_hamming_is_the_least_over_all_one_to_one_relabellings(num_states, num_labels):
    rng = np.random.default_rng(0)
    states, labels = rng.integers(num_states, size=60), rng.integers(num_labels, size=60)
    least = min(np.mean(np.take(names, states) != labels) for names in permutations(range(5)))
    assert score(3 * states, labels, np.zeros(60))["hamming"] == pytest.approx(least)


def test_unshared_states_cost_only_when_subjects_are_scored_together():
    found = score(np.repeat([0, 1, 2, 3], 2), np.tile([0, 0, 1, 1], 2), np.repeat(["a", "b"], 4))
    assert (found["hamming"], found["hamming_own"], found["ari_own"]) == (0.5, 0, 1)
    assert found["ari"] < 0.5
