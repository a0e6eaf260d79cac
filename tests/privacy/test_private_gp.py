"""The differentially private GP: its sensitivity, its noise, its budget, and its use."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.gp import models as m
from tests.privacy.wire import Wire
from torch_spahm import InputError, Policy, PolicyError, gp, run_rounds
from torch_spahm._rounds.masks.roster import CARD, ROSTER, SHARES, Card, Roster
from torch_spahm._rounds.noise import Privacy, deviation
from torch_spahm._rounds.way_out import answer, assist, greet
from torch_spahm.aggregation import Shared
from torch_spahm.gp._stages.private import SENSITIVITY
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

pytest.importorskip("opendp")

ROWS = [m.rows(0, 6, 4000, seed=j) for j in range(4)]
NUMBERS = st.floats(-1e300, 1e300) | st.floats(-9, 9)


def server(epsilon=1.0, **options):
    return gp.PrivateAggregator((0, 6), (0, 10), epsilon, **{"num_inducing": 12, **options})


def clients(policy=None, rows=ROWS):
    return [gp.PrivateClient(x, y, policy=policy) for x, y in rows]


def summed(asked, x, y, groups=None):
    sums = gp.PrivateClient(np.c_[x], y, groups=groups).reply("private", asked)
    return torch.cat([value.reshape(-1) for value in sums.values()])


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=5), st.floats(-300, 9))
def test_no_row_or_person_moves_the_sum_by_more_than_the_sensitivity(rows, log_unit):
    """The server's units may be dishonest too."""
    asked = server().request("private", {})
    asked = {**asked, "units": asked["units"] * 10.0**log_unit}
    (x, y), groups = np.transpose([(1.0, 2.0), *rows]), ["a", *"b" * len(rows)]
    change = summed(asked, x, y, groups) - summed(asked, x[:1], y[:1])
    assert change.norm() <= SENSITIVITY * (1 + 1e-12)
    if log_unit < -9:  # everything is clipped, so the bound is reached
        assert summed(asked, x[:1], y[:1]).norm() == pytest.approx(SENSITIVITY)


@pytest.mark.parametrize("epsilon", [0.1, 1.0, 10.0])
def test_an_independent_accountant_confirms_the_noise(epsilon):
    accounting = pytest.importorskip("dp_accounting")
    multiplier = deviation(SENSITIVITY, Privacy(epsilon, 1e-6), 5000) / SENSITIVITY
    found = accounting.gaussian_mechanism.get_epsilon_gaussian(multiplier, 1e-6)
    assert 0.85 * epsilon < found <= epsilon


@pytest.mark.parametrize("gone", [0, 2])
def test_the_total_has_about_one_sites_noise_whoever_drops_out(gone):
    rows, totals = [(x[:5], y[:5]) for x, y in ROWS * 2], []
    aggregator = server(num_inducing=60)
    aggregator.check = lambda stage, state, total: totals.append(total)
    wire = Wire(clients(Policy(epsilon=1), rows), lambda j, kind, _: j < gone and kind == "train")
    assert len(wire.run(aggregator, max_retries=0).lost) == gone
    asked = aggregator.request("private", {})
    exact = sum(site.reply("private", asked)["moments"] for site in clients(rows=rows[gone:]))
    needed = deviation(SENSITIVITY, Privacy(1.0, 1e-6), len(exact) + 1)
    stated = float(totals[-1]["noise_variance"].sqrt())
    assert stated / needed == pytest.approx((1.5 if gone else 8 / 6) ** 0.5)
    assert (totals[-1]["moments"] - exact).std() == pytest.approx(stated, rel=0.1)


def test_the_result_is_a_calibrated_fused_gp_that_records_its_guarantee(tmp_path):
    *rows, (x, y) = [(x, 5 + 3 * (x[:, 0] / 2).sin() + 5 * (y - m.curve(x))) for x, y in ROWS]
    first, second = (gp.fuse_private(rows, (0, 6), (0, 10), 2.0, num_inducing=12) for _ in "ab")
    first.save(tmp_path / "private")
    fused = gp.FusedGP.load(tmp_path / "private")
    assert fused.privacy == (2.0, 1e-6)
    found = fused.predict(x, observation_noise=True)
    assert (found.mean - 5 - 3 * (x[:, 0] / 2).sin()).std() < 0.3  # of 0.9
    assert ((found.mean - y).abs() < 1.96 * found.stddev).double().mean() > 0.88
    assert not torch.equal(found.mean, second.predict(x).mean)
    assert gp.fuse_models([fused, fused]).privacy is None


def test_a_public_model_gives_the_points_and_the_kernel():
    public = gp.fit_sparse_gp(*m.rows(0, 6, 80, seed=7), 8)
    fused = gp.fuse_private(ROWS, (0, 6), (0, 10), 10.0, like=public)
    assert torch.equal(fused.inducing_points, gp.get_inducing_points(public))
    assert (fused.predict(ROWS[0][0]).mean - m.curve(ROWS[0][0])).std() < 0.1


