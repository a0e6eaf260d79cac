import runpy
from pathlib import Path

import numpy as np


def test_two_views_of_a_scene_agree_and_two_scenes_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["tutorial", "--out", str(tmp_path)])
    script = Path(__file__).parents[2] / "examples" / "federated_segments.py"
    kinds = runpy.run_path(str(script), run_name="__main__")["kinds"]
    # These are the pixels that both crops hold, with the mirror undone.
    coffee = kinds[0][40:, 120:] == kinds[1][:320, ::-1][:, :360]
    astronaut = kinds[2][:, 40:] == kinds[3][:400, ::-1][:, :400]
    assert min(coffee.mean(), astronaut.mean()) > 0.6
    assert np.isin(kinds[0], kinds[2]).mean() < 0.05
    assert (tmp_path / "federated_segments.png").stat().st_size > 0
