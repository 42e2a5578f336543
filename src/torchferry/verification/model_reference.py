"""A PyTorch model as the reference, with the variations of a run that are as right as the plain one.

A file cannot match the model bit for bit, as its runtime rounds differently and may break ties differently. To learn
how much that can matter, we make the model itself do both. `tolerance` turns the results into a tolerance.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchferry.compat import torch_private
from torchferry.core.arrays import Feed, Outputs
from torchferry.core.errors import InputRejected
from torchferry.core.evidence import Activation
from torchferry.sources.bound_model import BoundModel
from torchferry.verification import activations, kept_ops, probe_values
from torchferry.verification.followed_roundings import FollowedRoundings
from torchferry.verification.followed_run import FollowedRun
from torchferry.verification.quantization_noise import QuantizationNoise
from torchferry.verification.reference import refusal_for_second_run
from torchferry.verification.time_limit import time_limit
from torchferry.verification.tolerance import ABSOLUTE, RELATIVE

#: With more bytes of weights than this, a changed copy of them all would take too much memory.
_LARGE_MODEL_BYTES = 2**29
_LARGE_WEIGHT_BYTES = _LARGE_MODEL_BYTES // 1024
#: Layers that read their weight in their own `forward`, so that hooks can change it just for that call.
_PLAIN_LAYERS = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
#: Functions whose result depends on how ties between scores are broken.
_RANKING_FUNCTIONS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median", "nms"}
#: Those that PyTorch documents to return the first of equal scores.
_FIRST_OF_EQUALS = {"argmax", "argmin", "max", "min"}
#: How ties are broken in each run: 1 raises later scores, -1 raises earlier ones, and 0 moves them at random.
_TIE_SLOPES = (1, -1, 0, 0, 0, 0, 0, 0, 0, 0)
#: About the relative error of rounding to bfloat16, which has 8 significant bits.
_BFLOAT16_ROUNDING = 2**-9
#: How many runs get noise in every activation.
_NOISY_RUNS = 3
#: The most runs with quantization noise. An output of one element needs this many to show how far it can move.
_QUANTIZATION_RUNS = 32
#: The noise repeats after this many elements. It is prime, so that it lines up with no axis.
_NOISE_PERIOD = 4099
#: A run is given up after this many times the slowest so far, but not before this many seconds. A probe has up to 8
#: times the example's elements, which takes attention 64 times as long.
_PATIENCE_FACTOR = 200
_PATIENCE_SECONDS = 10.0

_WeightChange = Callable[[Tensor], Tensor]


class ModelReference:
    """A `Reference` that runs the user's model.

    With `kept`, its outputs include the arguments and results of the kept custom operators (see `kept_ops`).
    """

    def __init__(self, bound_model: BoundModel, kept: bool = False) -> None:
        self.bound_model = bound_model
        self.example = bound_model.example
        self.axes = bound_model.axes
        self.samples = bound_model.samples
        self._watches_kept_ops = kept
        self._torch_random = torch.Generator().manual_seed(3)
        self._random = np.random.default_rng(3)
        self._slowest_seconds = 0.0
        self.observed_calls = bound_model.observed_calls
        self.expected = bound_model.expected
        if kept:  # the earlier runs lack the tensors of the kept operators
            self.observed_calls = []
            with rejections_as_refusals():
                self.expected = self.run(self.example)

    def run(self, feed: Feed) -> Outputs:
        start = time.perf_counter()
        with self.bound_model.isolated_run():
            outputs = self._evaluate(feed)
        self._slowest_seconds = max(self._slowest_seconds, time.perf_counter() - start)
        return outputs

    def ulp_perturbed(self, feed: Feed) -> Iterator[Outputs]:
        """The cheapest runs come first, as one or two settle most comparisons."""
        runs: list[Callable[[Feed], Outputs]] = []
        if probe_values.has_floats(feed):
            runs += [self._with_perturbed_inputs] * 2
        if self.bound_model.bfloat16_names:
            runs.append(self._with_bfloat16_rounding)
        runs += [self._with_perturbed_weights, self._in_float64]
        runs += [self._with_perturbed_weights] * 6
        return self._those_that_run(runs, feed)

    def with_rounding_noise(self, feed: Feed) -> Iterator[Outputs]:
        """Noise in the inputs alone takes half the time, and mostly settles it. Zeros have no last bit to move."""
        runs: list[Callable[[Feed], Outputs]] = []
        if any(array.dtype.kind == "f" and array.any() for array in feed.values()):
            runs += [self._with_perturbed_inputs] * 2
        runs += [self._with_perturbed_activations] * _NOISY_RUNS
        return self._those_that_run(runs, feed)

    @property
    def is_quantized(self) -> bool:
        return self.bound_model.is_quantized

    def with_quantization_noise(self, feed: Feed) -> Iterator[Outputs]:
        count = _QUANTIZATION_RUNS if self.is_quantized else 0
        return self._those_that_run([self._with_moved_roundings] * count, feed)

    def following(self, feed: Feed, file_tensors: Iterable[np.ndarray]) -> FollowedRun:
        with self.bound_model.isolated_run(), FollowedRoundings(file_tensors) as mode:
            outputs = self._evaluate(feed)
        return FollowedRun(feed | outputs, mode.saw_all, mode.first_unfollowed)

    def with_ties_broken(self, feed: Feed) -> Iterator[Outputs]:
        """Yields nothing for a model that ranks nothing."""
        for slope in _TIE_SLOPES:
            try:
                with self.bound_model.isolated_run(), _TieBreakingMode(slope, self._torch_random) as mode:
                    outputs = self._evaluate(feed)
            except InputRejected:
                continue
            if not mode.saw_ranking:
                return
            yield outputs

    def activations(self, feed: Feed) -> list[Activation]:
        return activations.record_activations(self.bound_model, feed, self._patience())

    def _those_that_run(self, runs: Sequence[Callable[[Feed], Outputs]], feed: Feed) -> Iterator[Outputs]:
        """Leaves out the variants that fail, as many models do in float64. That can only make a tolerance tighter."""
        for run in runs:
            try:
                with self.bound_model.isolated_run():
                    outputs = run(feed)
            except InputRejected:
                continue
            yield outputs

    def _patience(self) -> float | None:
        """Returns the seconds that a run may take, or None until one has been timed."""
        if not self._slowest_seconds:
            return None
        return max(_PATIENCE_SECONDS, _PATIENCE_FACTOR * self._slowest_seconds)

    # The methods below must be called inside `BoundModel.isolated_run`, which also restores the weights that they
    # change.

    def _evaluate(self, feed: Feed) -> Outputs:
        with time_limit(self._patience()):
            if not self._watches_kept_ops:
                return self.bound_model.evaluate(feed)
            with kept_ops.watching(self.bound_model.compat.kernels) as kept_tensors:
                return self.bound_model.evaluate(feed) | kept_tensors

    def _with_perturbed_activations(self, feed: Feed) -> Outputs:
        with _RoundingNoiseMode(self._torch_random):
            return self._with_perturbed_inputs(feed)

    def _with_moved_roundings(self, feed: Feed) -> Outputs:
        with QuantizationNoise(self._torch_random):
            return self._evaluate(feed)

    def _with_perturbed_inputs(self, feed: Feed) -> Outputs:
        return self._evaluate(probe_values.ulp_perturbed_feed(feed, self._random))

    def _with_bfloat16_rounding(self, feed: Feed) -> Outputs:
        """Moves each bfloat16 output by its rounding error, which the float32 array that holds it does not show."""
        outputs = self._evaluate(feed)
        for name, array in outputs.items():
            if name in self.bound_model.bfloat16_names:
                outputs[name] = array * (1 + _BFLOAT16_ROUNDING)
        return outputs

    def _with_perturbed_weights(self, feed: Feed) -> Outputs:
        """Perturbs the inputs as well."""
        with _changed_weights(self.bound_model, self._perturb_weight):
            return self._with_perturbed_inputs(feed)

    def _perturb_weight(self, weight: Tensor) -> Tensor:
        if weight.dtype == torch.bfloat16:  # NumPy has no such type
            return weight
        perturbed = weight.clone(memory_format=torch.contiguous_format).numpy(force=True)
        probe_values.perturb_in_place(perturbed, self._random)
        return torch.from_numpy(perturbed).to(weight.device)

    def _in_float64(self, feed: Feed) -> Outputs:
        doubled = {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in feed.items()}
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with _changed_weights(self.bound_model, Tensor.double), _Float64Mode():
                return self._evaluate(doubled)
        finally:
            torch.set_default_dtype(default_dtype)


@contextlib.contextmanager
def rejections_as_refusals() -> Iterator[None]:
    """For a block that runs the model only on inputs that it has accepted before. Turns a failure into a refusal."""
    try:
        yield
    except InputRejected as rejection:
        raise refusal_for_second_run(rejection) from rejection.__cause__


@contextlib.contextmanager
def _changed_weights(bound_model: BoundModel, change: _WeightChange) -> Iterator[None]:
    """Applies `change` to every weight. The enclosing `BoundModel.isolated_run` restores them.

    To save memory in a large model, each large weight is changed only while its layer runs.
    """
    weights = bound_model.snapshot.weights()
    is_large_model = sum(weight.nbytes for weight in weights) > _LARGE_MODEL_BYTES
    deferred: dict[int, Tensor] = {}  # the original data of each weight that hooks will change, by the weight's id

    with contextlib.ExitStack() as hooks:
        if is_large_model:
            for layer in bound_model.model.modules():
                if type(layer) in _PLAIN_LAYERS and layer.weight.nbytes > _LARGE_WEIGHT_BYTES:
                    deferred[id(layer.weight)] = layer.weight.detach()
                    hooks.enter_context(layer.register_forward_pre_hook(_weight_hook(deferred, change)))
                    hooks.enter_context(layer.register_forward_hook(_weight_hook(deferred, Tensor.detach)))
        for weight in weights:
            if id(weight) not in deferred:
                _set_weight(weight, weight.detach(), change)
        yield


def _weight_hook(originals: Mapping[int, Tensor], change: _WeightChange) -> Callable[..., None]:
    """Returns a module hook that sets each of the module's weights in `originals` to `change` of its original."""

    def hook(module: torch.nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=False):
            if id(weight) in originals:
                _set_weight(weight, originals[id(weight)], change)

    return hook


