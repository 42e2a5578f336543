"""A fusion for ONNX Runtime declines where it does not know a rank."""

import onnx_ir as ir

from torchferry.graph.operators import OWN_DOMAIN
from torchferry.targets.onnxruntime import fusions


def op_types_after_fusing(text):
    model = ir.from_onnx_text(f'<ir_version: 8, opset_import: ["": 18, "{OWN_DOMAIN}": 1]> {text}')
    fusions.fuse(model)
    return {node.op_type for node in model.graph}


def test_attention_with_a_mask_of_unknown_rank_stays():
    graph = f"""g (float[1,2,3,4] q, bool[] mask) => (float[1,2,3,4] y) {{
        y = {OWN_DOMAIN}.Attention <scale: float = 0.5> (q, q, q, mask)
    }}"""
    assert op_types_after_fusing(graph) == {"Attention"}


def test_a_rotary_embedding_with_angles_of_unknown_rank_stays():
    graph = """g (float[1,2,3,4] x, float[] angles) => (float[1,2,3,4] y)
        <int64[2] halves = {2, 2}, float[3,4] cosines, float[3,4] sines> {
        both = Concat <axis = -1> (angles, angles)
        cosines = Cos(both)
        sines = Sin(both)
        first, second = Split <axis = 3> (x, halves)
        negated = Neg(second)
        rotated = Concat <axis = 3> (negated, first)
        left = Mul(x, cosines)
        right = Mul(rotated, sines)
        y = Add(left, right)
    }"""
    assert "RotaryEmbedding" not in op_types_after_fusing(graph)
    assert "RotaryEmbedding" in op_types_after_fusing(
        graph.replace("float[3,4] sines", "float[3,4] sines, float[3,4] both")
    )
