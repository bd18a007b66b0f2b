"""This folder goes on `PYTHONPATH`, so that Python finds `sitecustomize` in new processes."""
