"""The values and nodes that a trace records."""
