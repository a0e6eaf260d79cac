import io
import subprocess
import sys

import pytest

import torch_spahm
from torch_spahm.cli import _app
from torch_spahm.cli._terminal import Column, print_scores, print_table
from torch_spahm.experiments._study import Summary


def test_help_and_version(cli):
    for arguments in ([], ["--help"], ["-h"]):
        status, out, _ = cli(*arguments)
        assert status == 0
        assert "demo" in out
    assert cli("--version") == (0, f"torch-spahm {torch_spahm.__version__}\n", "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("nooa", "nooa"), ("demo --repeats 0", "--repeats"), ("demo --sed 1", "--seed")],
)
def test_a_usage_mistake_is_one_line(cli, arguments, cause):
    status, out, err = cli(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # if GPyTorch is first imported here
def test_ctrl_c_ends_quietly(cli, monkeypatch):
    def interrupt(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch_spahm.datasets.simulate_weather", interrupt)
    status, _, err = cli("demo")
    assert (status, err) == (130, "Interrupted.\n")


def test_users_text_stays_text(cli, capsys):
    odd, shown = "[red]:smile:\x1b[2J\n", r"[red]:smile:\x1b[2J\n"
    assert f"{shown}: no such file" in cli("noaa", "--data", odd).err
    print_table(odd, ["name"], [[odd]])
    assert capsys.readouterr().out.count(shown) == 2


def test_tables_suit_an_ascii_terminal(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    summary = Summary({"é": {"error": 1.5, "error_std": 0.25}}, 2, [])
    print_scores("Scores", summary, [Column("error", "°F", ".2f")])
    assert b"1.50 +/- 0.25" in terminal.buffer.getvalue()


def test_help_needs_no_heavy_library():
    commands = [command.callback.__name__ for command in _app.registered_commands]
    calls = [[], ["--version"], ["--help"], *([command, "--help"] for command in commands)]
    code = f"""
import contextlib, sys
from torch_spahm.cli import main
for arguments in {calls}:
    with contextlib.suppress(SystemExit):
        main(arguments)
print(*sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], encoding="utf-8")
    assert printed.count("Usage:") == len(calls) - 1
    heavy = {"flwr", "gpytorch", "matplotlib", "numpy", "pandas", "torch"}
    assert not heavy & set(printed.splitlines()[-1].split())
