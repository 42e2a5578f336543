"""Finds the layer at which the values of a wrong file first diverge from those of its reference.

A wrong output says little about the cause, so we compare the activations of both. They do not correspond one to
one: a file fuses layers, changes layouts and has its own names. So each activation of the reference is matched with
the most similar tensor of the file, by value:

    reference      closest tensor in the file
    conv           none, as it is fused with the next     cleared by `batch_norm`
    batch_norm     error 2e-7                             right
    gelu           error 3e-3                             wrong: the divergence
    linear         error 4e-3                             wrong

The search keeps to these rules:

- An activation without a counterpart is no fault in itself. A right activation *clears* all that it was computed
  from, and the first activation that nothing clears is where the fault begins.
- An error that grows as slowly as rounding does is no fault, so there may be no divergence.
- The result only explains a verdict. It never changes one.

All errors here are relative to the scale of the reference's activation, which is its largest magnitude.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchferry.core.arrays import Outputs
from torchferry.core.evidence import Activation, Divergence, LayerComparison
from torchferry.verification.tolerance import RELATIVE, ROUNDING_FACTOR

#: An operation may multiply the error of its inputs by this much. Rounding grows more slowly, and a fault jumps.
_MAX_GROWTH = 10
#: No rounding error is larger than this.
_MAX_ROUNDING_ERROR = 0.05
#: A tensor with a smaller error than this is taken to be the counterpart of an activation, even if it is wrong.
_MAX_COUNTERPART_ERROR = 0.5
#: This many tensors with the closest statistics are compared in full, and as many again whose names fit.
_CANDIDATES = 4
#: Bounds on the search for a tensor's layout, since the permutations grow factorially with the rank.
_MAX_PERMUTED_RANK = 6
_MAX_PERMUTATIONS = 12
#: Stands for infinity and NaN. It is small enough that sums and differences stay finite in float32.
_HUGE = 1e18
#: Magnitudes from here on are taken to be the fill values of a mask. As the scale, they would hide every error.
_MASK_FILL = 1e9


def compare(
    activations: Sequence[Activation],
    perturbed: Sequence[Activation],
    in_file: Sequence[Activation],
    file_outputs: Outputs,
    output: str | None,
) -> tuple[list[LayerComparison], Divergence | None]:
    """Returns the layers that are worth showing to the user, and the divergence if there is one.

    Args:
        activations: Those of the reference.
        perturbed: Those of the reference on ULP-perturbed inputs, which show its own rounding error.
        in_file: Those of the file.
        file_outputs: The outputs of the file, under the reference's names.
        output: Only what leads to this output is compared. None stands for all outputs.
    """
    layers, suspects, matches = _search(activations, perturbed, in_file, file_outputs, output)
    if not suspects:
        return layers, None
    return layers, _locate(activations, suspects, matches)


def first_suspect(
    activations: Sequence[Activation], in_file: Sequence[Activation], file_outputs: Outputs, output: str
) -> Activation | None:
    """Returns the activation of the reference at which the divergence begins. The arguments are those of `compare`."""
    _, suspects, _ = _search(activations, [], in_file, file_outputs, output)
    return activations[suspects[0]] if suspects else None


def _search(
    activations: Sequence[Activation],
    perturbed: Sequence[Activation],
    in_file: Sequence[Activation],
    file_outputs: Outputs,
    output: str | None,
) -> tuple[list[LayerComparison], list[int], _Matches]:
    """Returns the layers that are worth showing, the activations that nothing clears, and all matches."""
    ends = {index for index, activation in enumerate(activations) if _is_output(activation, output)}
    relevant = sorted(index for index in _with_ancestors(activations, ends) if activations[index].array.size)
    matches = _match_all(activations, relevant, perturbed, _FileTensors(in_file), file_outputs)

    right = {index for index, layer in matches.layers.items() if layer.is_right}
    # A constant activation, such as a mask, is right whatever came before it, so it clears nothing else.
    varying = {index for index in right if np.ptp(_finite(activations[index].array)) > 0}
    cleared = right | _with_ancestors(activations, varying)

    worth_showing = right | (matches.identified - cleared)
    layers = [layer for index, layer in matches.layers.items() if index in worth_showing]
    if ends <= cleared:
        return layers, [], matches
    return layers, [index for index in relevant if index not in cleared], matches


def describe(divergence: Divergence | None, layers: Sequence[LayerComparison]) -> str:
    """Puts the result of `compare` into a sentence for the user. It is empty if there is nothing to say."""
    if divergence is None:
        errors = [layer.error for layer in layers if layer.is_right]
        if len(errors) < 2:
            return ""
        return (
            f"No layer is at fault: the error grows slowly, as rounding does, from {errors[0]:.1g} to "
            f"{max(errors):.1g} of the scale over {len(errors)} operations."
        )

    modules = divergence["modules"]
    place = _describe_module(modules[0])
    if len(modules) > 1:
        place += f", which the file fuses with {_describe_module(modules[-1])}"
    if divergence["error_after"] is None:
        return f"The values first diverge in {place}: the file has no tensor like its result."
    return (
        f"The values first diverge in {place}, at the node '{divergence['node']}': the error is "
        f"{divergence['error_before']:.1g} of the scale before it, and {divergence['error_after']:.1g} after it."
    )


def _describe_module(path: str) -> str:
    return f"'{path}'" if path else "the model's own forward"


def _is_output(activation: Activation, output: str | None) -> bool:
    if output is None:
        return bool(activation.outputs)
    return output in activation.outputs


def _with_ancestors(activations: Sequence[Activation], indices: set[int]) -> set[int]:
    """Returns these activations, and all that they were computed from."""
    found = set(indices)
    for index in reversed(range(len(activations))):
        if index in found:
            found.update(activations[index].parents)
    return found


@dataclass
class _Matches:
    """How the reference's activations compare with the file's tensors. All keys are indices of activations."""

    #: The comparison of each activation for which the file has any tensor with as many elements.
    layers: dict[int, LayerComparison] = field(default_factory=dict)
    #: Those whose closest tensor is probably their counterpart, and not just the least bad one.
    identified: set[int] = field(default_factory=set)
    #: The rounding error that each passes on: its own error if it is right, and otherwise that of its inputs.
    carried_error: dict[int, float] = field(default_factory=dict)


def _match_all(
    activations: Sequence[Activation],
    relevant: Sequence[int],
    perturbed: Sequence[Activation],
    file_tensors: _FileTensors,
    file_outputs: Outputs,
) -> _Matches:
    """Finds the counterpart of each relevant activation, and decides whether rounding explains its error."""
    matches = _Matches()
    for index in relevant:
        activation = activations[index]
        closest = file_tensors.closest_to(activation)
        # Another tensor of the file may be right where its output is not.
        error = max(closest.error, _output_error(activation, file_outputs))

        input_error = max((matches.carried_error.get(parent, 0.0) for parent in activation.parents), default=0.0)
        own_rounding = _rounding_error(activations, perturbed, index)
        tolerance = max(RELATIVE, ROUNDING_FACTOR * own_rounding, _MAX_GROWTH * input_error)
        is_right = error <= min(tolerance, _MAX_ROUNDING_ERROR)
        matches.carried_error[index] = error if is_right else input_error

        if closest.tensor is None:
            continue
        matches.layers[index] = LayerComparison(
            activation.name, activation.operation, closest.tensor.name, error, is_right
        )
        if closest.name_fits or error < _MAX_COUNTERPART_ERROR or activation.outputs:
            matches.identified.add(index)
    return matches


def _output_error(activation: Activation, file_outputs: Outputs) -> float:
    """Returns the largest error of the file's outputs that this activation should be, or 0 if there are none."""
    largest = 0.0
    for name in activation.outputs:
        if name in file_outputs and file_outputs[name].shape == activation.array.shape:
            largest = max(largest, _relative_error(file_outputs[name], activation.array))
    return largest


