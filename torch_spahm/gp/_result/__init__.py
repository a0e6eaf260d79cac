"""What a federation of GPs ends with."""
