from pandas.testing import assert_frame_equal

from torch_spahm.datasets import read_gsod, simulate_weather


def test_simulated_weather_is_a_table_that_the_reader_would_return(tmp_path):
    weather = simulate_weather(stations=2, days=20)
    weather.to_csv(tmp_path / "weather.csv", index=False)
    assert_frame_equal(read_gsod(tmp_path / "weather.csv"), weather)
    assert weather["state"].nunique() == 50
    assert weather["station"].str.startswith("SIM").all()
    assert weather.attrs["simulated"]


def test_it_is_seeded():
    first, again, other = (simulate_weather(days=3, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_it_has_climates_and_seasons():
    weather = simulate_weather(stations=2, days=365)
    by_state = weather.groupby("state")["temp_f"].mean()
    by_month = weather.groupby(weather["date"].dt.month)["temp_f"].mean()
    assert by_state["AK"] + 10 < by_state["OH"] < by_state["FL"] - 10
    assert by_month[1] + 20 < by_month[7]
