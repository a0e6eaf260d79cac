"""The hierarchical Dirichlet process topic model: a batch search, and online inference."""
