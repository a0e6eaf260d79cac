import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

from benchmarks.calibration import stated_and_right
from benchmarks.problems import CASES, Problem, class_means, simulated
from tests import oracles
from tests.pretend_gpu import PretendGPU, waits_by_sweep
from tests.search.states import random_problem, state_of
from torch_spahm import BetaBernoulli, ConvergenceWarning, Gaussian, InputError, fuse
from torch_spahm.families import NormalInverseWishart
from torch_spahm.prior import BlockPrior
from torch_spahm.search.clients import Clients
from torch_spahm.search.confidence import SHIFT, SLOPE
from torch_spahm.search.likelihoods.dispatch import learner_for
from torch_spahm.search.state import State

FIXED = {
    "family": Gaussian(mean=0, prior_variance=9, noise_variance=1),
    "prior": BetaBernoulli(concentration=1, mass=2),
}

problems = st.builds(
    simulated,
    clients=st.integers(2, 8),
    atoms=st.integers(3, 10),
    dimensions=st.integers(1, 6),
    noise=st.sampled_from([0.1, 1, 4]),
    popularity=st.just(0.8),
    seed=st.integers(0, 1000),
)


def test_result_is_consistent_and_its_log_joint_exact(device):
    problem = simulated(8, 12, 5, 1)
    fusion = fuse([*problem.local_atoms, []], device=device)
    assignments = [assignment.cpu().numpy() for assignment in fusion.assignments]
    expected = oracles.log_joint(problem.local_atoms, assignments, fusion.family, fusion.prior)
    assert fusion.log_joint == pytest.approx(expected)
    assert fusion.converged
    assert problem.score(assignments) == 1
    assert fusion.counts.tolist() == sorted(np.bincount(np.concatenate(assignments)), reverse=True)
    for tensor in (fusion.atoms, fusion.counts, *fusion.assignments):
        assert tensor.device.type == device.type
    for atoms, assignment in zip(problem.local_atoms, assignments, strict=False):
        assert abs(fusion.atoms.cpu().numpy()[assignment] - atoms).max() < 4


@pytest.mark.parametrize("seed", range(10))
def test_tiny_problems_reach_the_global_optimum(seed):
    local_atoms, _ = random_problem(seed, clients=3, most=2, width=1)
    partitions = oracles.every_partition([len(atoms) for atoms in local_atoms])
    best = max(oracles.log_joint(local_atoms, partition, **FIXED) for partition in partitions)
    assert fuse(local_atoms, **FIXED).log_joint == pytest.approx(best)


def test_the_problem_on_which_the_papers_cost_cycles_converges():
    family = Gaussian(mean=0, prior_variance=100, noise_variance=1)
    local_atoms = [[[0]], [[3], [30], [-30]]]
    fusion = fuse(local_atoms, family=family, prior=FIXED["prior"])
    partitions = oracles.every_partition([1, 3])
    best = max(oracles.log_joint(local_atoms, p, family, FIXED["prior"]) for p in partitions)
    assert fusion.converged
    assert fusion.log_joint == pytest.approx(best)


@pytest.mark.parametrize("start", [0, -1])
def test_refits_climb_to_the_maximum_of_the_log_joint(start):
    problem = simulated(6, 25, 1, 1.5, 0.5)
    points, labels = np.concatenate(problem.local_atoms), np.concatenate(problem.truth)
    atoms, sizes = torch.tensor(points), np.array([len(own) for own in problem.truth])
    family = Gaussian(degrees_of_freedom=np.inf, client_degrees_of_freedom=np.inf)
    learner = learner_for(family, atoms, torch.tensor(np.arange(6).repeat(sizes)))
    likelihood = learner.likelihood(learner.starts[start], atoms, sizes)
    states = [State.of(Clients(sizes), likelihood, BlockPrior.tabulate(1, 2, 6), labels)]
    for _ in range(4):  # the prior is given, and `fitted` has no guard, so each step is EM's own
        states.append(states[-1].fitted(FIXED["prior"]))

    def loss(x):
        blocks = (points[labels == label] for label in np.unique(labels))
        return -sum(oracles.dense_log_marginal(block, x[0], *np.exp(x[1:])) for block in blocks)

    best = oracles.buffet_log_prior(problem.truth, 1, 2) - minimize(loss, [0, 3, 0]).fun
    scores = [state.log_joint for state in states]
    assert scores[0] < best - 1
    assert np.diff(scores).min() > -1e-9
    assert scores[-1] == pytest.approx(best, abs=1e-4)


