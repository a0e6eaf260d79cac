"""A model in three layers: one GP for all the sites, each site's effects, and its correction."""
