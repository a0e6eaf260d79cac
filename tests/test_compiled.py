import runpy

import numba
import pytest

LOOP = """
from torch_spahm._compiled import compiled

@compiled()
def double(value):
    return 2 * value
"""


@pytest.mark.parametrize("writable", [True, False])
def test_a_loop_runs_and_is_cached_only_where_it_can_be(writable, tmp_path, monkeypatch):
    source = tmp_path / "loop.py"
    source.write_text(LOOP)
    # Root ignores permissions, so a plain file stands wherever a cache folder would be made.
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(source / "home"))
    if not writable:
        (tmp_path / "__pycache__").touch()
    assert runpy.run_path(str(source), run_name=__name__)["double"](21) == 42
    assert any(tmp_path.rglob("*.nbi")) == writable
