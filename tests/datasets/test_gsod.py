import bz2
import csv
import gzip
import warnings
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from tests.datasets.files import (
    STATION_TABLE,
    access_file,
    access_files,
    archive,
    legacy_file,
    weather,
)
from torch_spahm.datasets import read_gsod
from torch_spahm.errors import FormatError, InputError

pytestmark = pytest.mark.filterwarnings("error")

PLAIN = weather().to_csv(index=False)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gsod")

    def read(content, name="weather.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_gsod(folder / name, **options)

    return read


@pytest.fixture(scope="module")
def stations(tmp_path_factory):
    path = tmp_path_factory.mktemp("stations") / "isd-history.csv"
    path.write_text(STATION_TABLE)
    return path


@given(
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    dates=st.sampled_from(
        [
            *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y"),
            *("%d-%b-%y", "%B %d, %Y", "%a %d %b %Y", "%Y-%m-%dT00:00:00Z", "%m/%d/%Y 12:00 AM"),
        ]
    ),
    case=st.sampled_from([str, str.upper, str.lower]),
    title=st.sampled_from(["", "Météo, 2021\n\n", "# state: all\n# date; today\n"]),
    gap=st.sampled_from(["\n", "\n\n", "\n  \n"]),
    index=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    rows=st.permutations(range(6)),
    columns=st.permutations(range(7)),
)
@settings(max_examples=60)
def test_every_way_of_saving_gives_the_same_table(
    read, marks, encoding, line_end, dates, case, title, gap, index, quoting, rows, columns
):
    text = (
        weather()
        .iloc[rows, columns]
        .to_csv(sep=marks[0], decimal=marks[1], date_format=dates, index=index, quoting=quoting)
    )
    saved = case(title + text.replace("\n", gap)).replace("\n", line_end).encode(encoding)
    assert_frame_equal(read(saved), weather())


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(PLAIN.encode()),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "   "),
        PLAIN.replace("\n", ",\n") + ",,,,,,,\n",
        PLAIN.replace("temp_f", "Temp (F)").replace(",CO,", ",Colorado,"),
        PLAIN.replace("01234500042", "1234500042.0").replace("2021-01-02", "44198"),
        PLAIN.replace(",-", ",\u2212").replace("1650.5", '"1,650.5"'),
        "".join(f"{n},{line}" if n else line for n, line in enumerate(PLAIN.splitlines(True))),
        access_file(weather()).replace('","', '";"').replace(".", ",").lower(),
    ],
    ids=["gzip", "sep", "spaces", "padded", "words", "spreadsheet", "typeset", "R", "access"],
)
def test_other_spellings(read, content):
    assert_frame_equal(read(content), weather())


def test_ambiguous_dates_need_the_option(read):
    early = weather().query("date.dt.day < 13").reset_index(drop=True)
    text = early.to_csv(index=False, date_format="%d/%m/%Y")
    with pytest.raises(InputError, match=r"weather.csv.*'02/01/2021'.*--date-order"):
        read(text)
    assert_frame_equal(read(text, date_order="dmy"), early)
    assert read(text, date_order="mdy")["date"].max() == pd.Timestamp("2021-02-01")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("2021-01-02", "14/01/2021").replace("2021-01-13", "01/13/2021"), "mix day"),
        (PLAIN.replace("01234500042", "7.2405E+10"), "rounded by a spreadsheet"),
        (PLAIN.replace("temp_f", "dew_f"), "found no temp_f"),
        (PLAIN.replace("41.2", "41,2"), "line 4: more cells"),
        (PLAIN.replace("41.2", '"41.2'), "quotation mark"),
        (PLAIN.splitlines()[0], "got no rows"),
        (gzip.compress(PLAIN.encode())[:-9], "cut short"),
        (b"PK\x03\x04", "save it as CSV"),
        (legacy_file(weather()), "--stations"),
    ],
    ids=lambda value: value if len(value) < 25 and isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"weather.csv.*{message}"):
        read(content)


def test_dropped_rows_are_counted_by_cause(read):
    bad = [
        "1,CO,2021-02-30,39,-105,10,50",
        "2,PR,2021-02-01,18,-66,10,80",
        "3,CO,2021-02-01,,,10,50",
        "4,CO,2021-02-01,39,-105,-999.9,50",
        "5,CO,2021-02-01,39,-105,10,9999.9",
        "5,CO,2021-02-02,39,-105,10,n/a",
        PLAIN.splitlines()[1],
    ]
    with pytest.warns(UserWarning, match="kept 6 row") as caught:
        assert_frame_equal(read(PLAIN + "\n".join(bad)), weather())
    assert str(caught[0].message).split("dropped ")[-1].split("; ") == [
        "1 row(s) with no readable date",
        "1 row(s) outside the fifty states",
        "1 row(s) with no coordinates",
        "1 row(s) with no elevation",
        "2 row(s) with no temperature",
        "1 row(s) that repeat a station's day.",
    ]


