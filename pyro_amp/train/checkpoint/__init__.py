"""Saving a run to one file, and loading it into a process that may not have run its model yet."""
