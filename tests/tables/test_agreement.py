import numpy as np
import pandas as pd
import pytest

from tests.tables.sites import shop
from torch_spahm import run_rounds
from torch_spahm.datasets import read_rows
from torch_spahm.datasets._table import Spelling
from torch_spahm.errors import InputError
from torch_spahm.tables import TableAggregator, TableClient
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._holdout import held_out
from torch_spahm.tables._records import unpack
from torch_spahm.tables._scores import FINDINGS, Findings
from torch_spahm.tables._site import Site
from torch_spahm.tables._sources import read_sites
from torch_spahm.tables._times import days as read_days

pytestmark = pytest.mark.filterwarnings("error")


def open_sites(frames, target="price", holdout=0, **options):
    settings = TableAggregator(target, holdout=holdout, **options).settings
    tables = read_sites(frames, None, settings, Spelling(), [])
    return [Site(name, table, settings) for name, table in tables.items()]


class Surveying(TableAggregator):
    def _steps(self, state):
        return super()._steps(state)[:2]


def agreed(frames, target="price", **options):
    sites = open_sites(frames, target, **options)
    server = Surveying(target, **{"holdout": 0, **options})
    result = run_rounds(server, [TableClient(site, site.name) for site in sites])
    encoding, notes = unpack(result, ENCODING, Encoding), unpack(result, FINDINGS, Findings).notes
    x, y = map(np.concatenate, zip(*(site.rows(encoding)[0] for site in sites), strict=True))
    return encoding, " ".join(notes), x, y


def test_summaries_give_the_scaling_of_the_pooled_rows():
    first, second = shop(0, high=0), shop(1, low=0)
    shouted = second.rename(columns=str.upper).iloc[:, ::-1]
    encoding, notes, x, y = agreed([first, shouted.assign(COLOUR=shouted["COLOUR"].str.upper())])
    pooled = pd.concat([first, second])
    assert (encoding.task, encoding.names, notes) == ("regression", ["colour", "size"], "")
    assert (x[:, 1] == (pooled["colour"] == "red")).all()
    for found, column in ((x[:, 2], pooled["size"]), (y, pooled["price"])):
        np.testing.assert_allclose(found, (column - column.mean()) / column.std(ddof=0))


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y"),
        lambda frame, path: frame.to_csv(path, index=False, na_rep="N/A", encoding="utf-16"),
        lambda frame, path: frame.to_parquet(path),
        lambda frame, path: frame.to_excel(path, startrow=2, startcol=1, index=False),
    ],
    ids=["european", "utf-16", "parquet", "excel"],
)
def test_every_format_gives_what_the_frame_gives(save, tmp_path):
    days = pd.date_range("2021-01-01", periods=60, freq="9D")
    frames = [shop(seed).assign(sold=days) for seed in range(2)]
    frames[0].loc[:4, "size"] = np.nan
    for name, frame in zip("ab", frames, strict=True):
        save(frame, tmp_path / f"{name}.xlsx")  # the content decides, and not the suffix
    encoding, _, x, y = agreed(sorted(tmp_path.iterdir()))
    expected = agreed(frames)
    assert [column.kind for column in encoding.features] == ["category", "number", "date"]
    np.testing.assert_allclose(x, expected[2], atol=1e-9)
    np.testing.assert_allclose(y, expected[3], atol=1e-9)


@pytest.mark.parametrize(("step", "cycles"), [("D", [7]), ("W", [365]), ("MS", [365]), ("YS", [])])
def test_times_get_no_cycle_that_is_shorter_than_their_step(step, cycles):
    days = pd.date_range("1961-01-01 09:00", periods=60, freq=step)
    encoding = agreed([shop(seed).assign(sold=days) for seed in range(2)])[0]
    assert [*map(int, encoding.features[-1].periods)] == cycles


def test_what_is_dropped_or_filled_is_said_and_rare_text_stays_home():
    first = shop(0).assign(id=range(60), buyer=[f"Name {i}" for i in range(60)], vat=20)
    first.loc[:1, "price"] = np.nan
    frames = {"a": first, "b": shop(1).drop(columns="size")}
    encoding, notes, x, _ = agreed(frames)
    assert encoding.names == ["colour", "size"]
    assert x[58:, 2:].tolist() == [[0, 1]] * 60
    for said in (
        "Dropped 2 row(s) with no 'price'",
        "'id': it numbers the rows",
        "'buyer': its text seldom repeats",
        "'vat': it has one value",
        "Filled 60 training cell(s) of 'size' with the mean. It is absent at 'b'.",
    ):
        assert said in notes
    asked = TableAggregator("price").request("columns", {})
    assert b"Name" not in bytes(TableClient(first).reply("columns", asked)["columns"].tolist())


def test_skewed_amounts_become_logarithms():
    amounts = np.exp(np.random.default_rng(0).normal(5, 2, 60)).round(2)
    frames = [shop(0).assign(cost=[f"${each:,.2f}" for each in amounts])] * 2
    logs = np.log(np.tile(amounts, 2))
    np.testing.assert_allclose(agreed(frames)[2][:, 2], (logs - logs.mean()) / logs.std())


@pytest.mark.parametrize(
    ("first", "second", "options", "classes"),
    [
        (["no", "yes"], ["Yes", "yes", "maybe"], {}, ["maybe", "no", "yes"]),
        ([0, 10], [2.0, np.nan], {}, ["0", "2", "10"]),
        ([True, False], [True], {}, ["False", "True"]),
        ([True, False], [0, 1], {}, ["0", "1"]),
        ([0, 10], [2], {"task": "regression"}, []),
        (range(20), [2], {}, []),
    ],
)
def test_the_target_decides_the_task(first, second, options, classes):
    frames = [shop(0).assign(price=np.resize(list(own), 60)) for own in (first, second)]
    assert agreed(frames, **options)[0].target.levels == classes


