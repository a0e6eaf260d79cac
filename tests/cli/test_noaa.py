import json
from pathlib import Path

import pytest

from tests.datasets.files import access_files, archive
from tests.datasets.server import serving
from torch_spahm.datasets import simulate_weather
from torch_spahm.experiments.noaa._settings import FINE_METHODS, METHODS
from torch_spahm.strategies import SPAHMStrategy

QUICK = ["--methods", "persistence,linear"]


@pytest.fixture(scope="module")
def weather():
    """Three distant states, under ids that pass for NOAA's."""
    frame = simulate_weather(stations=2, days=365).query("state in ['AK', 'FL', 'OH']")
    return frame.assign(station=frame["station"].str.replace("SIM", "700"))


@pytest.fixture
def table(weather, tmp_path):
    weather.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def results(folder="results/noaa"):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.mark.slow
def test_every_method(cli, table, monkeypatch):
    started, start = [], SPAHMStrategy.start

    def recording(strategy, *arguments, **options):
        started.append((strategy.aggregator.mode, strategy.aggregator.points is None))
        return start(strategy, *arguments, **options)

    monkeypatch.setattr(SPAHMStrategy, "start", recording)
    everything = ["--methods", "all", "--refinement-rounds", 2]
    status, out, _ = cli("noaa", "--data", table, "--rows", 120, *everything)
    assert status == 0
    assert "14.565" in out
    assert "imulated" not in out
    matched = [("paper", True), ("posterior", True), ("fine", True), ("exact", True)]
    assert started == [*matched, ("posterior", False), ("exact", False), ("exact", False)]

    methods = results()["methods"]
    assert list(methods) == list(METHODS)
    assert len({tuple(sorted(scores)) for scores in methods.values()}) == 1
    same_size = [name for name in METHODS if name.startswith(("spahm", "exact", "pooled"))]
    own_size = {"spahm", "spahm-nearby", *FINE_METHODS}
    assert len({methods[name]["num_inducing"] for name in same_size if name not in own_size}) == 1
    for name in same_size:
        assert methods[name]["rmse_usa"] < methods["local-50"]["rmse_usa"], name
    sent = [methods[name]["bytes_per_client"] for name in ("local-50", *same_size[:3])]
    assert 0 == sent[0] < 50 * 8 * 8 < sent[1] < sent[2] < sent[3]
    assert methods["spahm"]["rounds"] == methods["spahm-posterior"]["rounds"] == 1
    assert Path("results/noaa/map.png").stat().st_size > 10_000


def test_a_repetition_depends_on_its_seed_alone(cli, table):
    assert "±" in cli("noaa", "--data", table, *QUICK, "--repeats", 2, "--out", "both").out
    cli("noaa", "--data", table, *QUICK, "--seed", 1, "--out", "second")
    first, second = (run["methods"] for run in results("both")["repetitions"])
    assert first != second == results("second")["repetitions"][0]["methods"]


def test_no_lag_and_all_rows(cli, table):
    out = cli("noaa", "--data", table, *QUICK, "--no-lag", "--rows", "ALL").out
    assert "paper" not in out
    found = results()
    assert (found["settings"]["lag"], found["settings"]["rows"]) == (False, "all")
    assert found["methods"]["linear"]["rmse_usa"] > 2 * found["methods"]["persistence"]["rmse_usa"]


def test_downloaded_files_give_the_tables_result(cli, weather, table):
    with serving((200, archive(access_files(weather)), {})) as (url, asked):
        source = ["--download", "--base-url", url, "--years", "2022", "--cache", "cache"]
        assert cli("noaa", *source, *QUICK, "--out", "downloaded").status == 0
    assert asked == ["/2022.tar.gz"]
    cli("noaa", "--data", table, *QUICK)
    assert results("downloaded")["methods"] == results()["methods"]


@pytest.mark.parametrize("mistake", ["--stations absent.csv", "--decimal x", "--cache table.csv"])
def test_a_mistake_costs_no_download(cli, table, mistake):
    with serving((404, b"", {})) as (url, asked):
        source = ["--download", "--base-url", url, "--cache", "cache"]
        status, _, err = cli("noaa", *source, *mistake.split())
    assert (status, asked) == (1, [])
    assert mistake.split()[0].lstrip("-") in err


def test_dropped_rows_are_counted_in_one_line(cli, table):
    table.write_text(table.read_text() + "1,OH,2022-01-01,40,-83,200,9999.9\n")
    warning = cli("noaa", "--data", table, *QUICK).err.splitlines()[1]
    assert warning.startswith("Warning: ")
    assert warning.endswith("dropped 1 row(s) with no temperature.")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "--data PATH or --download"),
        ("--data absent.csv", "absent.csv: no such file"),
        ("--data table.csv --stations absent.csv", "absent.csv: No such file"),
        ("--data table.csv --methods spam", "got 'spam'"),
        ("--data table.csv --rows -5", "--rows"),
        ("--data table.csv --years 2018-2015", "--years"),
        ("--data table.csv --years 2021-2022", "no row from that year"),
        ("--data table.csv --date-order d/m", "dmy, mdy or ymd"),
        ("--data table.csv --out table.csv", "--out"),
    ],
)
def test_a_mistake_is_one_clear_line(cli, table, arguments, cause):
    status, out, err = cli("noaa", *arguments.split())
    (line,) = (line for line in err.splitlines() if not line.endswith(" ..."))
    assert (status, out) == (1, "")
    assert line.startswith("Error: ")
    assert cause in line


def test_the_demo_says_that_it_is_simulated(cli):
    status, out, _ = cli("demo", *QUICK)
    assert status == 0
    assert "RMSE in °F, simulated weather" in out
    assert "paper" not in out
    assert results("results/demo")["settings"]["simulated"] is True


@pytest.mark.slow
def test_the_whole_demo(cli):
    assert cli("demo").status == 0
    usa = {name: scores["rmse_usa"] for name, scores in results("results/demo")["methods"].items()}
    assert 1.5 * usa["spahm-fine"] < usa["spahm"] < usa["persistence"] < usa["local-50"]
    assert Path("results/demo/day.png").stat().st_size > 10_000


@pytest.mark.slow
def test_ray_gives_the_embedded_engines_figures(cli, table):
    pytest.importorskip("ray")
    for engine in ("embedded", "ray"):
        options = ["--rows", 120, "--methods", "spahm", "--engine", engine, "--out", engine]
        assert cli("noaa", "--data", table, *options).status == 0
    assert results("ray")["methods"]["spahm"] == pytest.approx(
        results("embedded")["methods"]["spahm"]
    )


@pytest.mark.slow
def test_spahm_reaches_the_papers_figures_on_noaas_data(cli, real_data):
    data = real_data / "gsod/us_daily_2022_2023.csv.gz"
    assert cli("noaa", "--data", data, "--methods", "persistence,local-50,spahm").status == 0
    persistence, local, spahm = results()["methods"].values()
    assert spahm["rmse_self"] <= 5.860
    assert spahm["rmse_usa"] < min(8.917, persistence["rmse_usa"], local["rmse_usa"])
    assert 100 < spahm["num_inducing"] < 1000
