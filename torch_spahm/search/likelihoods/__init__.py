"""Families as the search sees them: applied to a table of atoms, and learned from it."""
