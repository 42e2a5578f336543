"""ONNX with ONNX Runtime's own operators.

Read `fusions.py` first. `attention.py` and `rotary.py` have the fusions, and `heads.py` what they share.
`mlps.py` stands apart: it writes standard operators, in a form that only this runtime gains by.
"""
