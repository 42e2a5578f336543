"""The formats that we write, each in a folder of its own.

`registry.py` lists them, and is all that the rest of the package knows of them. `target.py` says what an entry
provides, and `backend.py` what the pipeline asks of one. The other files here are shared by several targets.
"""
