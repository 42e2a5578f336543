"""Reading, building, editing and writing ONNX graphs. Nothing here knows of PyTorch or of a target."""
