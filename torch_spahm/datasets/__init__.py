"""Readers and generators of the data that the studies use."""

from torch_spahm.datasets._download import download_gsod
from torch_spahm.datasets._gsod import read_gsod
from torch_spahm.datasets._weather import simulate_weather

__all__ = ["download_gsod", "read_gsod", "simulate_weather"]
