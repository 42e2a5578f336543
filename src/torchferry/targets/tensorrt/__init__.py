"""ONNX files for one release of TensorRT, which is not needed to write or check them."""