def test_a_refit_that_lowers_the_log_joint_is_refused(monkeypatch):
    local_atoms = [[[0.0]], [[0.1]]]
    better, worse = (state_of(local_atoms, [[0], [label]]) for label in (0, 1))
    monkeypatch.setattr(State, "fitted", lambda state, given: worse if state is better else better)
    assert better.refit(BetaBernoulli()) is worse.refit(BetaBernoulli()) is better


@settings(max_examples=20)
@given(problems, st.integers(0, 100))
def test_order_of_clients_and_atoms_is_irrelevant(problem, seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(problem.local_atoms))
    rows = [rng.permutation(len(problem.local_atoms[client])) for client in order]
    first = fuse(problem.local_atoms)
    second = fuse([problem.local_atoms[j][own] for j, own in zip(order, rows, strict=True)])
    assert torch.equal(first.atoms, second.atoms)
    for client, own, assignment in zip(order, rows, second.assignments, strict=True):
        assert torch.equal(first.assignments[client][own], assignment)


@settings(max_examples=20)
@given(problems, st.integers(0, 100))
def test_each_columns_units_and_origin_are_irrelevant(problem, seed):
    rng, width = np.random.default_rng(seed), problem.local_atoms[0].shape[1]
    scale, shift = 10 ** rng.uniform(-8, 8, width), rng.normal(0, 1000, width)
    first = fuse(problem.local_atoms)
    second = fuse([(atoms + shift) * scale for atoms in problem.local_atoms])
    assert oracles.grouping(first.assignments) == oracles.grouping(second.assignments)
    assert second.atoms.numpy() / scale - shift == pytest.approx(first.atoms.numpy(), abs=0.01)


def test_seeds_agree():
    local_atoms = simulated(20, 30, 8, 1.5).local_atoms
    first, *others = (fuse(local_atoms, seed=seed) for seed in range(5))
    for other in others:
        assert oracles.grouping(other.assignments) == oracles.grouping(first.assignments)


def test_inputs_and_global_random_state_are_left_alone():
    def random_states():
        legacy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), legacy[1].tolist(), legacy[2], torch.get_rng_state().tolist()

    local_atoms = [torch.tensor(atoms) for atoms in simulated(30, 30, 4, 1).local_atoms]
    copies, before = [atoms.clone() for atoms in local_atoms], random_states()
    fuse(local_atoms)
    assert random_states() == before
    assert all(map(torch.equal, local_atoms, copies))


def test_the_result_can_take_part_in_autograd():
    fusion = fuse(simulated(5, 6, 3, 0.5).local_atoms)
    family = fusion.family
    learned = [family.mean, family.prior_variance, family.noise_variance]
    for tensor in [fusion.atoms, fusion.counts, *fusion.assignments, *learned]:
        assert not tensor.is_inference()


def test_no_tensor_strays_to_the_default_device(device):
    local_atoms = [*class_means("digits", 20, 3, 6).local_atoms, np.full((1, 64), 1e6), []]
    expected = fuse(local_atoms, device=device)
    with torch.device("meta"):
        fusion = fuse(local_atoms, device=device, family=Gaussian())
        fuse(local_atoms, device=device, warm_start=fusion, family=Gaussian(noise_variance=2))
        matched = fusion.match(local_atoms[0])
    torch.testing.assert_close(fusion.atoms, expected.atoms)
    assert matched.device.type == device.type


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_accuracy_targets_hold(case):
    problems = [case.draw(seed=seed) for seed in range(case.seeds)]
    assert np.mean([p.score(fuse(p.local_atoms).assignments) for p in problems]) >= case.target


