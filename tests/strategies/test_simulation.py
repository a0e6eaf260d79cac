import importlib.util
import io
import logging
import os
from pathlib import Path

import pytest
from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from rich.console import Console
from rich.progress import Progress

from tests.strategies.federations import assert_same_arrays, local_atoms, plain_app
from tests.strategies.offline import needs_ray, offline_environment
from torch_spahm import InputError
from torch_spahm.strategies import (
    SPAHMStrategy,
    client_app,
    load_tensors,
    save_tensors,
    simulate,
)


def apps():
    """Apps that use the run config, node state and the server's feedback, with one bad client."""
    server = ServerApp()

    @server.main()
    def main(grid, context):
        SPAHMStrategy().start(grid, ArrayRecord(), num_rounds=context.run_config["rounds"])

    def train(context, shared):
        client = context.node_config["partition-id"]
        if client == 5:
            raise OSError("disk full")
        atoms = local_atoms(client) * context.run_config["scale"]
        if "assignment" in shared:
            atoms = (
                load_tensors(context, "m")["atoms"] + shared["atoms"][shared["assignment"]]
            ) / 2
        save_tensors(context, "m", {"atoms": atoms})
        return atoms

    def evaluate(context, shared):
        return {"partitions": context.node_config["num-partitions"], "sum": shared["atoms"].sum()}

    return server, client_app(train, evaluate)


@needs_ray
@pytest.mark.slow
def test_the_embedded_engine_and_ray_agree(tmp_path, monkeypatch):
    for name, value in offline_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    config = {"rounds": 2, "scale": 3.0}
    embedded = simulate(*apps(), 6, run_config=config)
    on_ray = simulate(*apps(), 6, run_config=config, engine="ray")
    assert_same_arrays(on_ray, embedded)
    assert on_ray.train_metrics_clientapp == embedded.train_metrics_clientapp
    assert on_ray.evaluate_metrics_clientapp == embedded.evaluate_metrics_clientapp
    assert on_ray.train_metrics_clientapp[2]["num-accepted"] == 5


@needs_ray
def test_the_ray_engine_switches_off_outside_calls_and_restores_the_environment(monkeypatch):
    seen = {}

    def stop_at_init(**options):
        seen.update(os.environ, has_file=(Path.home() / "ray_bootstrap_config.yaml").exists())
        seen["cluster"] = constants.ENABLE_RAY_CLUSTER
        raise InterruptedError

    importlib.import_module("flwr.simulation")
    constants = importlib.import_module("ray._private.ray_constants")
    monkeypatch.setattr(constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr("ray.init", stop_at_init)
    telemetry = importlib.import_module(importlib.import_module("flwr.common").event.__module__)
    monkeypatch.setattr(telemetry, "FLWR_TELEMETRY_ENABLED", "unset")
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    before = dict(os.environ)
    with pytest.raises(InterruptedError):
        simulate(*apps(), 2, engine="ray")
    assert seen["has_file"]
    assert (seen["cluster"], constants.ENABLE_RAY_CLUSTER) == (False, True)
    assert seen["HOME"] != before["HOME"]
    assert seen["RAY_USAGE_STATS_ENABLED"] == telemetry.FLWR_TELEMETRY_ENABLED == "0"
    assert dict(os.environ) == before


def test_the_ray_engine_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"torch-spahm\[ray\]"):
        simulate(*apps(), 2, engine="ray")


def test_a_server_app_returns_its_result_and_only_warnings_are_logged(caplog):
    level = logging.getLogger("flwr").level
    result = simulate(*apps(), 6, run_config={"rounds": 2, "scale": 1.0})
    assert result.evaluate_metrics_clientapp[2]["partitions"] == pytest.approx(6)
    assert ["OSError: disk full" in record.message for record in caplog.records] == [
        True,
        False,
    ] * 2  # at the site only
    assert logging.getLogger("flwr").level == level
    simulate(SPAHMStrategy(), plain_app(), 2, verbose=True)
    assert "[ROUND 1/1]" in caplog.text


def test_nodes_share_no_objects():
    def train(context, shared):
        assert context.run_config["seen"] == 0
        context.run_config["seen"] = 1
        return local_atoms(0)

    def spoil(context, shared):
        assert shared["atoms"].abs().sum() > 0
        shared["atoms"].zero_()

    app = client_app(train, receive=spoil)
    result = simulate(SPAHMStrategy(), app, 3, run_config={"seen": 0})
    assert result.evaluate_metrics_clientapp[1]["num-accepted"] == 3
    assert result.train_metrics_clientapp[1]["num-accepted"] == 3


def test_progress_goes_to_the_callers_display():
    bars, shown = Progress(console=Console(file=io.StringIO())), []

    def train(context, shared):
        shown.extend((task.description, task.completed, task.total) for task in bars.tasks)
        return local_atoms(0)

    simulate(SPAHMStrategy(), client_app(train), 3, progress=bars)
    assert shown == [("Round 1: train", done, 3) for done in range(3)]
    assert not bars.tasks


def test_asking_for_more_nodes_than_are_simulated_fails_at_once():
    with pytest.raises(TimeoutError, match="Expected 50 nodes, got 3 within 0 s"):
        simulate(SPAHMStrategy(min_available_nodes=50), plain_app(), 3)


def test_bad_arguments_name_the_cause():
    server, client = apps()
    with pytest.raises(TypeError, match="ServerApp or a Strategy"):
        simulate(client, server, 2)
    with pytest.raises(InputError, match="engine"):
        simulate(server, client, 2, engine="dask")
    with pytest.raises(InputError, match="run_config"):
        simulate(server, client, 2, num_rounds=2)


@pytest.mark.parametrize("hand_written", [False, True])
def test_an_error_that_a_mod_misaddresses_ends_the_round_at_once(hand_written, monkeypatch, caplog):
    def refuse(message, context, call_next):  # as Flower's LocalDpMod does
        return Message(Error(7, "the keys do not match"), reply_to=call_next(message, context))

    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited"))
    app = client_app(lambda *_: local_atoms(0), mods=[refuse])
    if hand_written:
        app = ClientApp(mods=[refuse])
        app.train()(lambda message, _: Message(RecordDict(), reply_to=message))
    with pytest.raises(InputError, match="the keys do not match"):
        simulate(SPAHMStrategy(), app, 2)
    assert caplog.text.count("error 7: the keys do not match") == 2


def test_an_engine_says_so_when_it_does_not_know_flowers_internals(monkeypatch):
    monkeypatch.delattr("flwr.common.serde.context_to_proto")
    with pytest.raises(RuntimeError, match=r"does not know the internals of Flower 1\.\d+"):
        simulate(SPAHMStrategy(), plain_app(), 2)
