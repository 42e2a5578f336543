"""ONNX files for one release of TensorRT. Writing them needs no TensorRT, but where it is installed, it tries them.

Read `backend.py` first. Then:

- What a release takes: `releases.toml`, `supported_ops.py` and `restrictions.py`.
- Passes over the lowered graph: `branches.py`, `nested_branches.py`, `loops.py` and `narrow_integers.py`. They share
  `rewiring.py` and `size_formulas.py`.
- The real TensorRT: `engine.py` and `profile.py` in our process, `worker.py` and `gpu.py` in its own.
- `quantizers.py` writes its form of int8, and `review.py` is `check --for tensorrt`.
"""
