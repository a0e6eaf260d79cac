"""The fifty states, with a rough geography that is good enough to simulate weather on."""

from typing import NamedTuple


class State(NamedTuple):
    name: str
    latitude: float
    longitude: float
    elevation_m: float
    radius: float  # in degrees of latitude


STATES = {
    "AK": State("Alaska", 63.0, -152.0, 300, 5.0),
    "AL": State("Alabama", 32.8, -86.8, 150, 1.5),
    "AR": State("Arkansas", 34.9, -92.4, 200, 1.5),
    "AZ": State("Arizona", 34.3, -111.7, 1250, 2.2),
    "CA": State("California", 37.2, -119.5, 600, 2.6),
    "CO": State("Colorado", 39.0, -105.5, 2070, 2.1),
    "CT": State("Connecticut", 41.6, -72.7, 150, 0.5),
    "DE": State("Delaware", 39.0, -75.5, 20, 0.3),
    "FL": State("Florida", 28.6, -82.0, 30, 1.6),
    "GA": State("Georgia", 32.6, -83.4, 180, 1.6),
    "HI": State("Hawaii", 20.6, -157.0, 300, 1.0),
    "IA": State("Iowa", 42.1, -93.5, 340, 1.5),
    "ID": State("Idaho", 44.4, -114.6, 1520, 1.9),
    "IL": State("Illinois", 40.0, -89.2, 180, 1.6),
    "IN": State("Indiana", 39.9, -86.3, 210, 1.2),
    "KS": State("Kansas", 38.5, -98.4, 610, 1.8),
    "KY": State("Kentucky", 37.5, -85.3, 230, 1.2),
    "LA": State("Louisiana", 31.1, -92.0, 30, 1.4),
    "MA": State("Massachusetts", 42.3, -71.8, 150, 0.6),
    "MD": State("Maryland", 39.1, -76.8, 110, 0.7),
    "ME": State("Maine", 45.4, -69.2, 180, 1.2),
    "MI": State("Michigan", 44.3, -85.4, 270, 1.8),
    "MN": State("Minnesota", 46.3, -94.3, 370, 1.9),
    "MO": State("Missouri", 38.4, -92.5, 240, 1.7),
    "MS": State("Mississippi", 32.7, -89.7, 90, 1.4),
    "MT": State("Montana", 47.1, -109.6, 1040, 2.2),
    "NC": State("North Carolina", 35.6, -79.4, 210, 1.4),
    "ND": State("North Dakota", 47.5, -100.5, 580, 1.6),
    "NE": State("Nebraska", 41.5, -99.8, 790, 1.7),
    "NH": State("New Hampshire", 43.7, -71.6, 300, 0.6),
    "NJ": State("New Jersey", 40.2, -74.7, 80, 0.6),
    "NM": State("New Mexico", 34.4, -106.1, 1740, 2.3),
    "NV": State("Nevada", 39.3, -116.6, 1680, 2.2),
    "NY": State("New York", 42.9, -75.5, 300, 1.5),
    "OH": State("Ohio", 40.3, -82.8, 260, 1.4),
    "OK": State("Oklahoma", 35.6, -97.5, 400, 1.6),
    "OR": State("Oregon", 43.9, -120.6, 1000, 2.0),
    "PA": State("Pennsylvania", 40.9, -77.8, 340, 1.3),
    "RI": State("Rhode Island", 41.7, -71.6, 60, 0.3),
    "SC": State("South Carolina", 33.9, -80.9, 110, 1.2),
    "SD": State("South Dakota", 44.4, -100.2, 670, 1.7),
    "TN": State("Tennessee", 35.9, -86.4, 270, 1.2),
    "TX": State("Texas", 31.5, -99.3, 520, 3.4),
    "UT": State("Utah", 39.3, -111.7, 1860, 1.9),
    "VA": State("Virginia", 37.5, -78.9, 290, 1.3),
    "VT": State("Vermont", 44.1, -72.7, 300, 0.6),
    "WA": State("Washington", 47.4, -120.4, 520, 1.6),
    "WI": State("Wisconsin", 44.6, -90.0, 320, 1.7),
    "WV": State("West Virginia", 38.6, -80.6, 460, 1.0),
    "WY": State("Wyoming", 43.0, -107.6, 2040, 2.0),
}
