"""SavedModels and frozen graphs. TensorFlow itself is imported only in the worker's process.

Read `backend.py` first. The TFLite target builds on the layout pass (`layout.py`) and on `restrictions.py`.
"""
