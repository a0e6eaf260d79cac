import io

import numpy as np
import pytest

from torch_spahm.errors import InputError
from torch_spahm.plots import plot_fusion_map

STATIONS = {"AK": np.array([[-186.0, 52], [-150, 61]]), "FL": np.array([[-81.0, 28]])}


def test_each_station_takes_its_states_error_on_one_scale():
    errors = {"alone": {"FL": 9.0, "AK": 12.0}, "fused": {"FL": 3.0, "AK": 4.0}}
    figure = plot_fusion_map(STATIONS, errors=errors)
    alone, fused = (axes.collections[-1] for axes in figure.axes[:2])
    shades = dict(zip(alone.get_offsets()[:, 0].tolist(), alone.get_array(), strict=True))
    assert shades == {-81: 9, -186: 12, -150: 12}
    assert alone.norm is fused.norm


def test_points_are_drawn_where_they_are_and_titles_stay_text():
    fused = np.array([[-100.0, 40]])
    figure = plot_fusion_map(STATIONS, local_points=STATIONS, fused_points=fused, title=r"$\x$")
    figure.savefig(io.BytesIO(), format="png")
    assert figure.axes[0].get_title().startswith("3 local")
    assert np.array_equal(figure.axes[1].collections[-1].get_offsets(), fused)


def test_nothing_to_draw_is_an_error():
    with pytest.raises(InputError, match="got none"):
        plot_fusion_map(STATIONS)


def test_alaska_is_inset_and_the_main_map_is_the_rest():
    axes = plot_fusion_map(STATIONS, local_points=STATIONS).axes[0]
    [inset] = axes.child_axes
    assert inset.get_xlim() == (-187, -149)
    assert axes.get_xlim() == (-82, -80)
