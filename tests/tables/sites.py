"""Three shops' made-up sales, whose price is a known function of the columns."""

import numpy as np
import pandas as pd

NOISE = 0.3


def price(frame):
    return 100 + 3 * np.sin(frame["size"]) + 2 * (frame["colour"].str.lower() == "red")


def shop(seed, rows=60, low=-3.0, high=3.0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": random.uniform(low, high, rows).round(4),
            "colour": random.choice(["red", "blue"], rows),
        }
    )
    return frame.assign(price=(price(frame) + NOISE * random.normal(size=rows)).round(3))


def shops():
    return {"east": shop(0, high=0), "north": shop(1, low=0), "tiny": shop(2, rows=5)}
