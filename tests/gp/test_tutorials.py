import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "limit"), [("swap_inducing_points", 0.1), ("federated_classifier", 0.06)]
)
def test_the_tutorial_runs_and_fusing_helps(name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [name, "--out", str(tmp_path)])
    with torch.random.fork_rng(devices=[]):
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert names["error_after"] < limit < names["error_before"]
    assert (tmp_path / f"{name}.png").stat().st_size > 0


@pytest.mark.slow
def test_the_multiclass_tutorial_improves_over_its_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["tutorial", "--out", str(tmp_path), "--rounds", "4"])
    with torch.random.fork_rng(devices=[]):
        names = runpy.run_path(str(EXAMPLES / "federated_multiclass.py"), run_name="__main__")
    first, *_, last = names["accuracies"].values()
    assert last > max(0.93, first, names["alone"])
