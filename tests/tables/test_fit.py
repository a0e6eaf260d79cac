import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score, log_loss, roc_auc_score

from tests.tables.sites import NOISE, price, shop, shops
from torch_spahm import run_rounds, tables
from torch_spahm._column_moments import Moments
from torch_spahm.cli._fit import predict
from torch_spahm.errors import InputError
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate
from torch_spahm.tables._encoding import Column, Encoding
from torch_spahm.tables._metrics import score
from torch_spahm.tables._report import _margin, _verdict
from torch_spahm.tables._site import _clustered

pytestmark = pytest.mark.filterwarnings("ignore:.*no site is named")


@pytest.fixture(scope="module")
def report():
    return tables.fit(shops(), "price", max_inducing=12)


def rmse(found, truth):
    return np.sqrt(((found["prediction"] - truth) ** 2).mean())


def chain(seed, rows, levels):
    frames = [shop(seed + j, rows).assign(shop=f"S{j}") for j in range(len(levels))]
    return pd.concat(
        [own.assign(price=own["price"] + at) for own, at in zip(frames, levels, strict=True)]
    )


def test_the_fused_model_knows_what_no_site_does(report, tmp_path):
    report.model.save(tmp_path / "model")
    new = shop(9, rows=400).set_index(np.arange(400)[::-1])
    found = tables.FusedTable.load(tmp_path / "model").predict(new.iloc[:, ::-1], site="east")
    assert found.index.equals(new.index)
    assert rmse(found, price(new)) < NOISE
    assert 0.88 < new["price"].between(found["lower"], found["upper"]).mean() < 0.995


def test_the_report_compares_the_methods_and_shows_the_inputs(report):
    assert report.sites[["rows", "held_out"]].to_numpy().tolist() == [[48, 12], [48, 12], [5, 0]]
    assert report.scores["fused"] == pytest.approx(report.scores["pooled"], rel=1e-3)
    assert 0.7 * NOISE < report.scores["personal"] < 1.4 * NOISE < report.scores["linear"]
    assert report.gain[0] == pytest.approx(report.scores["local"] - report.scores["personal"])
    red = report.inputs.set_index("change").loc["blue to red"]
    assert 1.6 < red["lower"] < 2 < red["upper"] < 2.4
    assert len(report.plot().axes) == len(report.plot_inputs().axes) == 2


def test_each_site_gets_its_own_level_and_a_new_one_a_wider_interval(tmp_path):
    levels = np.random.default_rng(0).normal(0, 8, 30)
    old = pd.concat([chain(0, 30, levels[:6]), shop(7, 2).assign(shop="few")])
    report = tables.fit(old, "price", site_column="shop", max_inducing=4, holdout=0)
    report.save(tmp_path)
    new = chain(50, 20, levels)
    known, others = new[: 6 * 20], new[6 * 20 :]
    for path in (tmp_path, tmp_path / "model.safetensors"):
        found = tables.FusedTable.load(path).predict(known)
        assert rmse(found, known["price"]) < 1.4 * NOISE
        assert (found["upper"] - found["lower"]).mean() < 6 * NOISE
    with pytest.warns(UserWarning, match="has not seen 'S6'"):
        found = report.model.predict(others)
    assert others["price"].between(found["lower"], found["upper"]).mean() > 0.6
    assert "takes 'few' for new sites" in report.notes[-1]
    assert "Withheld this site's effects" in report.records["few"]
    assert (tmp_path / "sites/few.safetensors").exists()


def test_the_saved_model_has_seen_the_held_out_rows():
    frames = [shop(seed, 100).sort_values("size") for seed in range(2)]
    report = tables.fit(frames, "price", time_column="size", holdout=0.3)
    late = frames[0][70:]
    assert (
        rmse(report.model.predict(late, site="site 0"), late["price"]) < report.scores["fused"] / 2
    )


