"""Finds a model and its inputs by running the user's own inference script, for `torchferry record`.

`execution.py` runs the script unattended. Meanwhile the `Watcher` of `watcher.py` notes each call of a model.
For `record --all`, the `EntryWatcher` of `entry_watcher.py` notes the calls of methods too, and `call_groups.py` sorts
them by the file that could serve them. For `replay`, `interception.py` answers the calls in the model's place.
"""