def test_a_budget_is_spent_once_across_runs_and_restarts(tmp_path):
    kept = clients(Policy(epsilon=1, delta=1e-5))
    for _ in range(2):
        run_rounds(server(0.5), kept)
    with pytest.raises(PolicyError, match=r"epsilon from 1 to 1\.5"):
        run_rounds(server(0.5), kept)

    def restarted():
        policies = (Policy(epsilon=1, ledger=tmp_path / str(j)) for j in range(2))
        return Wire([gp.PrivateClient(*ROWS[j], policy=own) for j, own in enumerate(policies)])

    restarted().run(server())
    with pytest.raises(InputError, match="refused by the rule 'epsilon'"):
        restarted().run(server())


def test_a_total_that_was_opened_cannot_be_asked_for_again():
    wire = Wire(clients(Policy(epsilon=1)))
    wire.run(server())
    with pytest.raises(InputError, match="refused by the rule 'epsilon'"):
        wire.run(server())


def test_a_site_with_a_budget_answers_nothing_unnoised_and_reports_no_score():
    budget = Policy(epsilon=1)
    with pytest.raises(PolicyError, match="'match' has no guarantee"):
        run_rounds(gp.GPAggregator(), [gp.GPClient(m.sgpr(), policy=budget)])
    sites = clients(budget)
    app = client_app(
        lambda context, _: (sites[context.node_config["partition-id"]], {"loss": 1.0}),
        lambda *_: {"loss": 1.0},
    )
    result = simulate(SPAHMStrategy(aggregator=server()), app, 4)
    assert result.arrays.clients == ["0", "1", "2", "3"]
    assert "loss" not in {
        *result.train_metrics_clientapp[1],
        *result.evaluate_metrics_clientapp.get(1, ()),
    }


def test_a_deployed_site_needs_a_ledger():
    wire = Wire(clients(Policy(epsilon=1)))
    contexts = wire._grid._engine._contexts
    for node in contexts:
        contexts[node].state.Clear()  # as a SuperNode starts
    with pytest.raises(InputError, match="refused by the rule 'ledger'"):
        wire.run(server())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bounds": (6, 0)}, "each below its high"),
        ({"bounds": ([0, 0], [1, 1])}, r"expected shape \(N, 2\)"),
        ({"target_bounds": 3}, "expected a pair"),
        ({"epsilon": 0}, "epsilon: expected"),
        ({"delta": 1}, "delta: expected"),
    ],
)
def test_a_mistake_is_named(change, cause):
    with pytest.raises(InputError, match=cause):
        gp.fuse_private(ROWS, **{"bounds": (0, 6), "target_bounds": (0, 10), **change})


def test_a_site_that_misses_the_opening_is_in_no_second_total():
    budgets = [Policy(epsilon=each, delta=1e-4) for each in (1, 10, 10, 10)]
    sites = [gp.PrivateClient(*rows, policy=own) for rows, own in zip(ROWS, budgets, strict=True)]
    vaults = [{} for _ in sites]
    asked = server().request("private", {})
    pairs = zip(sites, vaults, strict=True)
    cards = [Card.read(greet(site, Shared({}, {}), vault)[CARD]) for site, vault in pairs]
    order = sorted(range(4), key=lambda j: cards[j].key)

    def ask(j, server_round):
        listed = [cards[k] for k in order]
        text = Roster(
            subject="s", server_round=server_round, cards=listed, is_complete=True
        ).write()
        return text, answer(sites[j], "private", Shared(asked, {ROSTER: text}), vaults[j])[1][
            SHARES
        ]

    sent = {j: ask(j, 1) for j in range(4)}
    with pytest.raises(PolicyError, match="epsilon from 1 to 2"):
        ask(0, 1)  # a second draw under the same roster
    shares = [sent[j][1][[k for k in order if k != j].index(1)] for j in order if j != 1]
    assist("spahm_open", {ROSTER: sent[1][0], SHARES: shares}, vaults[1])
    ask(0, 2)
    with pytest.raises(PolicyError, match="opened already"):
        ask(1, 2)


def test_a_mistaken_request_costs_nothing_and_a_simulation_is_charged():
    sites = clients(Policy(epsilon=1))
    with pytest.raises(InputError, match="x: expected"):
        run_rounds(gp.PrivateAggregator(([0, 0], [6, 6]), (0, 10), 1.0), sites)
    Wire(sites).run(server())
    with pytest.raises(InputError, match="refused by the rule 'epsilon'"):
        Wire(sites).run(server())


def test_named_bounds_pick_the_columns():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"a": random.uniform(0, 1, 4000), "b": random.uniform(50, 60, 4000)})
    bounds = pd.Series({"b": 50, "a": 0}), pd.Series({"a": 1, "b": 60})
    data = [(x, x["a"]), (x[["b", "a"]], x["a"])]
    fused = gp.fuse_private(data, bounds, (0, 1), 10.0, num_inducing=12)
    assert fused.feature_names == ["b", "a"]
    assert (fused.predict(x).mean.numpy() - x["a"]).std() < 0.05
