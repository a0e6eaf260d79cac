import runpy
from pathlib import Path

TUTORIAL = Path(__file__).parents[2] / "examples/new_family.py"


def test_the_tutorials_families_find_the_machines(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["new_family.py", "--out", str(tmp_path)])
    agreement = runpy.run_path(str(TUTORIAL), run_name="__main__")["agreement"]
    assert min(agreement["Variances"], agreement["LogNormalVariances"]) > 0.95
    assert (tmp_path / "new_family.png").exists()
