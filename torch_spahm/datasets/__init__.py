"""Readers and generators of the data that the studies use."""

from torch_spahm.datasets._books import Book, read_books
from torch_spahm.datasets._download import download_gsod
from torch_spahm.datasets._frames import read_rows
from torch_spahm.datasets._gsod import read_gsod
from torch_spahm.datasets._mocap import read_mocap
from torch_spahm.datasets._weather import simulate_weather
from torch_spahm.datasets._word_vectors import read_word_vectors

__all__ = [
    "Book",
    "download_gsod",
    "read_books",
    "read_gsod",
    "read_mocap",
    "read_rows",
    "read_word_vectors",
    "simulate_weather",
]
