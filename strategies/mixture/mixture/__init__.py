"""A Flower app that fuses mixture models."""
