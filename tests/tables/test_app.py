import importlib
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.strategies.offline import needs_ray, offline_environment
from tests.strategies.services import Services
from tests.tables.sites import shops
from torch_spahm import tables
from torch_spahm.strategies import client_app, simulate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX process groups"),
]

APP = Path(__file__).parents[2] / "strategies/tables"


def test_the_app_on_loopback_clusters_the_nodes_files(tmp_path):
    """Clusters take the fewest rounds, and each round starts a process at every node."""
    centres, random = np.array([[0, 0], [9, 0], [0, 9]]), np.random.default_rng(0)
    with Services(tmp_path) as services:
        services.start_superlink(simulation=False)
        for name, held in {"east": [0, 1], "north": [0, 2]}.items():
            rows = pd.DataFrame(random.normal(centres[held * 40]), columns=["a", "b"])
            rows.to_csv(tmp_path / f"{name}.csv", index=False)
            paths = f"data='{tmp_path / name}.csv' scores='{tmp_path / name}.json'"
            services.start_supernode(name, f"client-id='{name}' {paths}")
        config = f"output='{tmp_path / 'out'}'"
        run = services.start("run", "flwr", "run", APP, "--stream", "-c", config)
        assert services.final_status(run) == "finished:completed", services.logs()

    found = tables.FusedTable.load(tmp_path / "out/model.safetensors")
    clusters = found.predict(pd.DataFrame(centres, columns=["a", "b"]))["prediction"]
    assert found.counts[clusters].tolist() == [2, 1, 1]
    assert "all sites" in (tmp_path / "out/report.txt").read_text()
    assert "north" in (tmp_path / "north.json").read_text()


def test_the_apps_server_gives_what_fit_gives(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(APP)
    config = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    config |= {"target": "price", "max-inducing": 12, "min-nodes": 3, "output": str(tmp_path)}
    frames = shops()
    clients = [tables.TableClient(frame, name) for name, frame in frames.items()]
    app = client_app(lambda context, _: clients[context.node_config["partition-id"]])
    simulate(importlib.import_module("tables_app.server_app").app, app, 3, run_config=config)
    expected = tables.fit(frames, "price", max_inducing=12)
    found = tables.FusedTable.load(tmp_path / "model.safetensors").predict(
        frames["east"], site="east"
    )
    np.testing.assert_allclose(
        found, expected.model.predict(frames["east"], site="east"), atol=0.05
    )
    assert expected.verdict in (tmp_path / "report.txt").read_text()


@needs_ray
def test_ray_gives_what_the_embedded_engine_gives(tmp_path, monkeypatch):
    for name, value in offline_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    here, there = (
        tables.fit(shops(), "price", max_inducing=12, engine=engine).scores
        for engine in ("embedded", "ray")
    )
    assert there == pytest.approx(here, rel=0.02)
