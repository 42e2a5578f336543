"""What every stage shares: errors, results, diagnostics, a file's metadata, and atomic output.

Nothing here imports torch. Only `arrays.py` imports NumPy, so that `doctor` can run where NumPy is broken.
"""
