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


@pytest.mark.slow
def test_the_optimisation_tutorial_takes_a_step(tmp_path, monkeypatch):
    pytest.importorskip("botorch")
    monkeypatch.setattr("sys.argv", ["tutorial", "--out", str(tmp_path), "--steps", "1"])
    with torch.random.fork_rng(devices=[]):
        names = runpy.run_path(str(EXAMPLES / "federated_optimisation.py"), run_name="__main__")
    assert [len(x.unique(dim=0)) for x, _ in names["together"]] == [16] * 4
    assert (tmp_path / "federated_optimisation.png").stat().st_size > 0
