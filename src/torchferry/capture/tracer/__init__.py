"""Watches one run of the model."""