def test_a_new_client_is_matched_without_moving_the_fusion(device):
    problem = simulated(10, 8, 6, 0.5, 0.8)
    fusion = fuse(problem.local_atoms, device=device)
    before = fusion.atoms.clone()
    newcomer = torch.cat([before[[3, 0]] + 0.2, before[[0]] + 0.8, -before[[1]]])
    assert fusion.match(newcomer).tolist() == [3, 0, -1, -1]
    assert fusion.match([]).tolist() == []
    assert torch.equal(fusion.atoms, before)
    with pytest.raises(InputError, match=r"width 6.*width 2"):
        fusion.match([[1, 2]])


def test_a_warm_start_needs_few_steps_and_finds_new_atoms():
    problem = simulated(30, 40, 8, 1, 0.3)
    earlier = fuse(problem.local_atoms[:5])
    warm = fuse(problem.local_atoms, warm_start=earlier)
    assert len(warm.atoms) > len(earlier.atoms)
    assert problem.score(warm.assignments) == 1
    assert fuse(problem.local_atoms, warm_start=warm, max_iterations=1).converged


def test_a_useless_warm_start_does_no_harm():
    problem = simulated(10, 10, 8, 1)
    warm = fuse(problem.local_atoms, warm_start=fuse(problem.local_atoms[:1]))
    assert problem.score(warm.assignments) == 1


def test_restarts_never_lose_and_sometimes_gain():
    problems = [simulated(10, 30, 6, 4, seed=seed).local_atoms for seed in range(3)]
    rises = [fuse(atoms, restarts=2).log_joint - fuse(atoms).log_joint for atoms in problems]
    assert min(rises) > -1e-6
    assert max(rises) > 0.1


@pytest.mark.parametrize("count", [8, 11, 12, 13, 30, 48])
@pytest.mark.parametrize("family", [None, Gaussian(noise_variance=0.01), NormalInverseWishart()])
def test_a_number_of_atoms_is_met(count, family):
    rng = np.random.default_rng(0)
    truth = [(np.arange(8) + 2 * client) % 12 for client in range(6)]
    centres = 10 * rng.normal(size=(12, 3))
    problem = Problem([rng.normal(centres[held], 0.1) for held in truth], truth)
    fusion = fuse(problem.local_atoms, family=family, num_atoms=count)
    assert len(fusion.atoms) == len(fusion.counts) == count
    assert all(len(own.unique()) == 8 for own in fusion.assignments)
    if count >= 12:  # no global atom mixes two true ones
        found = torch.cat(fusion.assignments).tolist()
        assert len(set(zip(found, np.concatenate(truth), strict=True))) == count


def test_one_atom_fewer_joins_the_nearest_two():
    local_atoms = [[[0], [20]], [[0.1], [20.1]], [[3], [40]], [[3.1], [40.1]]]
    family = Gaussian(mean=0, prior_variance=1000, noise_variance=0.01)
    fusion = fuse(local_atoms, family=family, num_atoms=3)
    assert oracles.grouping(fusion.assignments) == [[0, 1], [0, 1], [0, 2], [0, 2]]


@pytest.mark.parametrize("count", [12, 20, 44])
def test_a_number_of_atoms_counts_outliers_and_repeats(count):
    local_atoms = simulated(5, 10, 4, 0.3, 0.8).local_atoms
    fusion = fuse([*local_atoms, local_atoms[0], [[1e6] * 4]], num_atoms=count)
    assert len(fusion.atoms) == count
    assert fusion.atoms[fusion.assignments[-1]].tolist() == [[1e6] * 4]


@pytest.mark.parametrize(
    ("count", "reason"), [(1, "Client 1 has 2 atoms"), (4, "only 3 atoms"), (2.5, "an integer")]
)
def test_a_number_of_atoms_that_cannot_be_met_is_refused(count, reason):
    with pytest.raises(InputError, match=f"num_atoms.*{reason}"):
        fuse([[[0]], [[0], [1]]], num_atoms=count)


