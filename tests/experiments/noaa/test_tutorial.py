import runpy
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[3] / "examples/noaa_step_by_step.py"


@pytest.mark.slow
def test_the_tutorial_shows_fusion_helping_abroad(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [TUTORIAL.name, "--out", str(tmp_path)])
    abroad = runpy.run_path(str(TUTORIAL), run_name="__main__")["abroad"].mean()
    assert abroad["fused"] < min(abroad["local"], abroad["persistence"])
    assert capsys.readouterr().out.startswith("Simulated weather")
    assert (tmp_path / "noaa_step_by_step.png").exists()
