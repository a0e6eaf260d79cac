import importlib
import tomllib
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from torch_spahm.nn import FusedNetwork
from torch_spahm.strategies import simulate

APP = Path(__file__).parents[2] / "strategies" / "network"


def test_the_app_fuses_two_halves_of_the_digits(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(APP)
    config = tomllib.loads((APP / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    config |= {"output": str(tmp_path / "fused"), "training-rounds": 1, "epochs": 10}
    server, client = (importlib.import_module(f"network.{n}_app").app for n in ("server", "client"))
    simulate(server, client, 2, run_config=config)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    predicted = FusedNetwork.load(tmp_path / "fused").model(x[4::5].float() / 16).argmax(1)
    assert (predicted == y[4::5]).float().mean() > 0.9
