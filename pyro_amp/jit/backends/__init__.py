"""Ways to run a graph. Each is a `Backend`."""
