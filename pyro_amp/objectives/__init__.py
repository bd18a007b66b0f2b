"""Losses: their estimators, their ordinary and compiled evaluation, and `audit`."""
