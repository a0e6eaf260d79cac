"""Image segmentation under a spatially dependent Pitman-Yor prior, with segments as atoms."""

from importlib.util import find_spec

if find_spec("skimage") is None:
    raise ImportError("This needs scikit-image: pip install 'torch-spahm[segments]'")

from torch_spahm.segments._segment import describe, segment

__all__ = ["describe", "segment"]
