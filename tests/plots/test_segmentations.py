import io

import numpy as np
import pytest

from torch_spahm.errors import InputError
from torch_spahm.plots import plot_segmentations


@pytest.mark.parametrize("count", [2, 12, 25])
def test_named_states_have_their_legends_colour_and_the_rest_are_grey(count):
    strips = {"truth": np.arange(count), "$^$": np.full(count, -1)}
    figure = plot_segmentations(dict.fromkeys("abc", strips), ["$^$"] * count)
    figure.savefig(io.BytesIO(), dpi=30)
    assert len(figure.axes) == 3
    named, unnamed = figure.axes[0].images[0].get_array()
    keys = [patch.get_facecolor()[:3] for patch in figure.legends[0].get_patches()]
    np.testing.assert_allclose(named, keys[:-1])
    assert len(set(keys)) == count + 1
    assert np.ptp(named, axis=1).min() > 0 == np.ptp(unnamed, axis=1).max()


@pytest.mark.parametrize("paths", [{}, {"a": {}}, {"a": {"one": [0], "two": [0, 0]}}])
def test_missing_or_ragged_paths_are_refused(paths):
    with pytest.raises(InputError, match="xpected"):
        plot_segmentations(paths, ["rest"])
