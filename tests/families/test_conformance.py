"""What every family must do. A new one needs only an entry in cases.py and in integrals.py."""

from functools import cache

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.testing import assert_close

from tests.families.cases import SOURCES, USER_FAMILIES
from tests.families.integrals import INTEGRALS
from tests.oracles import dense_log_marginal
from torch_spahm import Fusion, Gaussian, InputError, families, fuse
from torch_spahm.families import Family
from torch_spahm.families.monte_carlo import _sobol
from torch_spahm.search.arrays import library, send, to_host
from torch_spahm.search.likelihoods.base import Pairs
from torch_spahm.search.likelihoods.dispatch import likelihood_of

every_source = pytest.mark.parametrize("name", SOURCES)


@cache
def fused(name):
    return fuse(SOURCES[name].draw()[0], family=SOURCES[name].family)


def test_no_family_is_left_out():
    exported = [getattr(families, name) for name in families.__all__]
    concrete = {
        kind for kind in exported if isinstance(kind, type(Family)) and not kind.__abstractmethods__
    }
    assert concrete <= {type(source.family) for source in SOURCES.values()}
    assert concrete <= {type(integral.family) for integral in INTEGRALS.values()}


@pytest.mark.parametrize("name", INTEGRALS)
def test_marginal_and_estimate_equal_numerical_integration(name, device):
    integral = INTEGRALS[name]
    log_marginal, estimate = integral.evaluate()
    atoms = torch.tensor(integral.atoms, dtype=torch.float64, device=device)
    block = integral.family.statistics(atoms).sum(0, keepdim=True)
    assert integral.family.log_marginal(block).item() == pytest.approx(log_marginal, abs=2e-3)
    assert integral.family.estimate(block)[0].tolist() == pytest.approx(estimate, abs=2e-3)
    assert integral.family.log_marginal(0 * block).item() == pytest.approx(0, abs=1e-12)


def has_fast_gains(name):
    """The weighted Gaussian overrides `log_predictive`, but only to call the generic one."""
    own = type(SOURCES[name].family).log_predictive
    return own is not Family.log_predictive and name != "weighted"


@pytest.mark.parametrize("name", [name for name in SOURCES if has_fast_gains(name)])
def test_fast_gains_equal_the_generic_ones(name, device):
    family = fused(name).family
    local = np.concatenate(SOURCES[name].draw(seed=1)[0])
    atoms = family.statistics(torch.tensor(local[:24], device=device))
    blocks = torch.cat([atoms.view(4, 6, -1).sum(1), atoms[:1], 0 * atoms[:1]])
    batched = atoms.view(2, 12, -1)
    for pair in [(atoms, blocks), (batched, blocks), (batched, blocks.view(2, 3, -1))]:
        fast, generic = family.log_predictive(*pair), Family.log_predictive(family, *pair)
        assert_close(fast, generic, rtol=1e-8, atol=1e-7)


def test_weighted_gains_equal_a_dense_gaussians(device):
    values = {"mean": [1.0, -2.0], "prior_variance": [4.0, 0.5], "noise_variance": [2.0, 0.7]}
    family, rng = Gaussian(**values, weighted=True), np.random.default_rng(0)
    local = np.c_[rng.normal(0, 2, (7, 2)), [0.2, 40, 3, 1, 500, 0.5, 8]]
    newcomers, members = np.arange(3), [[3], [4, 5, 6], []]

    def dense(rows):
        block = local[rows]
        return dense_log_marginal(block[:, :2], **values, weights=block[:, 2]) if rows else 0

    expected = np.array([[dense([*own, n]) - dense(own) for own in members] for n in newcomers])
    atoms = torch.tensor(local, device=device)
    table = family.statistics(atoms)
    blocks = torch.stack([table[own].sum(0) for own in members])
    assert family.log_predictive(table[:3], blocks).cpu().numpy() == pytest.approx(expected)

    # The search has steps of its own for the same gains.
    likelihood = likelihood_of(family, atoms, np.array([len(local)]))
    table = likelihood.statistics()
    blocks = library(table).stack([table[own].sum(0) for own in members])
    rows, hosts = send(np.stack(np.divmod(np.arange(9), 3)), table)
    gains = likelihood.gains(Pairs.of(rows, hosts, blocks))
    assert to_host(gains).reshape(3, 3) == pytest.approx(expected)


@every_source
def test_recovers_atoms_drawn_from_the_family(name, device):
    local, truth, expected = SOURCES[name].draw(seed=1)
    fusion = fuse(local, family=SOURCES[name].family, device=device)
    found, truth = torch.cat(fusion.assignments).cpu().numpy(), np.concatenate(truth)
    assert fusion.converged
    assert adjusted_rand_score(truth, found) == 1
    fused_error = np.square(fusion.atoms.cpu().numpy()[found] - expected[truth]).mean()
    local_atoms = np.concatenate(local)[:, : expected.shape[1]]
    if name == "counts":
        local_atoms /= local_atoms.sum(1, keepdims=True)
    assert fused_error < 0.5 * np.square(local_atoms - expected[truth]).mean()


@every_source
def test_no_tensor_strays_to_the_default_device(name, device):
    local = SOURCES[name].draw(clients=3, atoms=4)[0]
    _sobol.cache_clear()
    with torch.device("meta"):
        fusion = fuse(local, family=SOURCES[name].family, device=device)
        matched = fusion.match(local[0])
    assert fusion.atoms.isfinite().all()
    assert matched.device.type == fusion.atoms.device.type == device.type


@every_source
def test_strangers_stay_apart(name):
    source, rng = SOURCES[name], np.random.default_rng(0)
    local = [[source.copy(rng, source.parameter(rng)) for _ in range(n)] for n in (3, 8, 5, 9, 6)]
    assert len(fuse(local, family=source.family).atoms) >= 29


@every_source
def test_order_of_clients_and_atoms_is_immaterial(name):
    local = SOURCES[name].draw()[0]
    turned = fuse([atoms[::-1] for atoms in local[::-1]], family=SOURCES[name].family)
    assert_close(turned.atoms, fused(name).atoms)
    assert torch.cat(turned.assignments).flip(0).equal(torch.cat(fused(name).assignments))


@every_source
def test_save_and_load(name, tmp_path):
    fusion, local = fused(name), SOURCES[name].draw()[0]
    fusion.save(tmp_path / "fusion")
    loaded = Fusion.load(tmp_path / "fusion", families=USER_FAMILIES)
    assert type(loaded.family) is type(fusion.family)
    assert loaded.atoms.equal(fusion.atoms)
    assert loaded.match(local[0]).equal(fusion.assignments[0])
    # The stored values are the whole model: with nothing left to learn, they give the same score.
    again = fuse(local, family=loaded.family, prior=loaded.prior, warm_start=loaded)
    assert again.log_joint == pytest.approx(fusion.log_joint, abs=1e-6)


@every_source
def test_degenerate_inputs(name):
    family, atoms = SOURCES[name].family, SOURCES[name].draw()[0][0]
    with torch.inference_mode():
        assert fuse([atoms[:1]], family=family).atoms.isfinite().all()
        assert fuse([atoms, atoms[:0]], family=family).counts.tolist() == [1] * len(atoms)
        assert fuse([atoms] * 4, family=family).counts.tolist() == [4] * len(atoms)
        assert len(fuse([[], []], family=family).atoms) == 0


@every_source
def test_an_unfitted_family_says_so(name):
    family, atoms = SOURCES[name].family, torch.tensor(SOURCES[name].draw()[0][0])
    with pytest.raises(InputError, match="yet to learn"):
        family.log_marginal(family.statistics(atoms))