def _set_weight(weight: Tensor, original: Tensor, change: _WeightChange) -> None:
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = change(original)


class _Float64Mode(TorchFunctionMode):
    """Gives the model float64 wherever it asks for float32 explicitly."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(argument: Any) -> Any:
            return torch.float64 if argument is torch.float32 else argument

        if function is Tensor.float:
            function = Tensor.double
        widened_kwargs = {name: widen(value) for name, value in (kwargs or {}).items()}
        return function(*map(widen, args), **widened_kwargs)


class _RoundingNoiseMode(TorchFunctionMode):
    """Moves each float that a function computes by up to one ULP, as a runtime with other kernels would.

    Whole numbers stay as they are, since they may be labels or masks.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._directions = torch.randint(-1, 2, (_NOISE_PERIOD,), generator=generator, dtype=torch.float32)
        self._offset = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not _is_dense_float(result):
            return result
        operands = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if _is_dense_float(leaf)]
        # To ask for a weight's address would count as a write, and copy what it shares with the snapshot.
        memory = torch_private.storage_identity(result)
        is_view = any(torch_private.storage_identity(operand) == memory for operand in operands)
        if is_view or not operands:  # nothing was rounded, and the memory may be the model's own
            return result

        count = result.numel()
        self._offset = (self._offset + count + 1) % _NOISE_PERIOD
        missing_periods = (self._offset + count - len(self._directions)) // _NOISE_PERIOD + 1
        if missing_periods > 0:
            self._directions = torch.cat([self._directions, self._directions[:_NOISE_PERIOD].repeat(missing_periods)])
        directions = self._directions[self._offset : self._offset + count].view(result.shape).to(result.device)
        is_fraction = result.frac().ne_(0)
        one = is_fraction.new_ones(())
        return result.mul_(torch.addcmul(one, is_fraction, directions, value=torch.finfo(result.dtype).eps).to(one))


