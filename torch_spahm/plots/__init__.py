"""Pictures. Each function returns a Matplotlib `Figure`, made without pyplot or a display."""

from matplotlib.figure import Figure

from torch_spahm.plots._map import plot_fusion_map
from torch_spahm.plots._segmentations import plot_segmentations
from torch_spahm.plots._sharing import plot_sharing
from torch_spahm.plots._topic import plot_topic

__all__ = ["Figure", "plot_fusion_map", "plot_segmentations", "plot_sharing", "plot_topic"]