def test_confidence_is_the_scaled_posterior_given_the_other_clients():
    local_atoms = [[[0.0], [3.0]], [[0.2], [3.2]], [[0.1]], [[1.4]]]
    fusion = fuse(local_atoms, **FIXED)
    others = [own.numpy() for own in fusion.assignments[:3]]
    choices = list(oracles.every_assignment(1, sorted(set(np.concatenate(others)))))
    odds = np.exp([oracles.log_joint(local_atoms, [*others, own], **FIXED) for own in choices])
    log_odds = np.log(odds.max() / (odds.sum() - odds.max()))
    assert fusion.confidence[3].logit().item() == pytest.approx(SLOPE * log_odds + SHIFT)
    assert fusion.confidence[3] < 0.9


def test_confidence_is_calibrated():
    pairs = [stated_and_right(simulated(60, 30, 6, 3, seed=seed)) for seed in range(10)]
    stated, right = map(np.concatenate, zip(*pairs, strict=True))
    for low, high in [(0, 0.7), (0.7, 0.95), (0.95, 1)]:
        chosen = (low < stated) & (stated <= high)
        assert chosen.sum() > 40
        error = np.sqrt((stated * (1 - stated))[chosen].sum()) / chosen.sum()
        assert right[chosen].mean() == pytest.approx(
            stated[chosen].mean(), abs=max(3 * error, 0.02)
        )


def test_copies_are_found_though_the_first_clients_share_almost_nothing():
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.arange(1500) // 2).reshape(100, 15)
    problem = Problem(list(rng.normal(rng.normal(size=(750, 12))[truth], 0.05)), list(truth))
    assert problem.score(fuse(problem.local_atoms).assignments) > 0.98


def test_many_clients_of_strangers_stay_apart():
    assert fuse(np.random.default_rng(0).normal(size=(100, 30, 16))).counts.max() == 1


def test_a_gpu_gets_the_atoms_once_and_sums_them_the_same_way_each_time():
    local_atoms = simulated(300, 40, 16, 5).local_atoms
    with PretendGPU() as gpu:
        first = fuse(local_atoms, device="cuda")
        traffic = replace(gpu.traffic)
        assert torch.equal(fuse(local_atoms, device="cuda").atoms, first.atoms)
        with pytest.raises(RuntimeError, match="same device"):
            first.atoms + torch.ones(16)
    size = np.concatenate(local_atoms).nbytes
    assert traffic.uploads < 300
    assert traffic.waits < 100
    assert traffic.bytes_up < 3 * size
    assert traffic.bytes_down < 5 * size


@pytest.mark.parametrize("clients", [10, 300])
def test_a_sweep_waits_a_few_times_however_many_clients_there_are(clients):
    with PretendGPU() as gpu, waits_by_sweep(gpu) as waits:
        fuse(simulated(clients, 12, 8, 4).local_atoms, device="cuda")
    assert 0 < max(waits) <= 16


def test_not_converging_warns_and_names_the_argument():
    with pytest.warns(ConvergenceWarning, match="max_iterations"):
        fusion = fuse(simulated(50, 100, 8, 2, 0.2).local_atoms, max_iterations=1)
    assert not fusion.converged


def test_the_packages_own_names_load_on_demand_and_need_only_torch():
    code = """
import sys, torch_spahm
assert set(torch_spahm.__all__) <= set(dir(torch_spahm))
assert not hasattr(torch_spahm, "fuze")
assert torch_spahm.families.Gaussian is torch_spahm.Gaussian
from torch_spahm import *
print(sorted({"flwr", "gpytorch", "pandas", "matplotlib", "sklearn", "numba"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_rounding_that_k_means_leaves_on_zeros_makes_no_outliers():
    rng, problem = np.random.default_rng(0), simulated(20, 30, 6, 0.3, 0.9)
    values = np.eye(30)[0]  # of a sparse column
    local_atoms = [
        np.c_[atoms, values[held] * rng.lognormal(0, 1, len(held))]
        for atoms, held in zip(problem.local_atoms, problem.truth, strict=True)
    ]
    exact = fuse(local_atoms)
    for atoms in local_atoms:
        atoms[:, -1] += rng.integers(-3, 4, len(atoms)) * 2.0**-60
    assert len(fuse(local_atoms).atoms) == len(exact.atoms) < 34