@pytest.mark.parametrize("packed", [False, True])
def test_worldwide_access_files(tmp_path, packed):
    abroad = access_file(weather().assign(station="94000199999"), name="FAR AWAY, AS")
    files = {**access_files(weather()), "94000199999.csv": abroad, "notes.txt": "hello"}
    files |= {"._litter.csv": "\0\0", "map.png": ""}
    if packed:
        (tmp_path / "2021.tar.gz").write_bytes(archive(files))
    else:
        for name, text in files.items():
            (tmp_path / name).write_text(text)
    seen = []
    with pytest.warns(UserWarning, match=r"1 file\(s\) with no station.*1 file\(s\) of another"):
        assert_frame_equal(read_gsod(tmp_path, progress=seen.append), weather())
    assert any(name.endswith("A0009954321.csv") for name in seen)


def test_the_date_order_holds_for_named_months_too(read):
    assert_frame_equal(read(weather().to_csv(date_format="%y-%b-%d"), date_order="ymd"), weather())


def test_bzip2_of_any_level_is_read_and_its_damage_named(read):
    packed = bz2.compress(PLAIN.encode(), 1)
    assert_frame_equal(read(packed), weather())
    with pytest.raises(FormatError, match=r"weather\.csv is damaged"):
        read(packed[:4] + bytes(8) + packed[12:])


def test_a_readme_in_the_folder_is_not_data(tmp_path):
    (tmp_path / "weather.csv").write_text(PLAIN)
    (tmp_path / "README.txt").write_text("One row for each station and date.\n")
    assert_frame_equal(read_gsod(tmp_path), weather())


def test_a_bad_member_is_named(read):
    files = access_files(weather())
    files["A0009954321.csv"] += '"1",' * 12 + "\n"
    with pytest.raises(FormatError, match=r"2021.tar.gz/A0009954321.csv, line 5"):
        read(archive(files), "2021.tar.gz")


def test_an_archive_with_a_wrong_checksum_is_refused(read):
    content = bytearray(archive(access_files(weather())))
    content[-6] ^= 1
    with pytest.raises(FormatError, match="damaged"):
        read(bytes(content), "2021.tar.gz")


def test_legacy_files_take_their_place_from_the_station_table(tmp_path, stations):
    first, second = (legacy_file(rows) for _, rows in weather().groupby("station"))
    (tmp_path / "a.op").write_text(first, encoding="utf-16")
    (tmp_path / "b.op.gz").write_bytes(gzip.compress(second.encode()))
    (tmp_path / "perth.op").write_text(legacy_file(weather().assign(station="94000199999")))
    (tmp_path / "blank.op").write_text(legacy_file(weather()[:1].assign(station="77777799999")))
    with pytest.warns(UserWarning, match=r"1 row\(s\) with no coordinates; 1 file\(s\) with no"):
        assert_frame_equal(read_gsod(tmp_path, stations=stations), weather())


def test_access_rows_win_over_legacy_ones_in_either_order(tmp_path, stations):
    paths = [tmp_path / "a.op", tmp_path / "b.csv"]
    paths[0].write_text(legacy_file(weather().assign(temp_f=-50.0)))
    paths[1].write_text(access_file(weather()))
    for order in (paths, paths[::-1]):
        with pytest.warns(UserWarning, match=r"6 row\(s\) that repeat"):
            assert_frame_equal(read_gsod(order, stations=stations), weather())


@given(
    original=st.sampled_from([PLAIN, access_file(weather()), legacy_file(weather())]),
    edits=st.lists(st.tuples(st.integers(0, 500), st.integers(0, 30), st.binary(max_size=6))),
)
def test_a_mangled_file_is_read_soundly_or_refused_clearly(read, stations, original, edits):
    content = bytearray(original.encode())
    for start, length, replacement in edits:
        content[start : start + length] = replacement
    with warnings.catch_warnings(action="ignore", category=UserWarning), suppress(InputError):
        table = read(bytes(content), stations=stations)
        assert table.dtypes.equals(weather().dtypes)
        assert table.notna().all(axis=None)
        assert not table.duplicated(["station", "date"]).any()


@pytest.mark.slow
def test_noaas_own_files_agree_with_the_table(real_data):
    table = read_gsod(real_data / "gsod/us_daily_2022_2023.csv.gz")
    assert (len(table), table["station"].nunique()) == (1_829_983, 2_635)
    raw = real_data / "gsod/raw"
    for folder in ("access", "legacy"):
        with warnings.catch_warnings(action="ignore"):
            rows = read_gsod(raw / folder, stations=raw / "isd-history.csv")
        both = rows.merge(table, on=["station", "state", "date"])
        assert len(both) > 600
        assert both["temp_f_x"].equals(both["temp_f_y"])
        assert (both["latitude_x"] - both["latitude_y"]).abs().max() < 0.01
