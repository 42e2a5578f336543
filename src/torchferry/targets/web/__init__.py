"""`--for web`: ONNX that is verified in onnxruntime-web under Node.js. `webgpu.py` is `check --for webgpu`."""
