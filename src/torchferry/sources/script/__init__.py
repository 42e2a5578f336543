"""Watches the user's script."""
