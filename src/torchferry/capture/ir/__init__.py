"""The intermediate representation that traces record: ONNX operators on values with symbolic shapes.

It differs from `onnx_ir` in two ways. There is no graph object, only values that refer to the nodes that compute them.
And equal computations are one object, in all the traces of a model, so that traces are cheap to compare and to merge.
`capture.to_onnx` writes it out as an ONNX graph.

Read `values` first, then `builder`, which makes the values and calls on the other modules for each new node.
"""
