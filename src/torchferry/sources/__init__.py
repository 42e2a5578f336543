"""Turns what the user gives into a model that can be run: a module with its weights, bound to an example input.

Read `bound_model.py` first. Its `BoundModel` is what the later stages get, and the only way in which they call the
model. It leans on `binding.py` (arguments of `forward`), `pytree.py` (tensors in containers) and `snapshot.py` (undoing
what a run changes).

- `models/` builds the module that a MODEL string names, and loads its checkpoint.
- `inputs/` reads images and arrays. It needs no torch.
- `script/` finds the model and its inputs by running the user's own script.
"""
