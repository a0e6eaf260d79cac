"""Image segmentation under a spatially dependent Pitman-Yor prior."""
