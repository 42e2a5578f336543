"""From files to input arrays."""
