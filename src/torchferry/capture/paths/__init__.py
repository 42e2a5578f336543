"""Explores the model's branches, and merges them."""
