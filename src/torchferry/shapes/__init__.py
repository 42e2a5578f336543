"""Symbolic sizes: what is known about the dynamic axes of a model's inputs, with no run of the model.

Read the files in this order:

- `expr`: expressions such as `(h + 1) // 2`, and how to evaluate, store and print them.
- `algebra`: the constructors that simplify expressions, with the help of `polynomial` and `intervals`.
- `axes`: which axes of which inputs are dynamic, and the limits that a file stores about them.
- `domain`: a large sample of sizes for those axes, on which conditions are evaluated.
- `valid_for`: a short description of the sizes for which a model runs.
"""
