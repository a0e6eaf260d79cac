import random

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy

from tests.strategies.federations import (
    FAMILY,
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
from torch_spahm import fuse
from torch_spahm.aggregation import Aggregator
from torch_spahm.errors import InputError
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate
from torch_spahm.strategies._simulation.internals import server_identity


def assert_holds_its_assignment(message, client, fused):
    np.testing.assert_array_equal(message["atoms"], fused)
    np.testing.assert_allclose(fused[message["assignment"]], TRUTH[HELD[client]], atol=0.4)


def test_hand_written_clients_get_what_fuse_gives(device):
    strategy = SPAHMStrategy(min_available_nodes=6, device=device)
    assert isinstance(strategy, Strategy)
    arrays = arrays_of(simulate(strategy, plain_app(), 6))
    expected = fuse([local_atoms(client) for client in range(6)])
    assert len(expected.atoms) == 6
    np.testing.assert_allclose(arrays["atoms"], expected.atoms, atol=1e-9)
    np.testing.assert_array_equal(arrays["counts"], expected.counts)


@pytest.mark.parametrize("evaluates", [True, False])
@pytest.mark.parametrize("fraction_evaluate", [1.0, 0.5, 0.0])
def test_every_client_gets_the_last_result_once(fraction_evaluate, evaluates, caplog):
    seen = {}
    strategy = SPAHMStrategy(fraction_evaluate=fraction_evaluate, family=FAMILY)
    result = simulate(strategy, plain_app(seen=seen, evaluates=evaluates), 6, num_rounds=2)
    fused = arrays_of(result)["atoms"]
    for client in range(6):
        assert_holds_its_assignment(seen[client][-1], client, fused)
        assert sum(message.get("upload-round") == 2 for message in seen[client]) == 1
    assert result.train_metrics_clientapp[2]["num-delivered"] == 6
    assert not caplog.records


def test_delivery_can_be_switched_off():
    seen = {}
    simulate(SPAHMStrategy(fraction_evaluate=0, deliver=False), plain_app(seen=seen), 3)
    assert [len(messages) for messages in seen.values()] == [1, 1, 1]


def test_flowers_own_loop_drives_the_standard_methods():
    seen = {}
    with server_identity():
        network = Network(plain_app(seen=seen), range(10, 16))
        result = Strategy.start(SPAHMStrategy(family=FAMILY), network, ArrayRecord(), 2)
    for client in range(6):
        first, evaluated, second, last = seen[client]
        assert "atoms" not in first
        assert_holds_its_assignment(second, client, evaluated["atoms"])
        assert_holds_its_assignment(last, client, arrays_of(result)["atoms"])


def test_replies_can_be_aggregated_by_a_strategy_that_did_not_ask_for_them():
    network = Network(plain_app(), range(10, 16))
    with server_identity():
        messages = SPAHMStrategy().configure_train(1, ArrayRecord(), ConfigRecord(), network)
    arrays, metrics = SPAHMStrategy().aggregate_train(1, iter(network.send_and_receive(messages)))
    assert arrays["atoms"].shape == (6, 2)
    assert metrics["num-accepted"] == 6


def test_stages_run_in_turn_and_the_run_ends_when_none_is_left():
    app = client_app(lambda context, _: CentringClient(local_atoms(context.node_id % 6)))
    result = run(SPAHMStrategy(aggregator=CentringAggregator()), Network(app, range(6, 12)), 9)
    arrays, pooled = arrays_of(result), np.concatenate([local_atoms(j) for j in range(6)])
    assert list(result.train_metrics_clientapp) == [1, 2]
    assert list(result.evaluate_metrics_clientapp) == [2]
    assert "_count" not in arrays
    np.testing.assert_allclose(arrays["centre"], pooled.mean(0))
    assert (
        np.linalg.norm(arrays["atoms"] + arrays["centre"] - TRUTH[:6, None], axis=2).min(1).max()
        < 1
    )


def test_initial_arrays_are_the_first_state():
    app = client_app(lambda context, _: CentringClient(local_atoms(context.node_id % 6)))
    initial = ArrayRecord({"centre": torch.ones(2, dtype=torch.float64)})
    with server_identity():
        result = SPAHMStrategy(aggregator=CentringAggregator()).start(
            Network(app, range(6, 12)), initial
        )
    assert list(result.train_metrics_clientapp) == [1]
    assert arrays_of(result)["centre"].tolist() == [1, 1]


def test_metrics_count_the_bytes_and_average_the_clients_own():
    def train(client, _):
        reply = content(local_atoms(client))
        reply["metrics"] = MetricRecord({"loss": float(client), "num-examples": client + 1})
        return reply

    metrics = simulate(SPAHMStrategy(), plain_app(train), 3, num_rounds=2).train_metrics_clientapp
    header = 128
    assert metrics[1]["loss"] == pytest.approx((0 * 1 + 1 * 2 + 2 * 3) / 6)
    assert metrics[1]["upload-bytes"] == header + 3 * 2 * 8
    assert metrics[1]["download-bytes"] == 0
    assert metrics[2]["download-bytes"] == 4 * header + 8 * (metrics[1]["num-atoms"] * 4 + 3)


def test_configs_record_keys_and_central_evaluation_work_as_in_fedavg():
    keys = {"arrayrecord_key": "a", "configrecord_key": "c"}
    app = client_app(
        lambda _, shared: [[shared.config["at"]]],
        lambda _, shared: {"echo": shared.config["echo"]},
        **keys,
    )
    train_config = ConfigRecord({"at": 2.5})
    result = run(
        SPAHMStrategy(
            **keys, evaluate_metrics_aggr_fn=lambda replies, _: MetricRecord({"n": len(replies)})
        ),
        Network(app, [5, 6, 7]),
        train_config=train_config,
        evaluate_config=ConfigRecord({"echo": 1}),
        evaluate_fn=lambda _, arrays: MetricRecord({"arrays": len(arrays)}),
    )
    np.testing.assert_allclose(arrays_of(result)["atoms"], 2.5)
    assert result.evaluate_metrics_clientapp[1]["n"] == 3
    assert [m["arrays"] for m in result.evaluate_metrics_serverapp.values()] == [0, 3]
    assert dict(train_config) == {"at": 2.5}


@pytest.mark.parametrize("empty", [np.zeros((0, 2)), np.zeros((0, 7)), np.zeros(0)])
def test_a_client_may_have_no_atoms(empty):
    seen = {}
    app = plain_app(lambda client, _: content(local_atoms(client) if client else empty), seen)
    result = simulate(SPAHMStrategy(), app, 4, num_rounds=2)
    assert result.train_metrics_clientapp[2]["num-accepted"] == 4
    assert seen[0][-1]["assignment"].shape == (0,)


def test_every_client_may_have_no_atoms():
    app = plain_app(lambda *_: content(np.zeros((0, 3))))
    assert simulate(SPAHMStrategy(), app, 2, num_rounds=2).arrays["atoms"].shape == (0, 3)


def test_a_second_start_is_a_new_run():
    strategy = SPAHMStrategy()
    simulate(strategy, plain_app(), 6)
    assert simulate(strategy, plain_app(), 3).train_metrics_clientapp[1]["num-uploads"] == 3


def test_sampling_leaves_global_random_state_alone():
    before = random.getstate(), torch.get_rng_state()
    result = simulate(SPAHMStrategy(fraction_train=0.5), plain_app(), 6)
    assert result.train_metrics_clientapp[1]["num-accepted"] == 3
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"fraction_train": 1.5}, InputError, "fraction_train"),
        ({"wait_timeout": -1}, InputError, "wait_timeout"),
        ({"min_replies": 0}, InputError, "min_replies"),
        ({"aggregator": Aggregator(), "seed": 1}, InputError, "either aggregator"),
        ({"aggregator": Aggregator}, TypeError, "Aggregator instance"),
        ({"family": "gaussian"}, TypeError, "family"),
        ({"seed": -1}, InputError, "seed"),
        ({"device": "gpu"}, InputError, "device"),
        ({"limits": {"max_atoms": 5}}, TypeError, "Limits instance"),
        ({"fraction_train": Aggregator()}, TypeError, "by keyword"),
    ],
)
def test_bad_options_are_refused_before_any_client_trains(options, error, cause):
    with pytest.raises(error, match=cause):
        SPAHMStrategy(**options)


@pytest.mark.parametrize(
    ("timeout", "least", "most"), [(60, 60, 60), (1e6, 1e6, 1e6), (None, 1e9, 1e10)]
)
def test_a_message_lives_as_long_as_its_timeout(timeout, least, most):
    network, seen = Network(plain_app(), [7, 8]), set()
    send = network.send_and_receive

    def spy(messages, *, timeout):
        seen.update((message.metadata.ttl, timeout) for message in messages)
        return send(messages)

    network.send_and_receive = spy
    assert run(SPAHMStrategy(roll_call=True), network, timeout=timeout).arrays
    [(ttl, waited)] = seen
    assert least <= ttl <= most
    assert waited == timeout
