import json
from pathlib import Path

import pytest

from torch_spahm.experiments.simulation import _study, _trial


def methods():
    return json.loads(Path("results/simulate/results.json").read_text())["methods"]


def test_one_point(cli):
    status, out, _ = cli("simulate", "--noise", 4, "--clients", 8)
    spahm, true, *baselines = methods().values()
    assert status == 0
    assert list(methods()) == ["spahm", "spahm-true", "kmeans-pooled", "kmeans-matching"]
    assert spahm["hausdorff"] < min(baseline["hausdorff"] for baseline in baselines)
    assert spahm["hausdorff"] == pytest.approx(true["hausdorff"], rel=0.01)
    learned = [spahm[name] for name in ("noise_sd", "prior_sd", "mean")]
    assert learned == pytest.approx([4, 50**0.5, 2], abs=0.3)
    assert f"{spahm['hausdorff']:.3f}" in out
    assert "is above" not in out


def test_sweeps_draw_both_figures_and_report_every_loss(cli, monkeypatch):
    def scores(federation, seed):
        ours = 3 + seed if len(federation.points) == 2 else 1
        distances = {"spahm": ours, "kmeans-pooled": 9, "kmeans-matching": 2}
        return {method: {"hausdorff": value} for method, value in distances.items()}

    monkeypatch.setattr(_trial, "score_methods", scores)
    monkeypatch.setattr(_trial, "POINTS_PER_CLIENT", 50)
    monkeypatch.setattr(_study, "_NOISES", (1.0, 2.0))
    monkeypatch.setattr(_study, "_CLIENTS", (2, 20))
    _, out, _ = cli("simulate", "--repeats", 2)
    assert [line for line in out.splitlines() if "is above" in line] == [
        "At noise 1 with 2 clients, spahm is above kmeans-matching by 1.5."
    ]
    assert methods()["spahm"]["hausdorff@noise=1,clients=2"] == 3.5
    assert methods()["spahm"]["hausdorff"] == pytest.approx(5.5 / 3)
    assert len(list(Path("results/simulate").glob("simulation-*.png"))) == 2


@pytest.mark.parametrize("arguments", ["--noise -1", "--noise nan", "--clients 0"])
def test_a_bad_point_is_refused(cli, arguments):
    status, _, err = cli("simulate", *arguments.split())
    assert status
    assert arguments.split()[0] in err
