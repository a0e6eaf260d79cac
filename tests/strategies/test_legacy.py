from types import SimpleNamespace

import numpy as np
import pytest
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server.compat import start_grid
from flwr.serverapp import ServerApp

from tests.strategies.federations import (
    HELD,
    TRUTH,
    CentringAggregator,
    arrays_of,
    local_atoms,
    plain_app,
)
from torch_spahm.aggregation import Aggregate, Aggregator
from torch_spahm.strategies import LegacySPAHMStrategy, SPAHMStrategy, simulate


class Client(NumPyClient):
    def __init__(self, index, fault):
        self.index, self.fault = index, fault

    def fit(self, parameters, config):
        if self.index == 4:
            return self.fault(), 1, {}
        atoms = local_atoms(self.index, config["server-round"])
        return [atoms], len(atoms), {"client-id": self.index, "epochs": config.get("epochs", 0)}

    def evaluate(self, parameters, config):
        if self.index == 4:
            return float("nan"), 1, {}
        assert config["array-names"].startswith("atoms,assignment,")
        atoms, assignment, *_ = parameters
        return float(np.abs(atoms[assignment] - TRUTH[HELD[self.index]]).max()), 1, {}


def run_legacy(strategy, make_client, num_nodes, num_rounds):
    server, histories = ServerApp(), []
    strategy._min_available = num_nodes  # Flower registers them from a thread, one by one

    @server.main()
    def main(grid, context):
        config = ServerConfig(num_rounds=num_rounds)
        histories.append(start_grid(grid=grid, strategy=strategy, config=config))

    app = ClientApp(lambda context: make_client(context.node_config["partition-id"]).to_client())
    simulate(server, app, num_nodes)
    return histories[0]


@pytest.mark.parametrize(
    "fault",
    [lambda: 1 / 0, list, lambda: [np.ones((2, 3))], lambda: [np.full((1, 2), np.nan)]],
    ids=["raises", "sends nothing", "too wide", "NaN"],
)
def test_numpy_clients_get_the_same_fusion_despite_a_bad_one(fault):
    strategy = LegacySPAHMStrategy(on_fit_config_fn=lambda server_round: {"epochs": server_round})
    history = run_legacy(strategy, lambda index: Client(index, fault), 5, 2)
    expected = arrays_of(simulate(SPAHMStrategy(), plain_app(), 4, num_rounds=2))
    np.testing.assert_array_equal(strategy.arrays["atoms"], expected["atoms"])
    assert history.metrics_distributed_fit["num-rejected"] == [(1, 1), (2, 1)]
    assert dict(history.metrics_distributed_fit["epochs"]) == pytest.approx({1: 1, 2: 2})
    assert 0 < history.losses_distributed[-1][1] < 0.4


def test_a_resumed_run_goes_on_counting_rounds(tmp_path):
    unbroken = LegacySPAHMStrategy()
    run_legacy(unbroken, lambda index: Client(index, None), 4, 2)
    for _ in range(2):
        resumed = LegacySPAHMStrategy(checkpoint_dir=tmp_path)
        run_legacy(resumed, lambda index: Client(index, None), 4, 1)
    np.testing.assert_array_equal(resumed.arrays["atoms"], unbroken.arrays["atoms"])


def test_named_arrays_serve_other_stages():
    class Centring(Client):
        def fit(self, parameters, config):
            atoms = local_atoms(self.index)
            if config["stage"] == "centre":
                return [atoms.sum(0), np.array(len(atoms))], 1, {"array-names": "sum,count"}
            shared = dict(zip(config["array-names"].split(","), parameters, strict=True))
            return [atoms - shared["centre"]], 1, {}

    strategy = LegacySPAHMStrategy(aggregator=CentringAggregator(), fraction_evaluate=0)
    history = run_legacy(strategy, lambda index: Centring(index, None), 4, 5)
    pooled = np.concatenate([local_atoms(index) for index in range(4)])
    np.testing.assert_allclose(strategy.arrays["centre"], pooled.mean(0))
    assert history.metrics_distributed_fit["aggregated"] == [(1, 1), (2, 1)]


def test_fedavgs_other_options():
    seen = []

    def evaluate_fn(server_round, arrays, config):
        seen.append((server_round, arrays[0].shape, config["array-names"].split(",")[0]))
        return 0.5, {"atoms": len(arrays[0])}

    strategy = LegacySPAHMStrategy(
        evaluate_fn=evaluate_fn,
        initial_parameters=ndarrays_to_parameters([np.ones((1, 2))]),
        fit_metrics_aggregation_fn=lambda pairs: {"rows": sum(count for count, _ in pairs)},
        evaluate_metrics_aggregation_fn=lambda pairs: {"reports": len(pairs)},
        inplace=False,
    )
    history = run_legacy(strategy, lambda index: Client(index, None), 4, 1)
    assert seen == [(0, (1, 2), "atoms"), (1, (5, 2), "atoms")]
    assert history.losses_centralized == [(0, 0.5), (1, 0.5)]
    assert history.metrics_distributed_fit["rows"] == [(1, 12)]
    assert history.metrics_distributed["reports"] == [(1, 4)]
    assert 0 < history.losses_distributed[0][1] < 0.4
    assert strategy.arrays.clients == ["0", "1", "2", "3"]


def test_without_accept_failures_one_fault_voids_the_round_and_nothing_is_evaluated():
    strategy = LegacySPAHMStrategy(accept_failures=False, evaluate_fn=lambda *_: 1 / 0)
    history = run_legacy(strategy, lambda index: Client(index, list), 5, 1)
    assert history.metrics_distributed_fit["aggregated"] == [(1, 0)]
    assert not strategy.arrays


def test_a_stage_goes_on_when_the_client_that_it_waits_for_has_disconnected():
    class Totals(Aggregator):
        def next_stage(self, state):
            return "total"

        def aggregate(self, stage, state, replies):
            return Aggregate({"total": sum(reply["atoms"] for reply in replies)})

    proxies = {str(node): SimpleNamespace(cid=str(node)) for node in range(3)}
    manager, strategy = (
        SimpleNamespace(all=lambda: proxies),
        LegacySPAHMStrategy(aggregator=Totals()),
    )
    reply = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([np.ones(1)]), 1, {})
    for server_round in (1, 2, 3):
        asked = strategy.configure_fit(server_round, None, manager)
        strategy.aggregate_fit(server_round, [(proxy, reply) for proxy, _ in asked], [])
        assert asked
        proxies.pop("2", None)
    assert (strategy.arrays["total"], strategy.arrays.clients) == (2, ["0", "1"])
