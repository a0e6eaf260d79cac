"""The maths of sparse GPs, in float64. Nothing here knows a user's model or a round."""
