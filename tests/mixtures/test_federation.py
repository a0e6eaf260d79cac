import importlib
import runpy
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

from tests.mixtures.blobs import HOLDINGS, blob_of, draw
from tests.strategies.offline import needs_ray
from tests.strategies.services import Services
from torch_spahm.aggregation import MATCH
from torch_spahm.errors import InputError
from torch_spahm.mixtures import FusedMixture, MixtureAggregator, MixtureClient, fuse_models
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

ROOT = Path(__file__).parents[2]
APP = ROOT / "strategies/mixture"
ROWS, _ = draw(scale=2)


def fit_all(kind):
    return [
        GaussianMixture(len(held), covariance_type=kind, random_state=0).fit(x)
        for x, held in zip(ROWS, HOLDINGS, strict=True)
    ]


def federate(clients, aggregator, num_rounds, **options):
    received = {}

    def receive(context, shared):
        received[context.node_config["partition-id"]] = shared

    app = client_app(
        lambda context, _: clients[context.node_config["partition-id"]], receive=receive
    )
    strategy = SPAHMStrategy(min_available_nodes=len(clients), aggregator=aggregator, **options)
    return simulate(strategy, app, len(clients), num_rounds=num_rounds), received


@pytest.mark.parametrize(("kind", "rounds"), [("full", 0), ("tied", 2), ("diag", 2)])
def test_flower_gives_what_plain_python_gives(kind, rounds):
    models = fit_all(kind)
    clients = [MixtureClient(model, x) for model, x in zip(models, ROWS, strict=True)]
    result, received = federate(clients, MixtureAggregator(rounds), 5)
    expected = fuse_models(models, data=ROWS, refinement_rounds=rounds)
    fused = FusedMixture.from_arrays(result.arrays)
    np.testing.assert_allclose(fused.model.means_, expected.model.means_)
    np.testing.assert_allclose(fused.model.covariances_, expected.model.covariances_)
    np.testing.assert_allclose(fused.scores, expected.scores)
    for index, client in enumerate(clients):
        assert received[index]["assignment"].tolist() == expected.assignments[index].tolist()
        np.testing.assert_allclose(client.predictor(received[index]).means_, fused.model.means_)


def test_each_client_gets_kmeans_in_its_own_dtype():
    rows = [ROWS[0].astype(np.float32), ROWS[1]]
    clients = [MixtureClient(KMeans(3, random_state=0).fit(x)) for x in rows]
    _, received = federate(clients, MixtureAggregator(), 1)
    for index, x in enumerate(rows):
        assert clients[index].predictor(received[index]).predict(x).shape == (len(x),)


def test_reordering_moves_every_array_with_its_component():
    aggregator = MixtureAggregator()
    replies = [MixtureClient(model).reply(MATCH, {}) for model in fit_all("full")]
    state = aggregator.aggregate(MATCH, {}, replies).state
    order = torch.tensor([3, 0, 4, 1, 2])
    for name in ("atoms", "sizes", "covariances", "counts"):
        assert torch.equal(aggregator.reorder(state, order)[name], state[name][order])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("kind", lambda kind: kind + 9, "kind: expected"),
        ("sizes", lambda sizes: -sizes, "sizes: expected"),
        ("covariances", lambda matrices: matrices[:, 0], "covariances: expected shape"),
        ("covariances", lambda matrices: -matrices, "a negative one"),
        ("covariances", lambda matrices: matrices + 99 - 99 * torch.eye(3), "semi-definite"),
        ("covariances", lambda matrices: matrices.tril(), "symmetric"),
        ("num_rows", lambda count: -count, "no negative count"),
        ("feature_names", lambda text: text[:1], "JSON list"),
    ],
)
def test_a_faulty_upload_is_refused(name, spoil, message):
    named = pd.DataFrame(ROWS[0], columns=["a", "b", "c"])
    reply = MixtureClient(fit_all("full")[0], named).reply(MATCH, {})
    with pytest.raises(InputError, match=message):
        MixtureAggregator().check(MATCH, {}, {**reply, name: spoil(reply[name])})


def test_a_client_that_sends_bare_atoms_is_left_out():
    clients = [*map(MixtureClient, fit_all("full")), torch.full((2, 3), 99.0)]
    result, _ = federate(clients, MixtureAggregator(), 1)
    assert sorted(blob_of(result.arrays["atoms"].numpy())) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("model", ["dirichlet-process", "kmeans", "gaussian"])
def test_the_app_finds_all_six_blobs(model, monkeypatch):
    monkeypatch.syspath_prepend(APP)
    config = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    apps = [importlib.import_module(f"mixture.{side}_app").app for side in ("server", "client")]
    result = simulate(*apps, 3, run_config=config | {"model": model, "min-nodes": 3})
    assert result.arrays["atoms"].shape == (6, 2)
    assert [*result.evaluate_metrics_clientapp.values()][-1]["ari"] > 0.99


def test_the_digits_tutorial_comes_within_two_percent_of_pooled_kmeans(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["federated_digits.py", "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/federated_digits.py"), run_name="__main__")
    table = capsys.readouterr().out.splitlines()[-5:]
    inertia = {line[:22].strip(): float(line[22:].split()[1].replace(",", "")) for line in table}
    assert inertia["SPAHM, refined"] <= 1.02 * inertia["pooled k-means"]
    assert inertia["SPAHM, refined"] < inertia["SPAHM"] < 0.7 * inertia["index-wise average"]
    assert (tmp_path / "digits.png").exists()


@needs_ray
@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX process groups")
def test_flwr_run_completes(tmp_path):
    with Services(tmp_path) as services:
        services.start_superlink(simulation=True)
        started = services.start(
            "run",
            *("flwr", "run", APP, "--stream", "--run-config", "min-nodes=3"),
            *("--federation-config", "num-supernodes=3 init-args-num-cpus=2"),
        )
        assert services.final_status(started) == "finished:completed", services.logs()
        assert (tmp_path / "run.log").read_text().count("held by") == 6
