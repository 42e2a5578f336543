"""From a MODEL string to a module."""
