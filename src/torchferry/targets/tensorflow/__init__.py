"""SavedModels and frozen graphs. TensorFlow itself is imported only in the worker's process.

Read `backend.py` first. The TFLite target builds on this one's backend, layout pass, restrictions and rules.
"""
