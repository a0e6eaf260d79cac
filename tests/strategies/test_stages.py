"""Aggregators of several stages: matches of their own widths, sums that wait, and memory."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from tests.strategies.federations import (
    HELD,
    TRUTH,
    CentringAggregator,
    CentringClient,
    Network,
    arrays_of,
    content,
    local_atoms,
    plain_app,
    run,
)
from torch_spahm import Aggregator, ConvergenceWarning, Fused, Gaussian, InputError, run_rounds
from torch_spahm.aggregation import MATCH, Aggregate
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate
from torch_spahm.strategies._simulation.internals import server_identity

WIDTHS = (3, 5)
LAYERS = [10 * np.random.default_rng(width).normal(size=(7, width)) for width in WIDTHS]
FAMILY = Gaussian(mean=0.0, prior_variance=100.0, noise_variance=0.02)
POOLED = np.concatenate([local_atoms(j) for j in range(4)])


class TwoLayers(Aggregator):
    """Matches one layer and then the other, over and over, each under a name of its own."""

    num_rounds = 2

    def next_stage(self, state):
        return f"match/{int(state.get('layer', 0))}"

    def aggregate(self, stage, state, replies):
        step = super().aggregate(stage, state, replies)
        return Aggregate(
            {**step.state, "layer": torch.tensor(stage == "match/0")}, step.assignments
        )


class OneNameForBoth(Aggregator):
    num_rounds = 2

    def aggregate(self, stage, state, replies):
        step, layer = super().aggregate(stage, state, replies), int(state.get("layer", 0))
        fused = {f"atoms/{layer}": step.state["atoms"], "layer": torch.tensor(1 - layer)}
        return Aggregate({**state, **fused}, step.assignments)


class Layers:
    def __init__(self, j):
        self.j = j

    def reply(self, stage, shared):
        layer = int(shared.get("layer", 0))
        rows = LAYERS[layer][HELD[self.j][:: 1 - 2 * layer]]
        random = np.random.default_rng([self.j, shared.config["server-round"]])
        return {"atoms": rows + random.normal(0, 0.1, rows.shape)}


def app_of(make, fails=lambda j, server_round: False, **options):
    def train(context, shared):
        j = context.node_config["partition-id"]
        if fails(j, shared.config["server-round"]):
            raise ConnectionError("a blip")
        return make(j)

    return client_app(train, **options)


@pytest.mark.parametrize("kind", [TwoLayers, OneNameForBoth])
def test_layers_of_two_widths_go_through_flower_as_in_process(kind, caplog):
    result = simulate(SPAHMStrategy(aggregator=kind(family=FAMILY)), app_of(Layers), 6)
    plain = run_rounds(kind(family=FAMILY), map(Layers, range(6)))
    assert not caplog.records
    for layer, width in enumerate(WIDTHS):
        fused = arrays_of(result)[f"atoms/{layer}"]
        assert fused.shape == (6, width)
        np.testing.assert_allclose(fused, plain[f"atoms/{layer}"])


@pytest.mark.parametrize("kind", [TwoLayers, OneNameForBoth])
def test_each_layer_remembers_its_own_uploads_across_a_resume(kind, tmp_path):
    """Client 5, the only one with atom 5, is gone after the first pass."""
    app = app_of(Layers, lambda j, server_round: j == 5 and server_round > 2)
    for rounds in (3, 4):
        options = {"aggregator": kind(family=FAMILY), "checkpoint_dir": tmp_path, "max_retries": 0}
        result = simulate(SPAHMStrategy(**options), app, 6, num_rounds=rounds)
    assert result.train_metrics_clientapp[4]["num-accepted"] == 5
    for layer in (0, 1):
        gaps = arrays_of(result)[f"atoms/{layer}"] - LAYERS[layer][:6, None]
        assert np.linalg.norm(gaps, axis=2).min(1).max() < 0.5


def test_each_named_match_has_its_own_assignments_and_identities():
    seen = {}

    def receive(context, shared):
        seen[context.node_config["partition-id"], shared.config["server-round"]] = shared

    strategy = SPAHMStrategy(aggregator=TwoLayers(family=FAMILY))
    result = simulate(strategy, app_of(Layers, receive=receive), 6, num_rounds=4)
    for j in range(6):
        for layer in (0, 1):
            first, last = seen[j, 2], seen[j, 4]
            rows, truth = last[f"assignment/{layer}"], LAYERS[layer][HELD[j][:: 1 - 2 * layer]]
            np.testing.assert_allclose(last[f"atoms/{layer}"][rows], truth, atol=0.4)
            assert torch.equal(rows, result.arrays.matches[f"match/{layer}"][j])
            before = first[f"atom_ids/{layer}"][first[f"assignment/{layer}"]]
            assert torch.equal(last[f"atom_ids/{layer}"][rows], before)


def centre(fails, **options):
    app = app_of(lambda j: CentringClient(local_atoms(j)), fails)
    strategy = SPAHMStrategy(aggregator=CentringAggregator(), **options)
    return run(strategy, Network(app, range(10, 14)), 2)


@pytest.mark.parametrize("missed", [[1], [1, 2]])
def test_a_sum_waits_for_a_client_and_asks_nobody_else_again(missed):
    asked = []
    result = centre(lambda j, r: asked.append((j, r)) or (j == 3 and r in missed))
    np.testing.assert_allclose(arrays_of(result)["centre"], POOLED.mean(0))
    rounds = result.train_metrics_clientapp.values()
    assert [metrics["aggregated"] for metrics in rounds] == [0] * len(missed) + [1, 1]
    assert [j for j, server_round in asked if server_round == 2] == [3]
    assert result.arrays.clients == ["0", "1", "2", "3"]


@pytest.mark.parametrize("retries", [0, 2])
def test_a_sum_goes_on_without_a_client_that_keeps_failing(retries, caplog):
    result = centre(lambda j, _: j == 3, max_retries=retries)
    np.testing.assert_allclose(arrays_of(result)["centre"], POOLED[: -len(HELD[3])].mean(0))
    assert list(result.train_metrics_clientapp) == list(range(1, 3 + retries))
    assert result.arrays.clients == ["0", "1", "2"]
    assert result.train_metrics_clientapp[2 + retries]["num-in-result"] == 3
    assert "goes on without the clients" in caplog.text


class Totals(Aggregator):
    """Sums in every round, and counts how often the set of clients has changed."""

    num_rounds = 3

    def next_stage(self, state):
        return "total"

    def clients_changed(self, state):
        return {**state, "changes": state["changes"] + 1}

    def aggregate(self, stage, state, replies):
        total = sum(reply["value"] for reply in replies)
        return Aggregate({"total": total, "changes": state.get("changes", torch.tensor(0))})


class Counting:
    def reply(self, stage, shared):
        shared.memory["calls"] = shared.memory.get("calls", torch.tensor(0)) + 1
        return {"value": shared.memory["calls"]}


def test_a_client_keeps_tensors_between_rounds_in_process_and_under_flower():
    assert run_rounds(Totals(), [Counting(), Counting()])["total"] == 6
    strategy = SPAHMStrategy(aggregator=Totals())
    assert arrays_of(simulate(strategy, app_of(lambda _: Counting()), 2))["total"] == 6


def test_a_client_is_waited_for_once_and_the_aggregator_hears_when_it_leaves_and_returns():
    app = app_of(lambda _: Counting(), lambda j, r: j == 0 and 2 <= r <= 6)
    result = simulate(SPAHMStrategy(aggregator=Totals()), app, 3, num_rounds=5)
    rounds = result.train_metrics_clientapp.values()
    assert [metrics["aggregated"] for metrics in rounds] == [1, 0, 0, 1, 1, 1, 1]
    assert [metrics["num-in-result"] for metrics in rounds] == [3, 3, 3, 2, 2, 2, 3]
    assert arrays_of(result)["changes"] == 2


def test_a_sum_waits_for_a_client_that_has_gone_offline():
    network, totals = Network(app_of(lambda _: Counting()), [7, 8, 9]), []

    def between_rounds(server_round, arrays):
        network.offline = {7} if server_round == 1 else set()
        totals.extend(array.numpy().item() for name, array in arrays.items() if name == "total")

    run(SPAHMStrategy(aggregator=Totals()), network, 2, evaluate_fn=between_rounds)
    assert totals == [3, 3, 6]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"atoms": [[0.0, np.nan]]}, "Client 1: atoms: expected finite"),
        ({"atoms": [[0.0, 1, 2]]}, "Client 1: expected atoms of width 2, like client 0; got 3"),
        ({"centres": TRUTH}, "Client 1: expected an array 'atoms'"),
        (None, "Client 1: Expected atoms"),
    ],
)
def test_in_process_the_first_fault_is_raised_with_its_client(reply, cause):
    class Sends:
        def __init__(self, reply):
            self.reply = lambda stage, shared: reply if stage == MATCH else None

    with pytest.raises(InputError, match=cause):
        run_rounds(Aggregator(), [Sends({"atoms": TRUTH}), Sends(reply)])


def test_a_round_in_which_everyone_fails_is_asked_again():
    app = app_of(lambda _: Counting(), lambda j, server_round: server_round == 3)
    assert arrays_of(simulate(SPAHMStrategy(aggregator=Totals()), app, 2))["total"] == 6


def test_in_a_loop_of_the_callers_own_a_client_that_never_answers_costs_no_round():
    app = app_of(lambda j: CentringClient(local_atoms(j)), lambda j, _: j == 3)
    strategy = SPAHMStrategy(aggregator=CentringAggregator())
    with server_identity():
        result = Strategy.start(strategy, Network(app, range(10, 14)), ArrayRecord(), 2)
    assert "atoms" in result.arrays


def test_a_few_replies_of_another_width_are_not_another_layer():
    def train(client, server_round):
        later = content(np.ones((2, 7)) if client < 2 else np.nan)
        return content(local_atoms(client)) if server_round == 1 else later

    aggregator = type("Thrice", (Aggregator,), {"num_rounds": 3})()
    assert simulate(SPAHMStrategy(aggregator=aggregator), plain_app(train), 6).arrays[
        "atoms"
    ].shape == (6, 2)


def test_a_resume_drops_nameless_uploads_from_every_match(tmp_path):
    app = plain_app(lambda j, r: content(LAYERS[1 - r % 2][HELD[j]]))
    for rounds, nodes in ((2, [1, 2, 3]), (4, [7, 8, 9])):
        strategy = SPAHMStrategy(aggregator=TwoLayers(family=FAMILY), checkpoint_dir=tmp_path)
        arrays = arrays_of(run(strategy, Network(app, nodes), rounds))
    assert arrays["counts/0"].sum() == arrays["counts/1"].sum() == 9


def test_a_run_that_lacks_a_stage_says_so_in_process():
    hasty = type("Hasty", (TwoLayers,), {"num_rounds": 1})(family=FAMILY)
    with pytest.warns(ConvergenceWarning, match="before stage 'match/1'"):
        run_rounds(hasty, map(Layers, range(3)))


def test_a_users_result_keeps_every_match_and_loads_only_its_own_files(tmp_path):
    class Net(Fused):
        pass

    result = run_rounds(TwoLayers(family=FAMILY), map(Layers, range(3)))
    Net.from_arrays(result).save(tmp_path / "net")
    torch.testing.assert_close(Net.load(tmp_path / "net").matches, result.matches)
    with pytest.raises(InputError, match="got torch-spahm/fused/Net"):
        type("Other", (Fused,), {}).load(tmp_path / "net")
