"""Helpers on ONNX graphs that know nothing of PyTorch."""
