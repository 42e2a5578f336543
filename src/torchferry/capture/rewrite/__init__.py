"""Recompiles functions of the model, so that plain Python keeps symbolic sizes symbolic.

Torch's modes see every operation on a tensor, but not `int(h * 0.5)`, `range(n)` or `table[h]`. Python turns the size
into a plain number there, which specializes the graph. A function in which that happens is compiled again from its
source, with its calls and subscripts going through interceptors, and the model is traced again.

Read `function_rewriter` first, then `interceptors` for what the new code calls, and `containers` for subscripts.
`joined_calls` lets the paths through a plain function join at its return.
"""