def test_rows_are_held_out_by_time_and_by_group():
    days = pd.date_range("2021-01-13", periods=30).repeat(2).strftime("%d/%m/%Y")
    frame = shop(0).assign(day=days, buyer=np.arange(60) % 20).sample(frac=1, random_state=0)
    site = open_sites([frame, frame], holdout=0.2, time_column="day")[0]
    assert sorted(frame.index[held_out(site.table, site.settings, site.policy)]) == list(
        range(48, 60)
    )
    sites = open_sites([frame, frame[::-1]], holdout=0.3, group_column="buyer")
    first, second = (held_out(site.table, site.settings, site.policy) for site in sites)
    assert first.tolist() == second[::-1].tolist()
    assert 0 < first.sum() == 3 * frame["buyer"][first].nunique() < 60
    assert "buyer" not in sites[0].summaries[0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target": "prize"}, "site 0 has no column 'prize'. Did you mean 'price'"),
        ({}, {"features": ["sise"]}, "no column 'sise'"),
        ({}, {"ignore": ["sise"]}, "no column 'sise'. Did you mean 'size'"),
        ({}, {"features": ["price"]}, "cannot also be a feature"),
        ({}, {"ignore": ["size", "colour"]}, "Expected a column to learn from"),
        ({"price": 1}, {}, "from 2 to 30 classes; got 1"),
        ({"price": [f"n{i}" for i in range(60)]}, {}, "classes; got more"),
        ({}, {"target": "colour", "task": "regression"}, "expected numbers .* got text"),
        ({"day": "01/02/2021"}, {}, "site 0: dates such as .*--date-order"),
        ({}, {"time_column": "colour"}, "a date or a number in every row of 'colour'"),
    ],
)
def test_a_mistake_is_named(change, options, message):
    with pytest.raises(InputError, match=message):
        agreed([shop(0).assign(**change)] * 2, **options)


def test_a_spreadsheets_furniture_is_not_data(tmp_path):
    path = tmp_path / "sales.csv"
    path.write_text("Sales\n\nitem,cost\na,$2.50\nitem,cost\nb,($1.25)\nTotal,$1.25\n")
    with pytest.warns(UserWarning, match="of totals, the last 'Total'"):
        assert read_rows(path, "Cost").tolist() == [[2.5], [-1.25]]


def test_one_sites_spelling_is_not_forced_on_another(tmp_path):
    days = pd.date_range("2021-01-01", periods=60, freq="9D")
    frame = shop(0).assign(sold=days, weight=1.111 + np.arange(60) // 30)
    frame[["size", "price"]] = frame[["size", "price"]].round(3)
    paths = [tmp_path / name for name in ("a.csv", "b.csv", "c.xlsx")]
    frame.to_csv(paths[0], sep=";", decimal=",", date_format="%d/%m/%Y")
    frame.to_csv(paths[1], date_format="%m/%d/%Y", columns=frame.columns.drop("weight"))
    frame.to_excel(paths[2])
    settings = TableAggregator("price").settings
    for table in read_sites(paths, None, settings, Spelling("dmy", ","), []).values():
        for name in {"size", "price", "weight"}.intersection(table.cells):
            np.testing.assert_allclose(table.numbers(name), frame[name])
        assert (np.diff(read_days(table, "sold")) == 9).all()


def test_a_site_may_be_called_na():
    frame = shop(0).assign(region=["NA", "EU", None] * 20)
    settings, notes = TableAggregator("price").settings, []
    assert list(read_sites(frame, "region", settings, Spelling(), notes)) == ["EU", "NA"]
    assert notes == ["Dropped 20 row(s) with no 'region'."]


def test_numbers_with_words_for_blanks_stay_numbers_and_a_few_codes_do_not():
    frame = shop(0).astype({"size": object}).assign(rooms=["1", "2", "3+"] * 20)
    frame.loc[::4, "size"] = "not measured"
    encoding, notes, _, _ = agreed([frame, frame])
    assert [column.kind for column in encoding.features] == ["category", "category", "number"]
    assert "30 training cell(s) of 'size', 30 of them other text" in notes


@pytest.mark.parametrize("column", ["size", "price"])
def test_a_site_in_other_units_is_pointed_out(column):
    frames = {"m": shop(0), "cm": shop(0).assign(**{column: 100 * shop(0)[column]})}
    assert f"{column!r} is about 100 times as large at 'cm' as at 'm'" in agreed(frames)[1]


@pytest.mark.parametrize(
    "spell",
    [
        "{:,.2f}".format,
        "${:,.2f}".format,
        lambda value: f"{value:,.2f}".translate(str.maketrans(",.", ".,")),
        lambda value: f"{abs(value):,.2f}".replace(",", " ") + "-" * (value < 0),
    ],
    ids=["commas", "dollars", "points", "last minus"],
)
def test_amounts_with_thousands_marks_are_numbers_and_not_dates(spell):
    frame = (1e4 * shop(0)[["size", "price"]]).round(2)
    for found, expected in zip(
        agreed([frame.map(spell)] * 2)[2:], agreed([frame] * 2)[2:], strict=True
    ):
        np.testing.assert_allclose(found, expected)
