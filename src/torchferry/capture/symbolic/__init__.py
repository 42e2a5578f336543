"""Symbolic numbers, which the model gets in place of its sizes, and the guards that a trace puts on them.

Read `sym_node.py` first, for the numbers, and then `guards.py`, for what happens when Python needs a plain one.
`operations.py` lists the arithmetic on those numbers.
`feasibility.py` proves that guards on unbacked sizes rule each other out.

The other files keep a number symbolic through code that would otherwise specialize it:

- `python_data.py` builds tensors from numbers and nested lists.
- `lazy_lists.py` has lists of a symbolic length, such as `range(size)`.
- `python_builtins.py` has substitutes for `int`, `len`, `max`, `math.ceil` and the like.
- `numpy_arrays.py` runs NumPy code on tensors, and `numpy_views.py` reports the views that become copies.
- `numpy_scalars.py` has NumPy's rules for the types of scalars.
- `value_flow.py` tells whether text made of a size is only a message or a key, from `source_analysis.py` and
  `known_functions.py`. `dict_keys.py` compares such keys.
"""
