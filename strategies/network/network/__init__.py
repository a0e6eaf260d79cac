"""A Flower app that fuses neural networks."""
