"""The stages of the modes. Each file has a site's half and the server's."""
