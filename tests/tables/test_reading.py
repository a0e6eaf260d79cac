"""Tables as people have them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.tables.sites import shop
from tests.tables.test_agreement import agreed
from torch_spahm.datasets import read_rows
from torch_spahm.datasets._frames import load_table
from torch_spahm.datasets._names import resolve
from torch_spahm.datasets._table import Spelling
from torch_spahm.errors import InputError
from torch_spahm.tables import TableAggregator
from torch_spahm.tables._sources import open_table, read_sites
from torch_spahm.tables._times import days, looks_like_dates

pytestmark = pytest.mark.filterwarnings("error")

JAN_1 = 19723  # of 2024, in days since 1970


def opened(source, notes=None, sheet=None, **options):
    settings = TableAggregator("price", **options).settings
    return open_table(source, "t", Spelling(sheet=sheet), settings, [] if notes is None else notes)


def forms(frame, folder):
    frame.to_csv(folder / "csv", index=False)
    frame.to_parquet(folder / "parquet")
    return [load_table(own, "t", Spelling(), [*frame], ()) for own in (frame, *folder.iterdir())]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["06:00", "18:00:00", "6:00 PM", "12:00 am"], [0.25, 0.75, 0.75, 0]),
        (["36:00:00", "1 day, 12:00:00", "PT6H", "1h 30m", "2d"], [1.5, 1.5, 0.25, 1 / 16, 2]),
        (pd.to_timedelta([36, -6], unit="h"), [1.5, -0.25]),
        (["2024-02", "02/2024", "Feb 2024", "2024M02", "February 2024"], [JAN_1 + 31] * 5),
        (["2024Q2", "Q2 2024", "2024-Q1"], [JAN_1 + 91, JAN_1 + 91, JAN_1]),
        (pd.period_range("2024Q1", periods=2, freq="Q"), [JAN_1, JAN_1 + 91]),
        ([20240101, 20240131], [JAN_1, JAN_1 + 30]),
        ([202401, 202402], [JAN_1, JAN_1 + 31]),
        ([45292, 45293.5], [JAN_1, JAN_1 + 1.5]),
        (["2024-01-01T09:00+09:00", "2023-12-31 18:30 -0530", "2024-01-01T00:00Z"], [JAN_1] * 3),
        (pd.to_datetime(["2024-01-01 09:00"] * 2).tz_localize("Asia/Tokyo"), [JAN_1] * 2),
    ],
)
def test_times_are_the_same_in_every_form(cells, expected, tmp_path):
    for table in forms(pd.DataFrame({"date": cells, "other": 1}), tmp_path):
        assert looks_like_dates(table, "date")
        np.testing.assert_allclose(days(table, "date"), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("cells", [[45292, 45293], [20240131, 20241399], ["3 kg", "4 kg"]])
def test_other_columns_are_not_times(cells):
    table = load_table(pd.DataFrame({"cost": cells}), "t", Spelling(), (), ())
    assert not looks_like_dates(table, "cost")


@pytest.mark.parametrize("name", ["Pay per month", "steps/day", "day_sales", "Visit day"])
def test_an_amount_a_day_is_not_a_serial_date(name):
    table = load_table(pd.DataFrame({name: [45292, 45293]}), "t", Spelling(), (), ())
    assert looks_like_dates(table, name) == (name == "Visit day")


def test_a_sign_tells_two_names_apart():
    assert not resolve(["Cells %", "CD4+", "Cost ($)"], ["Cells #", "Cells", "CD4-", "Cost (€)"])
    assert [*resolve(["cells%", "cost"], ["Cells #", "Cells (%)", "Cost $"]).values()] == [
        "Cells (%)",
        "Cost $",
    ]


@pytest.mark.parametrize("label", ["Total 2024", "Summe", "", "合計"])
@pytest.mark.parametrize("place", ["end", "footnote", "top"])
def test_a_total_is_known_by_its_arithmetic(label, place, tmp_path):
    frame = shop(0, 20)[["colour", "size", "price"]]
    head, *rows = frame.to_csv(index=False).splitlines()
    total = f"{label},{frame['size'].mean()},{frame['price'].sum():.1f}"
    lines = [total, *rows] if place == "top" else [*rows, total, *["A note"] * (place != "end")]
    (tmp_path / "t").write_text("\n".join([head, *lines]), "utf-8")
    with pytest.warns(UserWarning, match=r"dropped 1 row\(s\) of totals"):
        np.testing.assert_allclose(read_rows(tmp_path / "t", "price")[:, 0], frame["price"])


def test_subtotals_go_and_a_shop_called_total_stays():
    labels = ["a", "Total Wine", "b", "Total east", *"cdefghij", "Total west", "Grand total"]
    frame = pd.DataFrame({"shop": labels, "price": [1, 5, 2, 8, *[2] * 8, 16, 24]})
    with pytest.warns(UserWarning, match="dropped 3 row"):
        assert opened(frame).cells["price"].tolist() == [1, 5, 2, *[2] * 8]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_a_category_called_total_loses_no_row(seed):
    random = np.random.default_rng(seed)
    frame = shop(seed, 40).assign(
        colour=random.choice(["Total knee", *"abc"], 40), smokes=random.integers(0, 2, 40)
    )
    assert len(opened(frame).cells) == 40


def test_the_sheet_with_the_target_is_read_unless_one_is_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        shop(0, 4).drop(columns="price").to_excel(book, sheet_name="Notes", index=False)
        shop(0, 9).to_excel(book, sheet_name="Data", index=False)
    assert [len(opened(path, sheet=sheet).cells) for sheet in (None, "notes")] == [9, 4]
    with pytest.raises(InputError, match=r"no sheet 'Sales'\. It has Notes, Data"):
        opened(path, sheet="Sales")


@pytest.mark.parametrize(
    ("others", "code", "is_blank"),
    [
        (range(15, 30), -999, True),
        (range(15, 30), 9999, True),
        (range(0, 90_000, 5000), -999, True),
        (range(-2000, 2000, 200), -999, False),
        (range(100, 900, 50), 999, False),
    ],
)
def test_nines_far_from_their_column_are_blanks(others, code, is_blank, tmp_path):
    pd.DataFrame({"x": [code, *others], "price": [code, *others]}).to_csv(tmp_path / "t")
    table = opened(tmp_path / "t", notes := [])
    assert [np.isnan(table.numbers(name)[0]) for name in ("x", "price")] == [is_blank] * 2
    assert sum(f"took {code} for a blank" in note for note in notes) == 2 * is_blank


def test_options_name_the_blanks_and_the_codes():
    frame = shop(0).assign(zone=[1, 2, 3] * 20, fat=[0, 2.5, 3.5, 7] * 15)
    frame.loc[:5, "colour"] = "unknown"
    options = {"categorical": "zone", "missing": ["Unknown", "fat=0"]}
    encoding, notes, _, _ = agreed([frame, frame], **options)
    assert [column.levels for column in encoding.features] == [["blue", "red"], [], [], [*"123"]]
    assert "Filled 30 training cell(s) of 'fat'" in notes


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.list_(pa.int64()))])
def test_a_column_of_lists_is_named(dtype):
    frame = shop(0, 2).assign(tags=pd.Series([[1], [2, 3]], dtype=dtype))
    with pytest.warns(UserWarning, match="'tags' holds lists"):
        assert "tags" not in opened(frame).cells
    with pytest.raises(InputError, match="'tags' holds lists"):
        opened(frame, features=["tags"])


def test_too_many_columns_are_refused_on_reading():
    with pytest.raises(InputError, match="got 500 columns"):
        opened(pd.DataFrame(np.ones((2, 500))))


def test_files_of_one_name_under_the_home_folder_are_two_sites(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in "ab":
        (tmp_path / name).mkdir()
        shop(0).to_parquet(tmp_path / name / "data")
    settings = TableAggregator("price").settings
    assert [*read_sites(["~/a/data", "~/b/data"], None, settings, Spelling(), [])] == ["a", "b"]
