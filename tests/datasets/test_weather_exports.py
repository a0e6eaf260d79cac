import pytest

from tests.datasets.files import STATION_TABLE
from torch_spahm.datasets import read_gsod
from torch_spahm.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

PLACE = "LATITUDE,LONGITUDE,ELEVATION"
HERE = "39.125,-105.5,1650.5"
GHCN = f'STATION,DATE,{PLACE},NAME,%s\nUSC00050001,2021-07-04,{HERE},"NORTH FIELD, CO US",%s\n'
ORDERED = f'STATION,NAME,{PLACE},DATE,TAVG\nUSC00050001,"NORTH FIELD, CO US",{HERE},2021-07-04,%s\n'
EXPORTS = {
    "samples.gsod": "station_number,wban_number,year,month,day,mean_temp\n12345,42,2021,7,4,68\n",
    "noaa_gsod": "stn,wban,year,mo,da,temp,count_temp\n012345,00042,2021,07,04,68,24\n",
    "GSODR": f"STNID,CTRY,STATE,{PLACE},YEARMODA,TEMP\n012345-00042,US,CO,{HERE},2021-07-04,20\n",
    "GSODR, renamed": f"station,STATE,{PLACE},date,TEMP,EA\n1,CO,{HERE},2021-07-04,20,1.5\n",
    "SSOD": f"STATION,Station_name,DATE,{PLACE},mean_temperature\n"
    f"USW00000042,NORTH FIELD,2021-07-04,{HERE},20.0\n",
    "GHCN-daily": GHCN % ("TAVG,TAVG_ATTRIBUTES", '200,"H,,S"'),
    "Celsius": f"station,state,{PLACE},date,Temp (°C)\n1,CO,{HERE},2021-07-04,20\n",
}


@pytest.fixture
def read(tmp_path):
    def read(text, stations=STATION_TABLE):
        (tmp_path / "days.csv").write_text(text, encoding="utf-8")
        (tmp_path / "isd.csv").write_text(stations or "")
        return read_gsod(tmp_path / "days.csv", stations=stations and tmp_path / "isd.csv")

    return read


@pytest.mark.parametrize("name", EXPORTS)
def test_each_layout_is_read_in_its_own_unit(read, name):
    (row,) = read(EXPORTS[name]).itertuples()
    assert (row.state, f"{row.date:%F}", row.elevation_m) == ("CO", "2021-07-04", 1650.5)
    assert row.temp_f == 68


def test_ghcn_without_a_mean_in_metric_units_and_with_a_failed_check(read):
    with pytest.warns(UserWarning, match="mean of TMAX and TMIN"):
        assert read(GHCN % ("TMAX,TMIN", "300,100"))["temp_f"].item() == 68
    assert read(ORDERED % 20.5)["temp_f"].item() == 68.9
    with pytest.raises(InputError, match=r"1 row\(s\) with no temperature"):
        read(GHCN % ("TAVG,TAVG_ATTRIBUTES", '900,"H,G,S"'))


def test_a_unit_in_doubt_is_never_passed_over(read):
    with pytest.raises(InputError, match="could be in °F, °C or tenths"):
        read(ORDERED % 68)
    unitless = f"station,state,{PLACE},date,temp\n1,FL,27,-81,10,2021-%s-04,20\n"
    with pytest.raises(InputError, match=r"too low to be °F.*temp_c"):
        read(unitless % "07")
    with pytest.warns(UserWarning, match="could be °C"):
        assert read(unitless % "01")["temp_f"].item() == 20
    with pytest.raises(InputError, match="--stations"):
        read(EXPORTS["noaa_gsod"], stations=None)


def test_a_station_that_names_no_state_is_placed_or_truly_reported(read):
    named = [("A, KS US", 38.0), ("B, KS US", 38.2), ("C, KS US", 39.7), ("D, NE US", 40.1)]
    named += [("E, KS US", 38.3), ("INLAND, US", 38.1), ("BORDER, US", 39.95), ("FAR, US", 30.0)]
    text = f"STATION,DATE,{PLACE},NAME,TEMP\n" + "".join(
        f'{number},2021-07-04,{north},-98,400,"{name}",80\n'
        for number, (name, north) in enumerate(named)
    )
    text += f'01234500042,2021-07-04,{HERE},"LISTED, US",80\n'
    with pytest.warns(UserWarning, match=r"dropped 2 row\(s\) of US stations that name no state"):
        states = read(text).set_index("station")["state"]
    assert (states["5"], states["01234500042"]) == ("KS", "CO")
