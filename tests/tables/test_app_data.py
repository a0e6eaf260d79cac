import importlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

APPS = Path(__file__).parents[2] / "strategies"


@pytest.mark.parametrize("app", ["mixture", "sparse-gp", "network"])
def test_the_other_apps_read_the_file_that_a_node_names(app, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(APPS / app)
    load_data = importlib.import_module(f"{app.replace('-', '_')}.task").load_data
    (tmp_path / "site.csv").write_text("y,b,a\n" + "".join(f"0,{-i},{i}\n" for i in range(10)))
    context = SimpleNamespace(
        node_config={"data": tmp_path / "site.csv"}, run_config={"features": "a,b", "target": "y"}
    )
    assert len(load_data(context, "train")[0]) == 8
    np.testing.assert_array_equal(load_data(context, "test")[0], [[4, -4], [9, -9]])
