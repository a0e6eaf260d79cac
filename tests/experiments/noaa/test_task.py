import pandas as pd
import pytest
import torch

from torch_spahm.datasets import simulate_weather
from torch_spahm.errors import InputError
from torch_spahm.experiments.noaa._task import make_task, pool, split_task


@pytest.fixture(scope="module")
def weather():
    frame = simulate_weather(stations=2, days=100).query("state in ['AK', 'OH', 'TX']")
    return frame.sample(frac=0.8, random_state=0)


def test_the_lag_is_the_same_stations_previous_day_despite_gaps_and_shuffling(weather):
    tomorrow = weather.assign(date=weather["date"] + pd.Timedelta(days=1))
    joined = weather.merge(tomorrow[["station", "date", "temp_f"]], on=["station", "date"])
    expected = [
        [row.date.day, row.date.month, row.date.year, *row[4:7], row.temp_f_y, row.temp_f_x]
        for row in joined.itertuples()
    ]
    rows = make_task(weather, lag=True).rows
    assert sorted(torch.column_stack([rows.x, rows.y]).tolist()) == sorted(expected)


def test_without_the_lag_only_that_feature_goes(weather):
    with_lag, without = (make_task(weather, lag=lag).rows for lag in (True, False))
    assert torch.equal(without.x, with_lag.x[:, :6])


def test_the_far_aleutians_lie_west_of_the_mainland(weather):
    stations = make_task(weather.assign(longitude=174.0), lag=True).stations()
    assert set(stations["AK"][:, 0]) == {-186}


@pytest.mark.parametrize("train_rows", [30, None])
def test_no_row_is_in_two_sets(weather, train_rows):
    task = make_task(weather, lag=True)
    split = split_task(task, train_rows, test_rows=24, seed=0)
    x = pool([*split.train, *split.test_self, split.test_usa]).x
    assert len(x.unique(dim=0)) == len(x)
    assert [len(rows) for rows in split.test_self] == [8, 8, 8]
    assert len(x) == (len(task.rows) if train_rows is None else 3 * 30 + 24 + len(split.test_usa))


def test_the_seed_decides_the_split(weather):
    task = make_task(weather, lag=True)
    first, again, other = (split_task(task, 30, 24, seed).test_usa.y for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_states_with_too_few_rows_are_named(weather):
    thin = weather[(weather["state"] != "OH") | (weather["date"] < "2022-01-04")]
    with pytest.warns(UserWarning, match="Left out OH"):
        assert list(make_task(thin, lag=True).states) == ["AK", "TX"]
    with pytest.raises(InputError, match="at least 2 states"):
        make_task(thin[thin["state"] != "TX"], lag=True)


def test_unseen_stations_and_later_days_are_never_trained_on(weather):
    task = make_task(weather, lag=True)
    for kind in ("stations", "future"):
        split = split_task(task, None, 24, 0, kind)
        train, test = pool(split.train), pool([*split.test_self, split.test_usa])
        if kind == "future":
            assert train.dates().max() < test.dates().min()
        else:
            assert set(train.x[:, 3].tolist()).isdisjoint(test.x[:, 3].tolist())


def test_a_state_of_one_station_cannot_spare_it(weather):
    first = weather.groupby("state")["station"].transform("first")
    with pytest.raises(InputError, match="--split stations leaves AK"):
        split_task(make_task(weather[weather["station"] == first], lag=True), 30, 24, 0, "stations")
