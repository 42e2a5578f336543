"""Symbolic sizes: what is known about the dynamic axes of a model's inputs, with no run of the model.

Read the files in this order:

- `expr`: expressions such as `(h + 1) // 2`, and how to evaluate, store and print them.
- `algebra`: the constructors that simplify expressions, with the help of `polynomial` and `intervals`.
  `float_functions` adds those that must round just as Python or NumPy does.
- `integer_forms` and `float32_forms`: the same roundings, for engines that have no float64.
- `axes`: which axes of which inputs are dynamic, and the limits that a file stores about them.
- `domain`: a large sample of sizes for those axes, on which conditions are evaluated.
- `solver`: decides whether any valid size meets a condition that no sample does. `smt` writes its formulas for Z3.
- `valid_for`: a short description of the sizes for which a model runs.
"""
