"""Turns what the user gives into a model that can be run: a module with its weights, bound to an example input.

Read `bound_model.py` first. Its `BoundModel` is what the later stages get, and the only way in which they call the
model. It leans on these:

- `binding.py` and `signatures.py` match arguments to `forward`, and `pytree.py` finds the tensors in containers.
- `variables.py`, `outputs.py` and `dtypes.py` apply `--variable`, `--keep-outputs` and `--dtype`.
- `sample_feeds.py` reads the user's further inputs.
- `file_tensors.py` turns inputs and outputs into arrays, and `gradient_use.py` serves a model that takes gradients.
- `snapshot.py` undoes what a run changes. `object_graph.py`, `access_paths.py` and `code_names.py` find the places
  where a model keeps things. `saved_state.py`, `copy_on_write.py` and `random_state.py` keep what was in them.
  `change_detector.py` tells quickly which of them may have changed, and `change_watcher.py` spares it the modules
  that a run has not been near.
- `mapped_weights.py` copies weights out of a mapped checkpoint, so that they are in memory only once.
- `call_log.py` logs the functions that a run goes through, and `wrappers.py` looks through torch's wrappers.

The folders come before that:

- `models/` builds the module that a MODEL string names, and loads its checkpoint.
- `inputs/` reads images and arrays. It needs no torch.
- `script/` finds the model and its inputs by running the user's own script.
"""