def _rounding_error(activations: Sequence[Activation], perturbed: Sequence[Activation], index: int) -> float:
    """Returns how far an activation moved in the perturbed run, or 0 if that run does not line up with the other."""
    if len(perturbed) != len(activations) or perturbed[index].array.shape != activations[index].array.shape:
        return 0.0
    return _relative_error(perturbed[index].array, activations[index].array)


def _locate(activations: Sequence[Activation], suspects: Sequence[int], matches: _Matches) -> Divergence:
    """Describes the fault that begins at the first suspect.

    If the file fuses that activation with later ones, the fault shows only in the first of them with a counterpart.
    """
    first = suspects[0]
    affected = {first}
    for index in range(first + 1, len(activations)):
        if not affected.isdisjoint(activations[index].parents):
            affected.add(index)
    affected_suspects = [index for index in suspects if index in affected]
    last = next((index for index in affected_suspects if index in matches.identified), first)
    modules = [activations[index].name for index in affected_suspects if index <= last]

    divergence = Divergence(
        modules=list(dict.fromkeys(modules)),
        where=activations[first].where,
        node=None,
        error_before=matches.carried_error[first],
        error_after=None,
    )
    if last in matches.identified:
        divergence["node"] = matches.layers[last].node
        divergence["error_after"] = matches.layers[last].error
    return divergence


