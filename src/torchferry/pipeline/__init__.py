"""Takes a model to its published file. `conversion.py` has the stages in order, and is the place to start reading."""
