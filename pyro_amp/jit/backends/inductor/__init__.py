"""torch's own compiler: slow to start, and the best there is for heavy graphs."""
