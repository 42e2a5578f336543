"""ONNX with ONNX Runtime's own operators.

Read `fusions.py` first. `attention.py` and `rotary.py` have the fusions, and `heads.py` what they share.
"""
