"""Losses: their estimators, their eager and compiled evaluation, and `audit`."""
