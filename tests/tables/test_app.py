import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.strategies.services import Services
from tests.tables.sites import shops
from torch_spahm import tables

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX process groups"),
]

APP = Path(__file__).parents[2] / "strategies/tables"


def test_the_app_on_loopback_gives_what_fit_gives(tmp_path):
    frames = {name: shops()[name] for name in ("east", "north")}
    with Services(tmp_path) as services:
        services.start_superlink(simulation=False)
        for name, frame in frames.items():
            frame.to_csv(tmp_path / f"{name}.csv", index=False)
            services.start_supernode(name, f"client-id='{name}' data='{tmp_path / name}.csv'")
        config = f"target='price' max-inducing=12 output='{tmp_path / 'out'}'"
        run = services.start("run", "flwr", "run", APP, "--stream", "-c", config)
        assert services.final_status(run) == "finished:completed", services.logs()

    expected, rows = tables.fit(frames, "price", max_inducing=12), pd.concat(frames.values())
    found = tables.FusedTable.load(tmp_path / "out/model.safetensors")
    np.testing.assert_allclose(found.predict(rows), expected.model.predict(rows), atol=0.05)
    assert expected.verdict in (tmp_path / "out/report.txt").read_text()


def test_ray_gives_what_the_embedded_engine_gives():
    pytest.importorskip("ray")
    here, there = (
        tables.fit(shops(), "price", max_inducing=12, engine=engine).scores
        for engine in ("embedded", "ray")
    )
    assert there == pytest.approx(here, rel=0.02)
