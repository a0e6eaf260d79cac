import numpy as np
import pytest

from torch_spahm import Gaussian, InputError, fuse
from torch_spahm.plots import _sharing, plot_sharing


@pytest.fixture(scope="module")
def fusion():
    family = Gaussian(mean=0, prior_variance=1e4, noise_variance=0.01)
    return fuse([[[0], [50]], [[90], [0]], [], [[0], [50], [-70]]], family=family)


def test_cells_mark_the_holders(fusion):
    grid = plot_sharing(fusion, ["a", "$b_$", "c", "d"]).axes[1]
    marked = [np.flatnonzero(row).tolist() for row in grid.images[0].get_array()]
    assert marked == [sorted(own.tolist()) for own in fusion.assignments]
    grid.figure.draw_without_rendering()


def test_a_large_fusion_is_averaged_into_cells(fusion, monkeypatch):
    monkeypatch.setattr(_sharing, "_MOST_CELLS", 2)
    cells = plot_sharing(fusion).axes[1].images[0].get_array()
    assert cells.tolist() == [[0.75, 0.25], [0.5, 0.25]]


def test_no_atoms_and_too_few_names(fusion):
    assert not plot_sharing(fuse([[]])).axes[1].images[0].get_array().any()
    with pytest.raises(InputError, match="each of 4 clients, got 1"):
        plot_sharing(fusion, ["a"])
