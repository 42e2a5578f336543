"""The errors with which capture refuses a model. Each says what is wrong, where in the model, and what to do.

The functions return the error and do not raise it. Some errors are stored in the graph, and are raised only if an
output turns out to depend on the value that could not be traced.
"""

from __future__ import annotations

from torchferry.core.errors import ConversionError, MissingOperatorError, list_briefly
from torchferry.core.origin import Origin
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr

#: How many characters of a failed translation's reason are shown. One that comes from a library can run to pages.
_MAX_DETAIL_LENGTH = 120


class UnreplayedRandomness(ConversionError):
    """An output depends on random numbers that are not replayed, so the file could not be verified."""


def missing_operator(name: str, detail: str, where: Origin | None) -> ConversionError:
    """Refuses an operator that has no translation. `detail` says why an attempt failed, and may be empty."""
    is_custom_operator = "::" in name and not name.startswith("torchvision::")
    if is_custom_operator:
        return unknown_kernel(name, where)
    reason = ""
    if detail:
        one_line = " ".join(detail.split())
        reason = f" ({one_line[:_MAX_DETAIL_LENGTH]})"
    hint = "Convert the model without this step, or give an equivalent for the function that holds it with --plugin."
    return MissingOperatorError(f"There is no translation for {name}{reason}.", where, hint)


def unknown_kernel(name: str, where: Origin | None) -> ConversionError:
    """Refuses a custom operator or an extension's function that has no PyTorch equivalent."""
    return ConversionError(
        f"{name} is a compiled kernel, and what it computes cannot be seen.",
        where,
        f'Write it in plain PyTorch, decorate that with @torchferry.replaces("{name}") and pass the file as '
        f"--plugin FILE.py. Or keep it as a custom node, for a plugin of your runtime: --keep-op {name}",
    )


def unknown_ufunc(name: str, where: Origin | None) -> ConversionError:
    """Refuses a compiled function on NumPy arrays for which torch has no counterpart."""
    return ConversionError(
        f"{name} is compiled code on NumPy arrays, and what it computes cannot be seen.",
        where,
        "Write the function that holds this line in plain PyTorch, decorate that with @torchferry.replaces(NAME) "
        "and pass the file as --plugin FILE.py. Or leave out the outputs that need it, with --keep-outputs.",
    )


def raw_memory(where: Origin | None) -> ConversionError:
    """Refuses `data_ptr()` on a tensor that depends on the inputs."""
    return ConversionError(
        "A tensor's memory is handed to compiled code, and what that computes cannot be seen.",
        where,
        "Write the function that holds this line in plain PyTorch, decorate that with @torchferry.replaces(NAME) "
        "and pass the file as --plugin FILE.py. Or keep the function as a custom node: --keep-op NAME",
    )


def random_numbers(name: str, where: Origin | None) -> ConversionError:
    """Refuses a random op whose noise cannot be made the same in the model and in the file."""
    return UnreplayedRandomness(
        f"The model draws random numbers in eval mode ({name}), from a seed or generator of its own, or in a way that "
        "cannot be replayed. So no file can be shown to match it.",
        where,
        "Pass the noise as an input, or switch it off with the model's own option.",
    )


def specialized_value(expression: Expr, where: Origin | None) -> ConversionError:
    """Refuses a guard that specializes a dynamic size, or a number that was read from a tensor."""
    what = "a value computed from the inputs" if expression.data_dependent else f"the size `{expression}`"
    message = (
        f"Python takes {what} as a plain number here, so the file would hold the example's and be wrong for others."
    )
    return _guard_refusal(message, where, expression)


def unexplored_branch(expression: Expr, where: Origin | None, why: str) -> ConversionError:
    """Refuses a branch whose sides cannot both be put in the file. `why` is a clause that ends the sentence."""
    what = "the inputs' values" if expression.data_dependent else f"`{expression}`"
    return _guard_refusal(f"The model branches on {what} here, and {why}.", where, expression)


def false_constraint(condition: Expr, sizes: str, where: Origin | None) -> ConversionError:
    """Refuses a shape constraint that is the tracer's own. `sizes` describes an input that PyTorch takes without it."""
    message = f"The model runs at {sizes}, but this line could be traced only for sizes where `{condition}`."
    return _guard_refusal(message, where, condition)


def _guard_refusal(message: str, where: Origin | None, expression: Expr) -> ConversionError:
    error = ConversionError(message, where, _remedy_for_guard(expression))
    if not expression.data_dependent:
        error.blamed_axes = sorted(expr.axis_names(expression))
    return error


def _remedy_for_guard(expression: Expr) -> str:
    if expression.data_dependent:
        return "Convert the part of the model that comes before or after this line."
    names = list_briefly(sorted(expr.axis_names(expression)))
    return (
        f"Fix or narrow these axes (--dynamic, --range): {names}. Or pass --accept-limits, for a file "
        "that fails elsewhere."
    )


def needs_plain_sizes(where: Origin | None) -> ConversionError:
    """Refuses a step that torch can differentiate, or map with `vmap`, only at sizes that are plain numbers."""
    return ConversionError(
        "PyTorch's gradient or vmap for a step of this line takes dynamic sizes as plain numbers, so the file would "
        "hold the example's and be wrong for others.",
        where,
        "Fix the axes of the tensors that reach this line: leave them out of --dynamic.",
    )


def complex_result(where: Origin | None) -> ConversionError:
    """Refuses a complex value in a place where it cannot be split into its real and imaginary parts."""
    return ConversionError(
        "This complex tensor is an output, or is chosen by a branch, and no target has a complex type.",
        where,
        "Turn it into real numbers with torch.view_as_real; for an output, that can be done in --post.",
    )


