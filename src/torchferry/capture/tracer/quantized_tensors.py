"""Records the operators that take or give torch's quantized tensors, and those that quantize a weight.

The model keeps its real quantized tensors. The graph value of each is the floats that it stands for. An operator is
traced in its float form, and the result is rounded to the scale and zero point of the real result:

    y = torch.ops.quantized.add(a, b, 0.1, 5)       y holds DequantizeLinear(QuantizeLinear(Add(a, b), 0.1, 5), 0.1, 5)

So the real result's scale must be the same for every input on this path. To keep that true, a quantized tensor is
never joined with another path's or carried by a Loop, and one whose scale was computed from the inputs can only be
dequantized.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchferry.capture import ops, refusals
from torchferry.capture.ir.values import Value
from torchferry.capture.ops import quantization
from torchferry.capture.ops.quantized_dynamic import dynamic_grid
from torchferry.capture.ops.quantized_layers import FLOAT_FORMS
from torchferry.capture.tracer.operator_call import OperatorCall
from torchferry.capture.tracer.view_tree import TensorState, identity_view
from torchferry.compat import quantized_operators
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import shares_memory, tree_map
from torchferry.shapes import algebra as sym

if TYPE_CHECKING:
    from torchferry.capture.tracer.dispatch_mode import Recorder

_QUANTIZING = {"quantize_per_tensor", "quantize_per_channel", "quantize_per_tensor_dynamic"}
_FROM_LEVELS = {"_make_per_tensor_quantized_tensor", "_make_per_channel_quantized_tensor"}
_READING_PARAMETERS = {
    "q_scale", "q_zero_point", "qscheme", "q_per_channel_scales", "q_per_channel_zero_points", "q_per_channel_axis",
}  # fmt: skip
#: On a weight these are recorded too, although their result is a constant, so that the file stores the levels.
_GIVING_WEIGHTS = {
    "dequantize", "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine",
    "_fake_quantize_learnable_per_tensor_affine", "_fake_quantize_learnable_per_channel_affine",
    "quantized_decomposed::dequantize_per_tensor", "quantized_decomposed::dequantize_per_channel",
    "quantized_decomposed::fake_quant_per_channel",
}  # fmt: skip
#: An average often lies exactly between two levels. Computed on floats, rounding noise would decide such a tie.
_AVERAGING = ("avg_pool", "upsample_bilinear", "mean")
#: With a number as an operand, these first round it to a multiple of the tensor's scale.
_ADDING = {"quantized::add", "quantized::add_relu", "quantized::add_scalar", "quantized::add_scalar_relu"}
#: With a number as an operand, these compute the result's scale from it.
_RESCALING = _ADDING | {"quantized::mul", "quantized::mul_relu", "quantized::mul_scalar", "quantized::mul_scalar_relu"}
#: PyTorch's kernels for these can be plainly wrong: oneDNN's transposed convolution unless it has as many input as
#: output channels, and PReLU where it changes the scale.
_OFTEN_FAULTY = ("quantized::conv_transpose", "quantized::prelu")
#: With fewer elements, the node that dequantizes a weight costs about as much as it saves.
_SMALLEST_INT8_WEIGHT = 512


class QuantizedTensors:
    """The part of a `Recorder` that handles quantization. The recorder calls it with the tracer's modes off."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._aliases = recorder.aliases
        self._op = recorder.builder
        #: Whether the run has rounded something that depends on the inputs to a quantization scale.
        self.rounds_activations = False
        self._with_run_time_scale: set[TensorState] = set()

    def record(self, call: OperatorCall) -> Any:
        """Returns what the model gets, or NotImplemented for a call that is to be recorded like any other."""
        if call.name in ("to", "_to_copy", "type_as") and self._is_int8_weight(call.args[0]):
            return self._cast_weight(call)
        quantized = [leaf for leaf in call.leaves if isinstance(leaf, Tensor) and leaf.is_quantized]
        rounds = quantized_operators.rounds(call.name)
        if not quantized and not rounds and call.name not in _GIVING_WEIGHTS and call.name not in _FROM_LEVELS:
            return NotImplemented
        if call.name == "fused_moving_avg_obs_fake_quant":
            return self._observe_and_fake_quantize(call)
        if not any(map(self._recorder.depends_on_inputs, call.leaves)):
            return self._on_constants(call)

        self.rounds_activations |= rounds
        has_run_time_scale = any(self._aliases.state_of(x).root in self._with_run_time_scale for x in quantized)
        if (has_run_time_scale and call.name != "dequantize") or self._rescales_by_input(call):
            raise refusals.run_time_scale(call.name, self._recorder.guards.current_origin())
        if call.name in _QUANTIZING or call.name in _FROM_LEVELS:
            return self._quantize(call)
        if not quantized:
            return NotImplemented
        if call.name in _READING_PARAMETERS:
            return call.run()
        if call.name in ("dequantize", "int_repr"):
            return self._unwrap(call)
        return self._by_float_form(call.with_defaults())

    def _rescales_by_input(self, call: OperatorCall) -> bool:
        if call.name not in _RESCALING:
            return False
        numbers = [x for x in call.args if not (isinstance(x, Tensor) and x.is_quantized)]
        return any(map(self._recorder.depends_on_inputs, numbers))

    def _on_constants(self, call: OperatorCall) -> Any:
        weight = call.args[0]
        if call.name not in _GIVING_WEIGHTS or not isinstance(weight, Tensor) or weight.dim() < 2:
            return NotImplemented
        if weight.is_quantized:
            return self._unwrap(call)
        return self._recorder.translator.translate(call, call.run())

    def _is_int8_weight(self, x: Tensor) -> bool:
        if not isinstance(x, Tensor):  # autograd casts a Python number like a tensor
            return False
        is_large_matrix = x.dtype == torch.int8 and x.dim() >= 2 and x.numel() >= _SMALLEST_INT8_WEIGHT
        return is_large_matrix and x.layout == torch.strided and not self._aliases.depends_on_inputs(x)

    def _cast_weight(self, call: OperatorCall) -> Any:
        """Weight-only schemes cast their levels and scale them later. Folded, they would take four times the room."""
        result = call.run()
        if result.dtype != torch.float32:
            return NotImplemented
        grid = quantization.Grid.of(self._op, 1.0, 0, *quantization.LEVELS[torch.qint8])
        self._aliases.bind(result, quantization.dequantize(self._op, self._aliases.value_of(call.args[0]), grid))
        return result

    def _observe_and_fake_quantize(self, call: OperatorCall) -> Any:
        """Handles the fused operator of quantization-aware training, whose switches are buffers."""
        x, is_observing, is_rounding, _, _, scale, zero_point, _, low, high, axis, per_channel, _ = (
            call.with_defaults().args
        )
        if is_observing.item():
            if self._aliases.depends_on_inputs(x):
                raise refusals.active_observer(self._recorder.guards.current_origin())
            call.run()  # It sets the scale from a weight, which is the same in every call.
        if not is_rounding.item():
            return self._trace(torch.clone, x)
        if per_channel:
            return self._trace(torch.fake_quantize_per_channel_affine, x, scale, zero_point, axis, low, high)
        return self._trace(torch.fake_quantize_per_tensor_affine, x, scale, zero_point, low, high)

    def _trace(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._recorder.record_as(None, function, args, kwargs)

    def _quantize(self, call: OperatorCall) -> Any:
        """Handles an operator that makes a quantized tensor of a plain one."""
        op = self._op
        x, *parameters = call.args
        result = call.run()
        if not isinstance(result, Tensor) or result.dtype not in quantization.LEVELS:
            return NotImplemented
        value = self._aliases.value_of(x)
        low, high = quantization.LEVELS[result.dtype]
        if call.name == "quantize_per_tensor_dynamic":
            reduce_range = parameters[1] and torch.backends.quantized.engine != "qnnpack"
            grid = dynamic_grid(op, value, low, high, reduce_range)
        else:
            scale, zero_point = map(self._recorder.translator.operand, parameters[:2])
            axis = parameters[2] if "per_channel" in call.name else None
            grid = quantization.Grid.of(op, scale, zero_point, low, high, axis)

        levels = value if call.name in _FROM_LEVELS else quantization.quantize(op, value, grid)
        self._aliases.bind(result, quantization.dequantize(op, levels, grid))
        if grid.scale.const_value is None or grid.zero_point.const_value is None:
            self._with_run_time_scale.add(self._aliases.state_of(result))
        return result

    def _unwrap(self, call: OperatorCall) -> Any:
        """Handles an operator that gives the floats of quantized tensors, or their levels."""
        result = call.run()
        for source, output in zip(tensors_in(call.args), tensors_in(result), strict=True):
            value = self._aliases.value_of(source)
            if call.name == "int_repr":
                value = quantization.quantize(self._op, value, quantization.grid_of(self._op, source))
            self._aliases.bind(output, self._recorder.translator.fit_to_real(value, output))
        return result

    def _by_float_form(self, call: OperatorCall) -> Any:
        form = _float_form(call)
        if form is None:
            error = refusals.quantized_operator(call.name, self._recorder.guards.current_origin())
            result = call.run()
            if call.written_parameters() or not tensors_in(result):
                raise error
            return self._recorder.refused(result, call.args, error)

        if "upsample" in call.name:
            _, channels, *sizes = self._aliases.dims(call.args[0])
            self._op.require(sym.any_of(sym.eq(channels, 1), sym.gt(sym.product(sizes), 1)))
            quantized_operators.check_resize(call.name, call.args[0])

        # The float form goes first. It must see the arguments before a write, and notes the shape constraints.
        args, kwargs = tree_map(self._as_floats, (_with_numbers_rounded(call), call.kwargs))
        floats = self._trace(form, *args, **kwargs)
        result = self._recorder.run_operator(call, None)
        if call.name.startswith(_OFTEN_FAULTY) and not _agrees(result, floats):
            return self._recorder.refused(result, call.args, refusals.faulty_kernel(call.name, self._op.origin()))
        if _is_in_place(call):
            self._aliases.write(call.args[0], self._rounded(floats, result))
            return result
        if result is call.args[0] and self._aliases.value_of(floats) is not self._aliases.value_of(result):
            result = result.view_as(result)  # It returned its argument, but only at these sizes.

        for output, traced in zip(tensors_in(result), tensors_in(floats), strict=True):
            if output is not call.args[0]:
                self._bind(call, output, traced)
        return result

    def _as_floats(self, arg: Any) -> Any:
        """Returns a float tensor that the tracer takes for an alias of a quantized one."""
        if not isinstance(arg, Tensor) or not arg.is_quantized:
            return arg
        floats = arg.dequantize().contiguous()
        view = None
        if self._aliases.depends_on_inputs(arg):
            view = identity_view(self._aliases.state_of(arg), is_reshape=True)
        self._aliases.bind(floats, self._aliases.value_of(arg), view)
        return floats

    def _bind(self, call: OperatorCall, output: Tensor, traced: Tensor) -> None:
        """Gives a real result the value of the float form's."""
        aliases = self._aliases
        if not output.is_quantized:
            aliases.bind(output, self._recorder.translator.fit_to_real(aliases.value_of(traced), output))
        elif any(shares_memory(output, x) for x in tensors_in(call.args)):
            aliases.bind(output, aliases.value_of(traced), identity_view(aliases.state_of(traced), is_reshape=True))
        else:
            aliases.bind(output, self._rounded(traced, output))

    def _rounded(self, traced: Tensor, real: Tensor) -> Value:
        """The value of a float tensor, rounded to the grid of a real quantized one."""
        self.rounds_activations = True
        value = self._aliases.value_of(traced)
        self._recorder.translator.fit_to_real(value, real.int_repr())  # This checks the shape.
        return quantization.round_to_grid(self._op, value, quantization.grid_of(self._op, real))


def _agrees(result: Tensor, floats: Tensor) -> bool:
    """Whether a real result is within a step of its float form's."""
    rounded = torch.quantize_per_tensor(floats, result.q_scale(), result.q_zero_point(), result.dtype)
    return bool(((rounded.int_repr().int() - result.int_repr().int()).abs() <= 1).all())


def _is_in_place(call: OperatorCall) -> bool:
    """The schema of `quantized::relu6` does not say that it may write to its argument."""
    return bool(call.written_parameters()) or (call.name == "quantized::relu6" and call.args[1])


def _float_form(call: OperatorCall) -> Callable[..., Any] | None:
    """The function that computes the call's result on floats, without a write. None if there is none."""
    if call.name in FLOAT_FORMS:
        is_old_overload = call.name.startswith("quantized::conv") and len(call.args) > 5
        return None if is_old_overload else FLOAT_FORMS[call.name]
    if "::" in call.name or "empty" in call.name or call.name in ("copy_", "equal", "resize_", "set_"):
        return None
    written = call.written_parameters()
    if written:
        is_plain_write = written == ["self"] and not call.has_tag(torch.Tag.inplace_view)
        return ops.functional_form(call.name, by_keyword=False) if is_plain_write else None
    if any(part in call.name for part in _AVERAGING):
        return _on_levels(call)
    return call.operator


def _on_levels(call: OperatorCall) -> Callable[..., Tensor]:
    """Makes an average work on whole numbers, whose ties are exact, and go to the even side as in PyTorch."""
    real = call.args[0]
    scale = real.q_scale()
    # Only the 2-D pools for channels-first images round with the zero point added, which decides what is even.
    adds_zero_point = "avg_pool2d" in call.name and not real.is_contiguous(memory_format=torch.channels_last)
    offset = real.q_zero_point() % 2 if adds_zero_point else 0

    def average(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        steps = call.operator((x / scale).round(), *args, **kwargs)
        return ((steps + offset).round() - offset) * scale

    return average


def _with_numbers_rounded(call: OperatorCall) -> list[Any]:
    if call.name not in _ADDING or len(call.args) != 2:
        return list(call.args)
    scale = next(x for x in tensors_in(call.args) if x.is_quantized).q_scale()
    return [x if isinstance(x, Tensor) and x.is_quantized else round(float(x) / scale) * scale for x in call.args]
