import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from tests.tables.sites import NOISE, price, shop, shops
from torch_spahm import tables
from torch_spahm._column_moments import Moments
from torch_spahm.cli._fit import predict
from torch_spahm.errors import InputError
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate
from torch_spahm.tables._report import _verdict


@pytest.fixture(scope="module")
def report():
    return tables.fit(shops(), "price", max_inducing=12)


def test_the_fused_model_knows_what_no_site_does(report, tmp_path):
    report.model.save(tmp_path / "model")
    new = shop(9, rows=400).set_index(np.arange(400)[::-1])
    found = tables.FusedTable.load(tmp_path / "model").predict(new.iloc[:, ::-1])
    assert found.index.equals(new.index)
    assert np.sqrt(((found["prediction"] - price(new)) ** 2).mean()) < NOISE
    assert 0.88 < new["price"].between(found["lower"], found["upper"]).mean() < 0.995


def test_the_scores_are_those_of_the_held_out_rows(report):
    assert report.sites[["rows", "held_out"]].to_numpy().tolist() == [[48, 12], [48, 12], [5, 0]]
    held = pd.concat(
        frame[np.random.default_rng(0).permutation(len(frame)) < len(frame) // 15 * 3]
        for frame in shops().values()
    )
    errors = report.model.predict(held)["prediction"] - held["price"]
    assert report.scores["fused"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert report.scores["fused"] == pytest.approx(report.scores["pooled"], rel=0.2)
    assert report.scores["fused"] < report.scores["linear"]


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


def test_the_fine_layer_finds_ripples_and_is_saved(tmp_path):
    def rippled(frame):
        return frame.assign(price=frame["price"] + 1.5 * np.sin(15 * frame["size"]))

    frames = [rippled(shop(seed, rows=400)) for seed in range(2)]
    report = tables.fit(frames, "price", max_inducing=8, fine=True)
    assert max(report.scores[method] for method in ("local", "fused", "pooled")) < 0.8  # of 1.1
    report.model.save(tmp_path / "model")
    found = tables.FusedTable.load(tmp_path / "model").predict(new := rippled(shop(9, rows=400)))
    assert (found["prediction"] - new["price"]).std() < 0.8
    assert new["price"].between(found["lower"], found["upper"]).mean() > 0.88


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
    assert report.scores["fused"] > 0.85
    found = report.model.predict(pd.DataFrame({"size": [-1.7, 0, 1.7]}))
    assert found["prediction"].tolist() == ["low", "mid", "top"]
    np.testing.assert_allclose(found.filter(like="probability_").sum(axis=1), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "site", "target", "within"),
    [
        ("housing", "ocean_proximity", "median_house_value", {"rel": 0.03}),
        pytest.param(
            *("heart", "site", "num", {"abs": 0.02}),
            marks=pytest.mark.xfail(
                reason="The fused model is 2.2 points behind: see docs/table-results.md",
                raises=AssertionError,
                strict=True,
            ),
        ),
    ],
)
def test_real_sites_do_as_well_fused_as_pooled(real_data, file, site, target, within):
    scores = tables.fit(real_data / f"sites/{file}.csv.gz", target, site_column=site).scores
    assert scores["fused"] == pytest.approx(scores["pooled"], **within)
