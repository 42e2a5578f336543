"""Builds a translated graph in TensorFlow, and saves it as a frozen graph or a SavedModel.

It runs only in the worker, so that the user's process never imports TensorFlow. The nodes are already TensorFlow's
operators, so all but control flow are calls of `tf.raw_ops`.
"""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from torchferry.graph import files
from torchferry.graph.operators import attribute_values
from torchferry.targets.tensorflow.names import valid_name
from torchferry.targets.tensorflow.variables import Variables

#: The name of the string constant that holds our metadata.
METADATA_NODE = "torchferry/metadata"

#: The TensorFlow tensor that has been built for each value.
Tensors = dict[ir.Value, tf.Tensor]

v1 = tf.compat.v1


def write(graph: str, path: str, metadata: str, frozen: bool, with_variables: bool) -> None:
    """Reads the translated graph from the file `graph`, and saves it at `path`.

    Both formats are written as in 1.x, which 2.x reads too. A frozen graph also has the control flow of 1.x.
    """
    source = files.load(Path(graph)).graph
    if frozen:
        v1.disable_control_flow_v2()
    else:
        v1.enable_control_flow_v2()
    with tf.Graph().as_default() as tf_graph:
        names = _reserve_names(tf_graph, source, frozen)
        variables = Variables(source.initializers.values() if with_variables else ())
        inputs, outputs = _build_main_graph(source, names, variables.read())
        tf.constant(metadata, name=_exactly(METADATA_NODE))
        meta_graph = v1.train.export_meta_graph(
            saver_def=variables.saver_def(), strip_default_attrs=True, collection_list=[v1.GraphKeys.GLOBAL_VARIABLES]
        )
        for node in meta_graph.graph_def.node:
            node.attr.pop("_output_shapes", None)
            node.attr.pop("debug_name", None)  # of a variable; an old release would reject it
        if frozen:
            Path(path).write_bytes(meta_graph.graph_def.SerializeToString())
        else:
            _write_saved_model(Path(path), meta_graph, inputs, outputs)
    variables.save(Path(path))


def _reserve_names(tf_graph: tf.Graph, source: ir.Graph, frozen: bool) -> dict[ir.Value, str]:
    """Returns the node name of each input and output, and keeps other nodes from taking it.

    A frozen graph is fed by node names, so they stay as they are. A SavedModel has the true names in its signature.
    """
    names = {}
    for value in dict.fromkeys([*source.inputs, *source.outputs]):
        names[value] = str(value.name) if frozen else tf_graph.unique_name(valid_name(value.name))
    for name in (*names.values(), METADATA_NODE):
        tf_graph.unique_name(name)
    return names


def _exactly(name: str) -> str:
    """TensorFlow takes a name that ends in a slash as it is, even if it has been reserved."""
    return f"{name}/"


def _write_saved_model(
    folder: Path, meta_graph: meta_graph_pb2.MetaGraphDef, inputs: Tensors, outputs: Tensors
) -> None:
    signature = v1.saved_model.build_signature_def(
        _tensor_infos(inputs), _tensor_infos(outputs), method_name=tf.saved_model.PREDICT_METHOD_NAME
    )
    meta_graph.meta_info_def.tags.append("serve")
    meta_graph.signature_def["serving_default"].CopyFrom(signature)
    saved_model = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[meta_graph])
    folder.mkdir(exist_ok=True)
    (folder / "saved_model.pb").write_bytes(saved_model.SerializeToString())


def _tensor_infos(tensors: Tensors) -> dict[str | None, meta_graph_pb2.TensorInfo]:
    return {value.name: v1.saved_model.build_tensor_info(tensor) for value, tensor in tensors.items()}


def _dtype(value: ir.Value) -> tf.DType:
    assert value.dtype is not None
    return tf.as_dtype(value.dtype.numpy())


def _shape(value: ir.Value) -> tf.TensorShape:
    if value.shape is None:
        return tf.TensorShape(None)
    return tf.TensorShape([size if isinstance(size, int) else None for size in value.shape])


def _build_main_graph(source: ir.Graph, names: dict[ir.Value, str], weights: Tensors) -> tuple[Tensors, Tensors]:
    """Builds the graph in TensorFlow's default graph, and returns the tensors of its inputs and of its outputs."""
    inputs = {value: v1.placeholder(_dtype(value), _shape(value), _exactly(names[value])) for value in source.inputs}
    outputs = {}
    for value, result in zip(source.outputs, _build_graph(source, inputs | weights)):
        if value in inputs:
            outputs[value] = inputs[value]
        else:
            outputs[value] = tf.identity(result, _exactly(names[value]))
    return inputs, outputs


