"""Draws from a fitted posterior, and their summaries."""
