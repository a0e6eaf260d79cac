import json
import math

import numpy as np
import pytest
from rich.progress import Progress

from torch_spahm.errors import InputError
from torch_spahm.experiments._study import Repetition, choose_methods, run_study
from torch_spahm.plots import Figure


def run(run_once, out, repeats=3):
    options = {"seed": 5, "repeats": repeats, "out": out, "progress": Progress(disable=True)}
    return run_study("toy", run_once, {"size": np.int64(2)}, **options)


def stored(out):
    return json.loads((out / "results.json").read_text())


def test_results_hold_the_settings_the_summary_and_each_repetition(tmp_path):
    def run_once(seed):
        return Repetition({"a": {"error": 2 * seed}}, {"note": seed}, {"plot.png": Figure})

    summary = run(run_once, tmp_path)
    assert stored(tmp_path) == {
        "format": "torch-spahm/results",
        "version": 1,
        "study": "toy",
        "settings": {"size": 2, "seed": 5, "repeats": 3},
        "methods": {"a": {"error": 12, "error_std": 2}},
        "repetitions": [
            {"seed": seed, "methods": {"a": {"error": 2 * seed}}, "note": seed}
            for seed in (5, 6, 7)
        ],
    }
    assert sorted(summary.files) == sorted(tmp_path.iterdir())
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_study_keeps_its_finished_repetitions(tmp_path):
    def run_once(seed):
        if seed == 7:
            raise KeyboardInterrupt
        return Repetition({"a": {"error": seed}})

    with pytest.raises(KeyboardInterrupt):
        run(run_once, tmp_path)
    assert stored(tmp_path)["methods"]["a"]["error"] == 5.5


def test_an_interrupted_plot_leaves_no_file(tmp_path):
    class Interrupted(Figure):
        def savefig(self, path):
            path.write_bytes(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(lambda _: Repetition({}, plots={"plot.png": Interrupted}), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_a_score_that_is_not_finite_is_stored_as_null(tmp_path):
    run(lambda seed: Repetition({"a": {"error": math.inf if seed == 6 else 1}}), tmp_path)
    assert stored(tmp_path)["methods"] == {"a": {"error": None, "error_std": None}}


def test_a_bad_folder_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--out"):
        run(pytest.fail, tmp_path / "file")


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [(None, "b"), ("C, a,a", "ac"), ("default,c", "bc"), ("all", "abc")],
)
def test_choosing_methods(asked, chosen):
    assert choose_methods(asked, list("abc"), ["b"]) == list(chosen)


@pytest.mark.parametrize("asked", ["a,d", ""])
def test_an_unknown_method_is_refused_with_the_known_ones(asked):
    with pytest.raises(InputError, match="a, b, c"):
        choose_methods(asked, list("abc"), ["b"])
