"""Turns a verified float file into a quantized one, and keeps in float32 the layers that would add too much error.

Read `search.py` first: it decides which layers to quantize, on the inputs that `calibration.py` gathers, and
by the measure in `error.py`.
`quantizer.py` is the base of the graph rewriting, and `int8.py` and `fp16.py` hold what ONNX and TFLite share of it.
Each of those two targets has the rest in its own `quantizers.py`, and ONNX's also uses `convolutions.py`.
`calibration_files.py` finds the user's files, and `calibration_reader.py` with `sequence_inputs.py` reads them.
`stated_error.py` is how `verify` judges the result, and `cost.py` measures its size and latency.

int8-dynamic and int4 need no calibration. For those, `weights.py` finds what is stored, `rounding.py` rounds it, and
`weight_search.py` chooses each weight's form, with `token_error.py` as its measure for logits. A target writes the
forms in its own `weight_forms.py`.
"""
