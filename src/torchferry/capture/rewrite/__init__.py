"""Recompiles the model's functions."""
