import numpy as np
from sklearn.metrics import adjusted_rand_score

COLOURS = np.array([[70, 120, 200], [60, 150, 60], [210, 60, 50], [230, 210, 80]])


def scene(side=96, seed=0):
    """Return a noisy picture of sky, grass, a ball and a box, and its true labels."""
    y, x = np.indices((side, side)) / side
    truth = (y > 0.55).astype(int)
    truth[np.hypot(y - 0.5, x - 0.3) < 0.2] = 2
    truth[(abs(y - 0.55) < 0.2) & (abs(x - 0.75) < 0.13)] = 3
    noise = np.random.default_rng(seed).normal(0, 5, (side, side, 3))
    return (COLOURS[truth] + noise).clip(0, 255).astype(np.uint8), truth


def agreement(labels, truth):
    return adjusted_rand_score(truth.ravel(), labels.ravel())