def shared_list(name: str, where: Origin | None) -> ConversionError:
    """Refuses a list that a Loop fills, when it is read through a reference that has not seen it grow."""
    return ConversionError(
        f"This loop appends to `{name}` a number of times that varies, and the list is read under another name.",
        where,
        "Return the list from the function that fills it, or fix the loop's length.",
    )


def escaped_loop_value(where: Origin | None) -> ConversionError:
    """Refuses a value of a Loop's body that is used outside it without being one of the Loop's results."""
    return ConversionError(
        "A tensor from inside this loop is used after it, and none of the loop's variables leads to it.",
        where,
        "Keep it in a variable or an attribute, not in a global or a closure; or fix the loop's length.",
    )


def caught_operator_error(name: str, where: Origin | None) -> ConversionError:
    """Refuses an operator that raises for some values, such as `linalg.cholesky`, inside a `try`."""
    return ConversionError(
        f"The model goes on where {name} raises on its values, and a file cannot catch an error.",
        where,
        "With --plugin, give an equivalent that tests with `if`, as on the `info` of linalg's `_ex` functions.",
    )


def unknown_outcome(where: Origin | None) -> ConversionError:
    """Refuses an operator inside a `try`, where it cannot be told for which values it fails."""
    return ConversionError(
        "The model goes on if this line raises, and whether it does depends on the inputs' values.",
        where,
        "With --plugin, give an equivalent that tests with `if`.",
    )


def tensor_as_text(where: Origin | None) -> ConversionError:
    """Refuses the text of a tensor that depends on the inputs, where it is more than a message."""
    return ConversionError(
        "The text of a tensor is used here for more than a message, and a file cannot compute text.",
        where,
        "Convert the part of the model that comes before or after this line.",
    )


def written_array(where: Origin | None) -> ConversionError:
    """Refuses a write that makes a real NumPy array depend on the inputs."""
    return ConversionError(
        "This writes to a tensor that shares its memory with a NumPy array, and reading that array cannot be traced.",
        where,
        "Read the result from the tensor, or call `.numpy()` on it after the write.",
    )


def sparse_operator(name: str, where: Origin | None) -> ConversionError:
    """Refuses an operator that has no decomposition for these sparse tensors."""
    return ConversionError(
        f"There is no translation for {name} on this sparse tensor.",
        where,
        "Give an equivalent for the function that holds this line with --plugin. It can work on `.to_dense()`, or on "
        "the `indices()` and `values()` of a COO tensor after `.coalesce()`.",
    )


def sparse_result(where: Origin | None) -> ConversionError:
    """Refuses a sparse tensor in a place where it cannot be split into its indices and values."""
    return ConversionError(
        "This sparse tensor is changed by a loop, or leaves the model, and no target has a sparse type.",
        where,
        "Fix the loop's length. For an output, call `.to_dense()` in --post.",
    )


def jagged_operator(name: str, where: Origin | None) -> ConversionError:
    """Refuses an operator, or a way of calling one, that has no handler for jagged nested tensors."""
    return ConversionError(
        f"There is no translation for this use of a jagged nested tensor ({name}).",
        where,
        "Do this step on `.values()`, or on `.to_padded_tensor(0)` with a mask.",
    )


def jagged_gaps(where: Origin | None) -> ConversionError:
    """Refuses a jagged nested tensor that has both offsets and lengths, as `torch.nested.narrow` makes."""
    return ConversionError(
        "There is no translation for a jagged nested tensor with gaps between its items.",
        where,
        "Select the rows first: `nested_tensor_from_jagged(padded[mask], lengths=mask.sum(1))`.",
    )


def jagged_result(where: Origin | None) -> ConversionError:
    """Refuses a jagged nested tensor in a place where it cannot be split into its values and offsets."""
    return ConversionError(
        "This nested tensor is an output, or is carried by a loop, and no target has a nested type.",
        where,
        "Use its `.values()` and `.offsets()` there, or `.to_padded_tensor(0)`.",
    )


def written_numpy_view(where: Origin | None) -> ConversionError:
    """Refuses a write that reaches another array through a view which the trace holds as a copy."""
    return ConversionError(
        "This writes to memory that a NumPy view such as `np.flip(a)` or `a[::-1]` shares with another array, which is "
        "read later. Such a write cannot be traced.",
        where,
        "Call `.copy()` on the view, or assign the result to the array that is read.",
    )


def active_observer(where: Origin | None) -> ConversionError:
    """Refuses a fake quantization of training that still adapts its scale to each input."""
    return ConversionError(
        "An observer of quantization-aware training is still on here, so every call changes the model's scales.",
        where,
        "Freeze them before converting: model.apply(torch.ao.quantization.disable_observer)",
    )


def quantized_operator(name: str, where: Origin | None) -> ConversionError:
    """Refuses an operator on quantized tensors that has no float form."""
    hint = "Keep this step in float: dequantize in front of it, and set `qconfig = None` on its module."
    return ConversionError(f"There is no translation for {name} on quantized tensors.", where, hint)


def run_time_scale(name: str, where: Origin | None) -> ConversionError:
    """Refuses an operator on a quantized tensor whose scale was computed from the inputs."""
    return ConversionError(
        f"{name} takes or gives a quantized tensor whose scale depends on the inputs.",
        where,
        "Call .dequantize() on the tensor first, or quantize it with a fixed scale.",
    )


def faulty_kernel(name: str, where: Origin | None) -> ConversionError:
    """Refuses a quantized operator for which PyTorch's own result is not what its weights say."""
    return ConversionError(
        f"PyTorch's own {name} is wrong here: its result is not that of its weights, so the model itself is broken.",
        where,
        "Keep this layer in float, with `qconfig = None`. For a transposed convolution, it is enough to set "
        'torch.backends.quantized.engine = "fbgemm" before the model is quantized or loaded.',
    )
