"""Turns a verified float file into one in fp16 or int8, and keeps in float32 the layers that would add too much error.

Read `search.py` first: it decides which layers to quantize, on the inputs that `calibration.py` gathers, and
by the measure in `error.py`.
`quantizer.py` is the base of the graph rewriting, and `int8.py` and `fp16.py` hold what ONNX and TFLite share of it.
Each of those two targets has the rest in its own `quantizers.py`, and ONNX's also uses `convolutions.py`.
`calibration_files.py` finds the user's files, and `calibration_reader.py` with `sequence_inputs.py` reads them.
`stated_error.py` is how `verify` judges the result, and `cost.py` measures its size and latency.
"""
