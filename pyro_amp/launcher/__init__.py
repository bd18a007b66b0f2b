"""Speeding up Pyro code that cannot be edited."""
