"""What every kind of model must do. A new kind needs only an entry in `tests/kinds.py`."""

import functools
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tests.kinds import KINDS
from torch_spahm import Client, FormatError, Fused, InputError, run_rounds
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

NAMES = ["0", "1", "2"]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.name)
def kind(request):
    return request.param


@functools.cache
def in_process(kind):
    return kind.fused.from_arrays(run_rounds(kind.aggregator(), kind.clients()))


def federate(kind, fails=lambda j, server_round: False, receive=None, rounds=None, **options):
    def train(context, shared):
        j = context.node_config["partition-id"]
        if fails(j, shared.config["server-round"]):
            raise ConnectionError("a blip")
        return kind.clients()[j]

    strategy = SPAHMStrategy(aggregator=kind.aggregator(), **options)
    return simulate(strategy, client_app(train, receive=receive), 3, num_rounds=rounds)


def stored(kind):
    return Path(__file__).parent / "stored/checkpoints-v2" / f"{kind.name}.safetensors"


def sharing(assignments):
    """Which local atoms share a fused one, however the fused ones are numbered."""
    rows = np.concatenate([np.asarray(own) for own in assignments])
    return rows[:, None] == rows


def assert_same(kind, got, expected):
    np.testing.assert_allclose(kind.probe(got), kind.probe(expected), rtol=1e-6, atol=1e-6)
    assert got.clients == expected.clients == NAMES
    np.testing.assert_array_equal(sharing(got.assignments), sharing(expected.assignments))
    assert sorted(got.counts.tolist()) == sorted(expected.counts.tolist())


def test_the_counts_are_those_of_the_assignments(kind):
    fused = in_process(kind)
    assert isinstance(fused, Fused)
    assert all(isinstance(client, Client) for client in kind.clients())
    rows = np.concatenate([np.asarray(own) for own in fused.assignments])
    assert fused.counts.tolist() == np.bincount(rows).tolist()
    assert max(fused.counts) > 1


def test_flower_equals_in_process_and_each_client_gets_its_part(kind):
    received = {}
    result = federate(
        kind, receive=lambda c, s: received.update({c.node_config["partition-id"]: s})
    )
    fused = kind.fused.from_arrays(result.arrays)
    assert_same(kind, fused, in_process(kind))
    for j, client in enumerate(kind.clients()):
        assert received[j]["assignment"].tolist() == fused.assignments[j].tolist()
        assert kind.fused.from_arrays(received[j]).clients == []
        own = kind.predict(client.predictor(received[j]))
        np.testing.assert_allclose(own, kind.probe(fused), rtol=1e-6, atol=1e-6)


def test_a_number_of_atoms_is_met_or_refused(kind):
    result = run_rounds(kind.aggregator(num_atoms=7), kind.clients())
    assert len(result["counts"]) == len(result["atoms"]) == 7
    with pytest.raises(InputError, match="num_atoms"):
        run_rounds(kind.aggregator(num_atoms=2), kind.clients())


def test_the_order_of_the_clients_does_not_matter(kind):
    fused = kind.fused.from_arrays(run_rounds(kind.aggregator(), kind.clients()[::-1]))
    vars(fused)["assignments"] = fused.assignments[::-1]
    assert_same(kind, fused, in_process(kind))


def test_a_result_saves_loads_and_turns_into_arrays(kind, tmp_path):
    fused = in_process(kind)
    fused.save(tmp_path / "fused")
    for again in (type(fused).load(tmp_path / "fused"), kind.fused.from_arrays(fused.to_arrays())):
        assert_same(kind, again, fused)
        assert again.counts.tolist() == fused.counts.tolist()
        assert [(type(a), a.tolist()) for a in again.assignments] == [
            (type(a), a.tolist()) for a in fused.assignments
        ]
    with pytest.raises(FormatError, match="expected torch-spahm/fused, got"):
        Fused.load(tmp_path / "fused")