def _is_dense_float(value: object) -> bool:
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.is_floating_point() and value.layout == torch.strided and not value.is_nested


class _TieBreakingMode(TorchFunctionMode):
    """Moves the scores that go into each ranking function, so little that only ties and near ties change order."""

    def __init__(self, slope: int, generator: torch.Generator) -> None:
        """`slope` is one of `_TIE_SLOPES`."""
        super().__init__()
        self._slope = slope
        self._generator = generator
        self.saw_ranking = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").partition(".")[0]  # without an overload, such as ".default"
        position = _position_of_scores(name, args, kwargs)
        if position is None or _has_one_right_result(name, args[position], kwargs):
            return function(*args, **kwargs)

        self.saw_ranking = True
        scores = args[position]
        # In float64 the small moves are not rounded away. But nms needs scores of the same dtype as its boxes.
        moved = self._move(scores, scores if name == "nms" else scores.double())
        result = function(*args[:position], moved, *args[position + 1 :], **kwargs)
        if not isinstance(result, tuple):
            return result

        values = result[0]
        indices = result[1]
        if not scores.is_floating_point():
            values = values.round()
        return type(result)((values.to(scores.dtype), indices))

    def _move(self, scores: Tensor, widened: Tensor) -> Tensor:
        """Returns `widened`, with each score moved by up to half of its reach, up or down."""
        if self._slope:
            directions = torch.linspace(-1, 1, scores.numel()) * self._slope
        else:
            directions = torch.rand(scores.numel(), generator=self._generator) * 2 - 1

        reach = 0.25  # integers that differ keep their order, and round back to what they were
        if scores.is_floating_point():  # the smallest tolerance that an output gets
            reach = (widened.abs().nan_to_num(posinf=0) * RELATIVE).clamp(min=ABSOLUTE)
        return widened + reach / 2 * directions.view(scores.shape).to(widened)


def _has_one_right_result(name: str, scores: Tensor, kwargs: Mapping[str, Any]) -> bool:
    """Whether PyTorch specifies how ties are broken, and the scores are whole numbers, which no runtime rounds."""
    if name not in _FIRST_OF_EQUALS and not kwargs.get("stable"):
        return False
    return not scores.is_floating_point() or bool((scores == scores.round()).all())


def _position_of_scores(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """Returns which positional argument holds the scores, or None if the call ranks nothing."""
    if name not in _RANKING_FUNCTIONS:
        return None
    # Without a dimension, these return no indices, so ties do not matter.
    has_dim = "dim" in kwargs or (len(args) > 1 and isinstance(args[1], int))
    if name in ("max", "min", "median") and not has_dim:
        return None
    position = 1 if name == "nms" else 0
    if position < len(args) and torch.is_tensor(args[position]):
        return position
    return None
