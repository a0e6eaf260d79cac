"""Pictures. Each function returns a Matplotlib `Figure`, made without pyplot or a display."""

from matplotlib.figure import Figure

from torch_spahm.plots._map import plot_fusion_map

__all__ = ["Figure", "plot_fusion_map"]