def test_a_run_resumes_after_any_round(kind, tmp_path):
    for rounds in range(1, kind.aggregator().num_rounds + 1):
        result = federate(kind, rounds=rounds, checkpoint_dir=tmp_path)
    assert_same(kind, kind.fused.from_arrays(result.arrays), in_process(kind))
    with pytest.raises(FormatError, match=r"seed=0 \(now 1\)"):
        SPAHMStrategy(aggregator=kind.aggregator(seed=1), checkpoint_dir=tmp_path)


def test_one_missed_round_changes_nothing(kind):
    aggregator = kind.aggregator()
    # Where the last stage is a match that may be sampled, it takes one more to take the client in.
    rounds = aggregator.num_rounds + aggregator.may_sample("match")
    for missed in range(1, aggregator.num_rounds + 1):
        result = federate(kind, lambda j, r, missed=missed: (j, r) == (2, missed), rounds=rounds)
        assert result.train_metrics_clientapp[missed]["num-rejected"] == 1
        assert_same(kind, kind.fused.from_arrays(result.arrays), in_process(kind))


@pytest.mark.parametrize("kind", [k for k in KINDS if stored(k).exists()], ids=lambda k: k.name)
def test_a_checkpoint_of_version_2_resumes_where_it_stopped(kind, tmp_path):
    shutil.copy(stored(kind), tmp_path / "checkpoint.safetensors")
    result = federate(kind, rounds=4, checkpoint_dir=tmp_path)
    assert min(result.train_metrics_clientapp) > 1
    assert result.arrays.skipped == []
    # That of "gp-exact" had taken a gradient step, which no run does today.
    slack = 0.05 if kind.name == "gp-exact" else 1e-5
    got, expected = map(kind.probe, (kind.fused.from_arrays(result.arrays), in_process(kind)))
    np.testing.assert_allclose(got, expected, rtol=slack, atol=slack)


def test_a_run_that_loses_a_client_at_any_round_ends_soundly_and_says_so(kind, tmp_path):
    for gone in range(2, kind.aggregator().num_rounds + 1):
        result = federate(kind, lambda j, r, gone=gone: j == 2 and r >= gone, max_retries=0)
        kind.fused.from_arrays(result.arrays).save(tmp_path / "fused")
        fused = kind.fused.load(tmp_path / "fused")
        assert fused.lost == ["2"]
        assert np.isfinite(kind.probe(fused)).all()
        # Either no total has its rows, or all have and the rest are not taken.
        assert ("2" in fused.clients) == bool(fused.skipped)


def test_a_run_with_no_result_raises_with_the_cause(kind):
    with pytest.raises(InputError, match=r"no result.*a blip"):
        federate(kind, lambda j, r: True)


def test_sampling_leaves_nobody_out_of_a_stage_that_needs_everyone(kind, caplog):
    rounds = 12 if kind.aggregator().may_sample("match") else None
    result = federate(kind, rounds=rounds, fraction_train=0.5, fraction_evaluate=0, roll_call=True)
    assert_same(kind, kind.fused.from_arrays(result.arrays), in_process(kind))
    assert caplog.text.count("needs every client") == (kind.aggregator().num_rounds > 1)


def test_a_result_says_who_is_not_in_it(kind):
    fused = kind.fused.from_arrays(federate(kind, lambda j, r: j == 1).arrays)
    rest = kind.fused.from_arrays(run_rounds(kind.aggregator(), kind.clients()[::2]))
    assert (fused.clients, fused.lost, fused.skipped) == (["0", "2"], ["1"], [])
    np.testing.assert_array_equal(sharing(fused.assignments), sharing(rest.assignments))
    np.testing.assert_allclose(kind.probe(fused), kind.probe(rest), rtol=1e-6, atol=1e-6)


def test_a_bad_setting_is_raised_when_any_aggregator_is_built():
    settings = {"device": "gpu", "seed": -1, "family": "x", "prior": 1.0, "num_atoms": 0}
    for kind, (name, value) in product(KINDS, settings.items()):
        with pytest.raises((InputError, TypeError), match=name):
            kind.aggregator(**{name: value})
