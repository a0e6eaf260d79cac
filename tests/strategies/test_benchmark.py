import runpy
import sys
from pathlib import Path

import pytest


def test_the_federation_benchmark_runs(monkeypatch, capsys):
    pytest.importorskip("resource", reason="the benchmark reads peak memory as POSIX gives it")
    options = "--clients 12 --rounds 2 --global-atoms 7 --local-atoms 4 --checkpoint"
    monkeypatch.setattr(sys, "argv", ["federation.py", *options.split()])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/federation.py"), run_name="__main__")
    rows = [line.replace("│", " ").split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["1", "7"] in rows
    assert ["2", "7"] in rows