@pytest.mark.parametrize("has_classes", [False, True])
def test_patients_are_not_learned_by_heart(has_classes):
    random, who = np.random.default_rng(0), np.arange(300).repeat(8)
    frame = pd.DataFrame(random.normal(size=(300, 4))[who], columns=[*"abcy"])
    frame["y"] += frame["a"] + 0.3 * random.normal(size=len(who))
    frame = frame.assign(who=who, ward=who % 3, y=frame["y"] > 0 if has_classes else frame["y"])
    report = tables.fit(frame[:800], "y", site_column="ward", group_column="who", max_inducing=30)
    found = report.personal.predict(new := frame[800:])
    if has_classes:
        assert log_loss(new["y"], found.iloc[:, -1]) < 0.6
    else:
        assert rmse(found, new["y"]) < 1.2
        assert 0.9 < new["y"].between(found["lower"], found["upper"]).mean() < 0.99


def test_a_persons_rows_count_once_in_the_gains_margin():
    gains = np.random.default_rng(0).normal(size=20)
    repeated = _clustered(gains.repeat(8), np.arange(20).repeat(8))
    assert _margin(repeated) == pytest.approx(_margin(Moments.of(gains)), rel=0.07)


def test_a_sites_intervals_allow_for_its_drift(tmp_path):
    walks = np.random.default_rng(0).normal(size=(8, 150)).cumsum(1)
    site, day = np.indices(walks.shape).reshape(2, -1)
    frame = pd.DataFrame({"site": site, "day": day, "y": walks.ravel()})
    tables.fit(frame[day < 125], "y", site_column="site", time_column="day").save(tmp_path)
    found = tables.FusedTable.load(tmp_path).predict(new := frame[day >= 125])
    assert new["y"].between(found["lower"], found["upper"]).mean() > 0.65


def test_counts_get_intervals_that_widen_and_stop_at_zero():
    random = np.random.default_rng(0)
    x = random.normal(size=900)
    frame = pd.DataFrame({"ward": x.argsort() % 3, "x": x, "days": random.poisson(np.exp(1 + x))})
    model = tables.fit(frame[:450], "days", site_column="ward", max_inducing=4, holdout=0).model
    found = model.predict(new := frame[450:].sort_values("x"))
    assert found["lower"].min() == 0
    assert 0.9 < new["days"].between(found["lower"], found["upper"]).mean() < 0.995
    assert np.diff(found[["lower", "upper"]].iloc[[20, -20]]).ravel() @ [2, -1] < 0


def test_a_sites_own_file_has_its_ripples_and_the_model_has_no_row(tmp_path):
    def rippled(frame):
        return frame.assign(price=frame["price"] + 1.5 * np.sin(25 * frame["size"]))

    frames = {"a": rippled(shop(0, 400)), "b": shop(1, 100)}
    clients = [tables.TableClient(own, k, out=tmp_path / k) for k, own in frames.items()]
    result = run_rounds(tables.TableAggregator("price", max_inducing=4, holdout=0), clients)
    new, shared = rippled(shop(9, 300)), tables.FusedTable.from_arrays(result)
    own = tables.FusedTable.load(tmp_path / "a")
    assert rmse(own.predict(new), new["price"]) < 0.6 * rmse(
        shared.predict(new, site="a"), new["price"]
    )
    assert not any(400 in value.shape for value in shared.to_arrays().values())


def test_a_site_that_is_left_out_is_named_and_namesakes_both_count():
    frames = [shop(0), shop(1), shop(2).rename(columns={"price": "cost"})]
    app = client_app(lambda c, _: tables.TableClient(frames[c.node_config["partition-id"]]))
    server = SPAHMStrategy(aggregator=tables.TableAggregator("price", max_inducing=4))
    report = tables.Report.from_arrays(simulate(server, app, 3).arrays)
    assert report.sites["rows"].tolist() == [96]
    assert "failed or stopped answering" in str(report)
    assert "cannot be told apart" in str(report)


def test_the_metrics_of_classes_are_scikit_learns():
    random = np.random.default_rng(0)
    chance = random.random(4000).round(2).clip(0.01, 0.99)
    y, encoding = (
        1.0 * (random.random(4000) < chance),
        Encoding("classification", [], Column("y", "category", levels=["a", "b"])),
    )
    found = score(np.column_stack([1 - chance, chance]), y, encoding).metrics(encoding)
    assert found["log_loss"] == pytest.approx(log_loss(y, chance))
    assert found["auc"] == pytest.approx(roc_auc_score(y, chance))
    low = score(np.column_stack([1 - chance / 2, chance / 2]), y, encoding).metrics(encoding)
    assert found["calibration_error"] < 0.02
    assert low["calibration_error"] == pytest.approx(0.25, abs=0.02)


