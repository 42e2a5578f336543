"""ONNX with ONNX Runtime's own operators."""
