import runpy
from pathlib import Path


def test_the_tutorial_runs_and_fusing_helps(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["tutorial", "--out", str(tmp_path)])
    script = Path(__file__).parents[2] / "examples" / "federated_networks.py"
    found = runpy.run_path(str(script), run_name="__main__")["accuracies"]
    assert found["Best client"] < found["One round"] < found["With sums"]
    assert found["With sums"] > 0.9
    assert (tmp_path / "federated_networks.png").stat().st_size > 0
