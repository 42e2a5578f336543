"""Size expressions, and the domain of valid sizes."""
