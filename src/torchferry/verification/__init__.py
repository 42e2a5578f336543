"""Shows that a written file computes what its reference does."""
