"""A Flower app that fuses sparse Gaussian processes."""
