import numpy as np
import pandas as pd
import pytest
import torch

from torch_spahm.datasets import simulate_weather
from torch_spahm.experiments.noaa._baselines import forecasting_trees
from torch_spahm.experiments.noaa._framing import Framing, season
from torch_spahm.experiments.noaa._nearby import nearby_changes
from torch_spahm.experiments.noaa._scores import Prediction
from torch_spahm.experiments.noaa._task import Rows, make_task


@pytest.fixture(scope="module")
def weather():
    return simulate_weather(stations=2, days=400).query("state in ['IN', 'OH', 'PA']")


def test_no_input_of_a_forecast_knows_its_own_day_or_a_later_one(weather):
    is_later = weather["date"] >= pd.Timestamp("2022-06-01")
    changed = weather.assign(temp_f=weather["temp_f"] + 30 * is_later)
    first, second = (make_task(each, lag=True, nearby=True).rows for each in (weather, changed))
    framing, known = Framing(True, True, True), first.dates() <= 20220601
    assert torch.equal(framing(first).x[known], framing(second).x[known])
    assert not torch.equal(first.nearby, second.nearby)


def test_a_station_is_read_in_its_own_direction_and_not_past_1200_km():
    places = np.array([[0, 0], [-2.7, 0], [7.7, 7.7]], float).repeat(2, 0)  # 300 and 1,209 km away
    found = nearby_changes(places, np.tile([0, 1], 3), np.array([0, 0, 11, 0, 99, 0.0]))[1]
    assert found[2] > 8
    assert not found[[0, 3, 4, 5, 7, 8, 9]].any()


def test_the_season_runs_on_through_the_new_year(weather):
    rows = make_task(weather, lag=True).rows
    _, first = np.unique(rows.dates(), return_index=True)
    assert season(rows)[first].diff(dim=0).norm(dim=1).max() < 0.07


@pytest.mark.parametrize("lag", [True, False])
@pytest.mark.parametrize("is_forecast", [True, False])
def test_a_perfect_prediction_of_the_framed_target_is_the_temperature(weather, lag, is_forecast):
    rows = make_task(weather, lag=lag).rows
    predict = Framing(lag, is_forecast).restored(lambda own: Prediction(own.y, 1 + 0 * own.y))
    torch.testing.assert_close(predict(rows).mean, rows.y)


def test_trees_for_a_forecast_do_not_learn_a_days_weather():
    random, angle = np.random.default_rng(0), np.linspace(0, 6.2, 120).repeat(20)
    x = torch.tensor(np.column_stack([np.sin(angle), np.cos(angle), random.normal(size=2400)]))
    y = x[:, 2] + torch.tensor(random.normal(size=120).repeat(20))
    rows = Rows(x, y, 0 * y)
    assert (forecasting_trees(rows, 0)(rows).mean - x[:, 2]).std() < 0.5
