from itertools import product

import numpy as np
import pytest
from scipy.special import logsumexp

from torch_spahm.hmm._chain import Timeline, forward_backward, viterbi


def every_path(weights, log_emissions):
    paths = np.array(list(product(range(weights.shape[1]), repeat=len(log_emissions))))
    origins = np.column_stack([np.full(len(paths), -1), paths[:, :-1]])
    steps = np.log(weights)[origins, paths] + log_emissions[np.arange(paths.shape[1]), paths]
    return paths, origins, steps.sum(1)


@pytest.mark.parametrize("lengths", [[1], [5], [1, 1], [2, 5, 1, 5, 3]])
@pytest.mark.parametrize("num_states", [1, 3])
@pytest.mark.parametrize(("spread", "power"), [(1, 1), (2000, 1), (100, 20)])
def test_forward_backward_equals_enumeration(lengths, num_states, spread, power):
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.01, 1, (num_states + 1, num_states)) ** power
    log_emissions = spread * rng.normal(size=(sum(lengths), num_states))

    total, states, counts = 0.0, [], np.zeros_like(weights)
    for part in np.split(log_emissions, np.cumsum(lengths)[:-1]):
        paths, origins, scores = every_path(weights, part)
        total += logsumexp(scores)
        chances = np.exp(scores - logsumexp(scores))
        states.append(np.tensordot(chances, np.eye(num_states)[paths], 1))
        np.add.at(counts, (origins, paths), chances[:, None])

    found = forward_backward(weights, log_emissions, Timeline(lengths))
    assert found.log_normalizer == pytest.approx(total, rel=1e-12)
    np.testing.assert_allclose(found.states, np.concatenate(states), atol=1e-10)
    np.testing.assert_allclose(found.transitions, counts, atol=1e-10)


@pytest.mark.parametrize("length", [1, 2, 7])
@pytest.mark.parametrize("seed", range(3))
def test_viterbi_finds_the_best_of_all_paths(length, seed):
    rng = np.random.default_rng(seed)
    weights, log_emissions = rng.dirichlet(np.ones(3), 4), rng.normal(size=(length, 3))
    paths, _, scores = every_path(weights, log_emissions)
    assert viterbi(weights, log_emissions).tolist() == paths[scores.argmax()].tolist()


def test_a_long_sequence_does_not_underflow():
    length = 5000
    found = forward_backward(np.full((3, 2), 0.5), np.full((length, 2), -900.0), Timeline([length]))
    assert found.log_normalizer == pytest.approx(-900 * length)
    np.testing.assert_allclose(found.states, 0.5)
