"""The fine layer: a short-range GP on the residuals of the shared model."""