class _Closest(NamedTuple):
    """The tensor of the file that is most like an activation."""

    #: None if the file has no tensor with as many elements. The error is then infinite.
    tensor: Activation | None
    error: float
    #: Whether the tensor's name says that it comes from the activation's module.
    name_fits: bool


class _FileTensors:
    """The tensors of a file, indexed so that the counterpart of an activation takes few full comparisons to find."""

    def __init__(self, tensors: Sequence[Activation]) -> None:
        #: Each tensor with its statistics, by the number of its elements.
        self._by_size: dict[int, list[tuple[Activation, np.ndarray]]] = collections.defaultdict(list)
        for tensor in tensors:
            if tensor.array.size:
                self._by_size[tensor.array.size].append((tensor, _statistics(tensor.array)))

    def closest_to(self, activation: Activation) -> _Closest:
        ranked = self._rank_by_statistics(activation.array)
        if not ranked:
            return _Closest(None, np.inf, name_fits=False)

        same_module = [tensor for tensor in ranked if _is_from_module(tensor.name, activation.name)]
        by_name = _closest_of(same_module[:_CANDIDATES], activation, name_fits=True)
        by_value = _closest_of(ranked[:_CANDIDATES], activation, name_fits=False)
        if by_name.tensor is None:
            return by_value
        # The name is the better guide, unless another tensor is closer, and so close that it may be right.
        if by_value.error < by_name.error and by_value.error <= _MAX_ROUNDING_ERROR:
            return by_value
        return by_name

    def _rank_by_statistics(self, array: np.ndarray) -> list[Activation]:
        """Returns the tensors with as many elements as the array, the most similar first."""
        wanted = _statistics(array)
        entries = sorted(self._by_size[array.size], key=lambda entry: np.abs(entry[1] - wanted).sum())
        return [tensor for tensor, _ in entries]


def _closest_of(tensors: Sequence[Activation], activation: Activation, name_fits: bool) -> _Closest:
    compared = [_Closest(tensor, _relative_error(tensor.array, activation.array), name_fits) for tensor in tensors]
    return min(compared, key=lambda closest: closest.error, default=_Closest(None, np.inf, name_fits=False))


def _is_from_module(node: str, module: str) -> bool:
    """For the module a.b, we name a node a.b/Conv. Torch's TorchScript exporter writes /a/b/Conv or /a/a.b/Conv."""
    if not module:
        return False
    return node == module or f"/{module}/" in f"/{node}" or f"/{module.replace('.', '/')}/" in node


def _finite(array: np.ndarray) -> np.ndarray:
    """Returns the array as float32, with huge but finite numbers in place of infinities and NaNs."""
    floats = array.astype(np.float32, copy=False)
    return np.nan_to_num(floats, nan=-_HUGE, posinf=_HUGE, neginf=-_HUGE).clip(-_HUGE, _HUGE)


def _statistics(array: np.ndarray) -> np.ndarray:
    """Returns a cheap fingerprint of the values that is the same in every layout."""
    x = _finite(array)
    return np.array([x.mean(), np.abs(x).mean(), x.max(), x.min()], np.float64)


def _relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest error as a share of the scale, in the layout of `got` that fits best."""
    expected = _finite(expected)
    magnitude = np.abs(expected)
    scale = max(magnitude[magnitude < _MASK_FILL].max(initial=0), 1e-30)
    best = np.inf
    for rearranged in layouts(_finite(got), expected.shape):
        best = min(best, float(np.abs(rearranged - expected).max() / scale))
        if best < RELATIVE:
            break
    return best


def layouts(array: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yields the ways to give the array this shape: first by a plain reshape, and then by transposing it."""
    yield array.reshape(shape)

    squeezed = array.squeeze()
    wanted = tuple(size for size in shape if size != 1)
    if sorted(squeezed.shape) != sorted(wanted) or squeezed.ndim > _MAX_PERMUTED_RANK:
        return
    orders = itertools.permutations(range(squeezed.ndim))
    next(orders)  # the identity, which the reshape has covered
    fitting = (order for order in orders if tuple(squeezed.shape[axis] for axis in order) == wanted)
    for order in itertools.islice(fitting, _MAX_PERMUTATIONS):
        yield squeezed.transpose(order).reshape(shape)
