"""Lets old research code run unedited on today's libraries, and on a machine without its GPU or its extensions.

Read `scope.py` first: its `Compat` puts all the repairs in force for one job, and undoes them afterwards.

- `imports.py` steps in when an import fails. It supplies an entry of `moved_names.py`, or a stand-in from `stubs.py`.
  `importer_source.py` reads the file that has the import. `slow_imports.py` makes transformers load sooner.
- `kernels.py` intercepts custom operators. `deformable.py` has the PyTorch equivalents that come built in.
- `devices.py` keeps on the CPU what the code sends to an absent GPU.

A repair reports itself through `Diagnostics.repair` when it acts, so that the user learns of it.

`torch_private.py` has another job: it is the one door to torch's private API, for the whole of torchferry.
The other files that are named `*_private.py` each hold one subject's share of that.
"""
