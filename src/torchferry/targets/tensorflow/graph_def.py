"""In TensorFlow's worker: builds and saves a graph whose nodes are already TensorFlow's own operators."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from torchferry.graph.operators import attribute_values

METADATA = "torchferry/metadata"

v1 = tf.compat.v1


def write(graph: str, path: str, metadata: str, frozen: bool) -> None:
    """Both are in the form of 1.x, which 2.x reads too. A frozen graph also has its control flow in that form."""
    source = ir.load(graph).graph
    (v1.disable_control_flow_v2 if frozen else v1.enable_control_flow_v2)()
    with tf.Graph().as_default() as built:
        names = {x: str(x.name) if frozen else _plain(x.name) for x in (*source.inputs, *source.outputs)}
        names = {x: name if frozen else built.unique_name(name) for x, name in names.items()}
        for name in (*names.values(), METADATA):
            built.unique_name(name)  # keeps other nodes off it; a name that ends in a slash is then taken as it is
        inputs = {x: v1.placeholder(x.dtype and x.dtype.numpy(), _shape(x), f"{names[x]}/") for x in source.inputs}
        results = _build(source, dict(inputs))
        outputs = {
            x: inputs[x] if x in inputs else tf.identity(y, f"{names[x]}/") for x, y in zip(source.outputs, results)
        }
        tf.constant(metadata, name=f"{METADATA}/")
        saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
        meta = saved.meta_graphs.add()
        meta.CopyFrom(v1.train.export_meta_graph(strip_default_attrs=True, collection_list=["none"]))
    for node in meta.graph_def.node:
        node.attr.pop("_output_shapes", None)
    if frozen:
        Path(path).write_bytes(meta.graph_def.SerializeToString())
        return
    meta.meta_info_def.tags.append("serve")
    with built.as_default():
        ends = ({x.name: v1.saved_model.build_tensor_info(y) for x, y in end.items()} for end in (inputs, outputs))
        signature = v1.saved_model.build_signature_def(*ends, method_name=tf.saved_model.PREDICT_METHOD_NAME)
    meta.signature_def["serving_default"].CopyFrom(signature)
    Path(path).mkdir(exist_ok=True)
    Path(path, "saved_model.pb").write_bytes(saved.SerializeToString())


def _plain(name: str | None) -> str:
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name or "").strip("_/-") or "node"


def _shape(value: ir.Value) -> Any:
    return tf.TensorShape(None if value.shape is None else [n if isinstance(n, int) else None for n in value.shape])


def _build(graph: ir.Graph, tensors: dict[Any, Any]) -> list[Any]:
    def tensor(value: Any) -> Any:
        if value not in tensors:
            tensors[value] = tf.constant(value.const_value.numpy(), name=_plain(value.name))
        return tensors[value]

    for node in graph:
        results = _node(node, [tensor(x) for x in node.inputs], tensors)
        tensors.update(zip(node.outputs, results))
    return [tensor(x) for x in graph.outputs]


def _node(node: ir.Node, inputs: list[Any], tensors: dict[Any, Any]) -> list[Any]:
    attrs, name = attribute_values(node), _plain(node.name)
    match node.op_type:
        case "Identity":
            return inputs
        case "If":
            sides = [lambda side=attrs[f"{side}_branch"]: _build(side, dict(tensors)) for side in ("then", "else")]
            return list(v1.cond(tf.reshape(inputs[0], []), *sides, strict=True, name=name))
        case "While":
            body = attrs["body"]
            shapes = [tf.TensorShape(None if x.shape.rank is None else [None] * x.shape.rank) for x in inputs]

            def turn(*carried: Any) -> list[Any]:
                results = _build(body, tensors | dict(zip(body.inputs, carried)))
                return [tf.ensure_shape(x, shape) if x.shape.rank is None else x for x, shape in zip(results, shapes)]

            return list(v1.while_loop(lambda going, *_: going, turn, inputs, shapes, name=name))
        case "Cast":
            attrs = {"DstT": tf.as_dtype(node.outputs[0].dtype and node.outputs[0].dtype.numpy())}
        case "ConcatV2":
            inputs = [inputs[:-1], inputs[-1]]
        case "Squeeze":
            attrs = {"axis": attrs["squeeze_dims"]}
    definition = v1.get_default_graph().op_def_for_type(node.op_type)
    flags = {each.name for each in definition.attr if each.type == "bool"}
    function = getattr(tf.raw_ops, node.op_type)
    arguments = dict(zip(inspect.signature(function).parameters, inputs))
    results = function(**arguments, **{key: bool(x) if key in flags else x for key, x in attrs.items()}, name=name)
    return list(results) if isinstance(results, list | tuple) else [results]