def _build_graph(graph: ir.Graph, visible: Tensors, is_branch: bool = False) -> list[tf.Tensor]:
    """Builds the nodes and returns the outputs. `visible` has the graph's inputs and the values of outer graphs."""
    tensors = dict(visible)

    def tensor_of(value: Any) -> tf.Tensor:
        if value not in tensors:
            tensors[value] = tf.constant(value.const_value.numpy(), name=valid_name(value.name))
        return tensors[value]

    for node in graph:
        inputs = [tensor_of(x) for x in node.inputs]
        if node.op_type == "Identity":
            results = inputs
        elif node.op_type == "If":
            results = _build_if(node, inputs[0], tensors)
        elif node.op_type == "While":
            results = _build_while(node, inputs, tensors)
        else:
            if is_branch and node.op_type == "Reshape":
                inputs[0] = _with_size_hidden(inputs[0], _shape(node.outputs[0]))
            results = _build_raw_op(node, inputs)
        tensors.update(zip(node.outputs, results))
    return [tensor_of(x) for x in graph.outputs]


def _with_size_hidden(x: tf.Tensor, reshaped: tf.TensorShape) -> tf.Tensor:
    """Copies the operand of a Reshape in a branch, if that fixes its one dynamic size, as [?, 4] to [2, 4] does.

    On loading a SavedModel, Grappler may drop such a Reshape, and then take the size to be 2 outside the branch too.
    That would decide the very test that leads here, such as whether a model's state is still empty.
    """
    if x.shape.rank is None or not reshaped.is_fully_defined():
        return x
    dynamic_axes = [axis for axis, size in enumerate(x.shape.as_list()) if size is None]
    if len(dynamic_axes) != 1:
        return x
    [axis] = dynamic_axes
    return tf.gather(x, tf.range(tf.shape(x)[axis]), axis=axis)


def _build_if(node: ir.Node, condition: tf.Tensor, visible: Tensors) -> list[tf.Tensor]:
    branches = attribute_values(node)
    results = v1.cond(
        tf.reshape(condition, []),
        lambda: _build_graph(branches["then_branch"], visible, is_branch=True),
        lambda: _build_graph(branches["else_branch"], visible, is_branch=True),
        strict=True,
        name=valid_name(node.name),
    )
    return list(results)


def _build_while(node: ir.Node, inputs: list[tf.Tensor], visible: Tensors) -> list[tf.Tensor]:
    """The first carried value is the condition. A carried value keeps its rank, but its sizes may change."""
    body = attribute_values(node)["body"]
    shape_invariants = [_rank_only(x.shape) for x in inputs]

    def iteration(*carried: tf.Tensor) -> list[tf.Tensor]:
        results = _build_graph(body, visible | dict(zip(body.inputs, carried)))
        return [tf.ensure_shape(x, shape) if x.shape.rank is None else x for x, shape in zip(results, shape_invariants)]

    name = valid_name(node.name)
    return list(v1.while_loop(lambda condition, *_: condition, iteration, inputs, shape_invariants, name=name))


def _rank_only(shape: tf.TensorShape) -> tf.TensorShape:
    return tf.TensorShape(None if shape.rank is None else [None] * shape.rank)


def _build_raw_op(node: ir.Node, inputs: list[Any]) -> list[tf.Tensor]:
    attrs = attribute_values(node)
    match node.op_type:
        case "Cast":
            attrs = {"DstT": _dtype(node.outputs[0])}
        case "RandomUniform" | "RandomStandardNormal":
            attrs = {"dtype": _dtype(node.outputs[0])}
        case "ConcatV2":
            *parts, axis = inputs
            inputs = [parts, axis]
        case "Squeeze":
            attrs = {"axis": attrs["squeeze_dims"]}
    # ONNX stores a bool attribute as an int, which TensorFlow rejects.
    for definition in v1.get_default_graph().op_def_for_type(node.op_type).attr:
        if definition.type == "bool" and definition.name in attrs:
            attrs[definition.name] = bool(attrs[definition.name])
    # The functions in `tf.raw_ops` take keywords only.
    raw_op = getattr(tf.raw_ops, node.op_type)
    named_inputs = dict(zip(inspect.signature(raw_op).parameters, inputs))
    results = raw_op(**named_inputs, **attrs, name=valid_name(node.name))
    return list(results) if isinstance(results, list | tuple) else [results]
