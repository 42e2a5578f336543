"""Finds a model and its inputs by running the user's own inference script, for `torchferry record`.

`execution.py` runs the script unattended. Meanwhile the `Watcher` of `watcher.py` notes each call of a model.
"""
