"""`--for opencv`: ONNX that `cv2.dnn` reads and computes rightly. Read `backend.py` first."""