def test_a_checkpoint_of_version_2_resumes(tmp_path):
    stored = Path(__file__).parents[1] / "stored/checkpoints-v2/table.safetensors"
    shutil.copy(stored, tmp_path / "checkpoint.safetensors")
    frames, server = list(shops().values()), tables.TableAggregator("price", max_inducing=6)
    app = client_app(lambda c, _: tables.TableClient(frames[c.node_config["partition-id"]]))
    result = simulate(SPAHMStrategy(aggregator=server, checkpoint_dir=tmp_path), app, 3)
    assert min(result.train_metrics_clientapp) == 4
    assert tables.Report.from_arrays(result.arrays).scores["fused"] < 2 * NOISE


def test_predicting_says_what_is_missing(report):
    with pytest.raises(InputError, match="has no column 'size'"):
        report.model.predict(shop(0).drop(columns="size"))
    with pytest.warns(UserWarning, match="missing: 60 of 'colour'"):
        assert report.model.predict(shop(0).assign(colour="green")).notna().all(axis=None)


def test_predicting_in_other_units_draws_a_warning(report):
    with pytest.warns(UserWarning, match="most values of 'size' lie far"):
        report.model.predict(shop(0, low=-300, high=300))


def test_kept_columns_are_copied_as_they_are(report, tmp_path):
    report.model.save(tmp_path / "model")
    kept = {"id": [2**60 + 1, 2**60 + 2], "country": ["NA", "-"]}
    shop(0, rows=2).assign(**kept).to_parquet(tmp_path / "new")
    predict(tmp_path / "model", tmp_path / "new", keep="id,country", out=tmp_path / "out")
    found = pd.read_csv(tmp_path / "out", keep_default_na=False)
    assert found[["id", "country"]].to_dict("list") == kept | {"country": ["NA", "'-"]}


def test_without_a_target_rows_are_clustered():
    centres, random = np.array([[0, 0], [9e3, 0.5], [0, 1]]), np.random.default_rng(0)
    truth = [np.repeat(held, 40) for held in ([0, 1], [1, 2], [2, 0])]
    frames = [pd.DataFrame(random.normal(centres[own], [500, 0.04])) for own in truth]
    frames[0].iloc[::8, 0] = np.nan
    model = tables.fit(frames).model
    assert model.counts.tolist() == [2, 2, 2]
    with pytest.warns(UserWarning, match="10 of '0'"):
        found = model.predict(pd.concat(frames))
    assert adjusted_rand_score(np.concatenate(truth), found["prediction"]) == 1


@pytest.mark.parametrize(
    ("gain", "said"), [(1, "helped."), (0.1, "did not clearly help"), (-1, "did not help")]
)
def test_the_verdict_allows_for_chance(gain, said):
    assert _verdict(Moments(100, gain, 1.0), 1, 1, 100).startswith(f"Federating {said}")


@pytest.mark.slow
def test_a_class_that_a_site_lacks_is_predicted_and_a_whole_site_can_be_held_out():
    frame = pd.concat(shop(j, low=j % 2 - 2, high=j % 2 + 1).assign(site=j) for j in range(4))
    frame["band"] = pd.cut(frame["size"], [-3, -1, 1, 3], labels=["low", "mid", "top"])
    options = {"site_column": "site", "group_column": "site", "holdout": 0.4, "max_inducing": 8}
    report = tables.fit(frame, "band", features=["size"], **options)
    assert (report.sites["rows"] == 0).any()
    assert "local" not in report.scores
    assert report.metrics.loc["fused", "accuracy"] > 0.85
    found = report.model.predict(pd.DataFrame({"size": [-1.7, 0, 1.7]}))
    assert found["prediction"].tolist() == ["low", "mid", "top"]
    np.testing.assert_allclose(found.filter(like="probability_").sum(axis=1), 1)


@pytest.mark.slow
def test_the_hospitals_do_as_well_fused_as_pooled_and_better_than_alone(real_data):
    scores = tables.fit(real_data / "sites/heart.csv.gz", "num", site_column="site").scores
    assert scores["fused"] == pytest.approx(scores["pooled"], rel=0.005)
    assert scores["personal"] < scores["local"]
