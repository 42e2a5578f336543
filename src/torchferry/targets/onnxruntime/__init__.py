"""ONNX with ONNX Runtime's own operators.

Read `fusions.py` first. `attention.py` and `rotary.py` have the fusions, and `heads.py` what they share.
`mlps.py` and `far_scores.py` stand apart. They write standard operators, in forms that plain ONNX files do not get.
"""
