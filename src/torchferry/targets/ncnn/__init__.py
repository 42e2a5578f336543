"""The ncnn target: a `.param` file of built-in layers, and a `.bin` file of their weights.

ncnn has no batch axis, no integers, no shapes as values, and at most four axes. So a lowered graph is not renamed node
by node, but interpreted: `translation.py` runs it on symbolic tensors, and records the layers that do the same. Read:

- `translation.py`, the driver, and `known_values.py`, which computes constants and sizes at once.
- `network.py` and `size_expressions.py`, with which layers are recorded.
- `tensors.py` and `batch.py`: how a tensor of any rank lies in a blob, and where its batch is.
- The rules: `movement.py`, `slicing.py`, `elementwise.py`, `indexing.py`, `reductions.py`, `products.py`,
  `convolution.py`, `images.py`, `recurrent.py` and `size_values.py`. `supported_ops.py` lists their operators.
- `fusions.py`, and then `writer.py` with its table in `layer_types.py`. `rounding.py` is for a second try.
"""
