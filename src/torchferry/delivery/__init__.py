"""The stages that take a graph to its file. `pipeline.py` puts them in order."""
