"""The model's own loops, recorded as one Loop each where unrolling would fix a size or the data."""
