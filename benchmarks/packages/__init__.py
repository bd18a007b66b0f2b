"""Published packages, unchanged, with and without the launcher."""
