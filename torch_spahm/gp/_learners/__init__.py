"""Small GPs for sites that bring no model of their own."""
