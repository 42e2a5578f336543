"""Symbolic numbers, and the guards on them."""
