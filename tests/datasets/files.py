"""Made-up weather, written out in each of NOAA's formats."""

import io
import tarfile

import pandas as pd

ACCESS_HEADER = '"STATION","DATE","LATITUDE","LONGITUDE","ELEVATION","NAME","TEMP","FRSHTT"\n'
LEGACY_HEADER = "STN--- WBAN   YEARMODA    TEMP       DEWP\n"
STATION_TABLE = """\
"USAF","WBAN","STATION NAME","CTRY","STATE","ICAO","LAT","LON","ELEV(M)","BEGIN","END"
"012345","00042","NORTH FIELD","US","CO","","+39.125","-105.500","+1650.5","20000101","20250101"
"A00099","54321","SALT FLAT","US","CA","","+33.500","-116.250","-0036.0","20000101","20250101"
"940001","99999","FAR AWAY","AS","WA","","-31.900","+115.900","+0020.0","20000101","20250101"
"777777","99999","NOWHERE","US","TX","","","","","20000101","20250101"
"""


def weather():
    """Two stations, on days of which some settle whether the day or the month comes first."""
    places = [
        ("A0009954321", "CA", 33.5, -116.25, -36.0),
        ("01234500042", "CO", 39.125, -105.5, 1650.5),
    ]
    days = {"2021-01-02": -3.5, "2021-01-13": 0.0, "2021-12-01": 41.2}
    rows = [
        (station, state, day, *place, degrees + shift)
        for shift, (station, state, *place) in enumerate(places)
        for day, degrees in days.items()
    ]
    names = ["station", "state", "date", "latitude", "longitude", "elevation_m", "temp_f"]
    return pd.DataFrame(rows, columns=names).astype({"date": "datetime64[ns]"})


def access_file(rows, name=None):
    return ACCESS_HEADER + "".join(
        f'"{row.station}","{row.date:%Y-%m-%d}","{row.latitude}","{row.longitude}",'
        f'"{row.elevation_m}","{name or f"SOME PLACE, {row.state} US"}","{row.temp_f:6.1f}","0"\n'
        for row in rows.itertuples()
    )


def access_files(frame):
    return {f"{station}.csv": access_file(rows) for station, rows in frame.groupby("station")}


def legacy_file(rows):
    return LEGACY_HEADER + "".join(
        f"{row.station[:6]} {row.station[6:]}  {row.date:%Y%m%d}  {row.temp_f:6.1f} 24  9999.9  0\n"
        for row in rows.itertuples()
    )


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()
