"""Watches one run of the model on real tensors, and gives each tensor the graph value that computes it.

Two torch modes do the watching. Read these three files first:

- `function_mode.py` sees calls to torch's Python API, and answers `shape` and `item()` with symbolic numbers.
- `dispatch_mode.py` sees every aten operator, and decides how to record it.
- `aliasing.py` knows which value each tensor holds, through views and in-place writes (`view_tree.py`).
  `external_memory.py` finds the arrays that share a tensor's memory, and `copied_views.py` guards the NumPy views
  that torch lacks.

The dispatch mode wraps each call as an `OperatorCall` (`operator_call.py`), and hands it to `translation.py` or, if it
writes in place, to `mutation.py`. `torch_lib.py` translates the operators that have no rule of ours.

`join_points.py` joins the paths through a module call at its return, if `descriptions.py` shows that they end alike.
`strides.py` gives memory layouts as expressions, and `sparse_tensors.py` traces the parts of sparse tensors.
`traced_writes.py` reports what a trace wrote to the model and to its arguments.

The remaining files each trace one construct: `x[index]` (`subscripts.py`), the fast paths of torch's transformers
(`fast_paths.py`), the loops of our decompositions (`decomposition_loops.py`), and custom operators that stay in the
file (`custom_ops.py`).
"""
