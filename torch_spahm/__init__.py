"""Fuse federated models whose parameters do not line up."""
