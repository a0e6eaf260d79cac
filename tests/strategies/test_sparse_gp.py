"""Gaussian processes through the strategy: the tutorial, the Flower app, and their faults."""

import copy
import importlib
import re
import runpy
import sys
import tomllib
from pathlib import Path

import gpytorch
import pytest
import torch

from tests.strategies.federations import Network, assert_same_arrays, run
from tests.strategies.offline import needs_ray
from tests.strategies.services import Services
from torch_spahm import gp
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

ROOT = Path(__file__).parents[2]
APP = ROOT / "strategies/sparse-gp"


@pytest.fixture(scope="module")
def sites():
    random = torch.Generator().manual_seed(0)
    inputs = [site + 3 * torch.rand(40, 1, generator=random).double() for site in range(4)]
    rows = [(x, x[:, 0].sin() + 0.1 * torch.randn(40, generator=random)) for x in inputs]
    return [(gp.fit_sparse_gp(x, y, 4, max_iterations=20), x, y) for x, y in rows]


def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["federated_curve.py", "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/federated_curve.py"), run_name="__main__")
    *alone, fused = map(float, re.findall(r"RMSE ([\d.]+)", capsys.readouterr().out))
    assert fused < 0.1 < min(alone)
    assert (tmp_path / "federated_curve.png").exists()


@pytest.mark.parametrize("mode", ["posterior", "exact", "refine"])
def test_the_app_learns_the_whole_curve(mode, monkeypatch):
    monkeypatch.syspath_prepend(APP)
    config = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    apps = [importlib.import_module(f"sparse_gp.{side}_app").app for side in ("server", "client")]
    result = simulate(*apps, 2, run_config=config | {"mode": mode, "refinement-rounds": 1})
    metrics = result.evaluate_metrics_clientapp[{"posterior": 1, "refine": 2, "exact": 3}[mode]]
    assert metrics["num-accepted"] == 2
    assert metrics["rmse"] < 0.15  # the noise alone gives 0.1


@needs_ray
@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX process groups")
def test_flwr_run_completes(tmp_path):
    output = tmp_path / "fused.safetensors"
    with Services(tmp_path) as services:
        services.start_superlink(simulation=True)
        started = services.start(
            "run",
            *("flwr", "run", APP, "--stream", "--run-config", f"min-nodes=3 output='{output}'"),
            *("--federation-config", "num-supernodes=3 init-args-num-cpus=2"),
        )
        assert services.final_status(started) == "finished:completed", services.logs()
    x = torch.linspace(0.5, 11.5, 50)
    error = gp.FusedGP.load(output).predict(x[:, None]).mean - x.sin() - 0.5 * (2.3 * x).cos()
    assert error.abs().max() < 0.2


@pytest.mark.parametrize(
    ("name", "reason"), [("precision_root", "positive definite"), ("noise", "positive variance")]
)
def test_an_impossible_covariance_is_left_out(name, reason, sites, caplog):
    def train(context, shared):
        reply = gp.GPClient(*sites[context.node_id - 10]).reply("match", shared)
        return reply | {name: -reply[name]} if context.node_id == 10 else reply

    strategy, app = SPAHMStrategy(aggregator=gp.GPAggregator()), client_app(train)
    result = run(strategy, Network(app, [10, 11, 12, 13]))
    assert_same_arrays(result, run(strategy, Network(app, [11, 12, 13])))
    assert any("node 10" in line and reason in line for line in caplog.messages)


def test_a_later_majority_of_another_architecture_cannot_oust_the_first(sites, caplog):
    def train(context, shared):
        model, x, y = sites[context.node_id - 10]
        if shared.config["server-round"] == 2 and context.node_id > 10:
            model = copy.deepcopy(model)
            model.mean_module = gpytorch.means.ZeroMean()
        return gp.GPClient(model, x, y)

    strategy = SPAHMStrategy(aggregator=gp.GPAggregator(), min_replies=1)
    result = run(strategy, Network(client_app(train), [10, 11, 12, 13]), 2)
    assert result.train_metrics_clientapp[2]["num-rejected"] == 3
    assert "got ZeroMean" in caplog.text


def test_a_run_too_short_for_its_aggregator_says_so(sites, caplog):
    app = client_app(lambda context, _: gp.GPClient(*sites[context.node_config["partition-id"]]))
    strategy = SPAHMStrategy(aggregator=gp.GPAggregator("exact", refinement_rounds=0))
    assert list(simulate(strategy, app, 4).train_metrics_clientapp) == [1, 2]
    assert not caplog.records
    simulate(strategy, app, 4, num_rounds=1)
    assert "ended before stage 'sums'" in caplog.text


def test_an_aggregator_that_matches_nothing_still_delivers(sites, caplog):
    means = []
    app = client_app(
        lambda context, _: gp.ScalingClient(sites[context.node_config["partition-id"]][1]),
        receive=lambda _, shared: means.append(shared["mean"]),
    )
    simulate(SPAHMStrategy(aggregator=gp.ScalingAggregator()), app, 4)
    torch.testing.assert_close(means, [torch.cat([x for _, x, _ in sites]).mean(0)] * 4)
    assert not caplog.records
