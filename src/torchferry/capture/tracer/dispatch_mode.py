"""Sees every aten operator that a run executes, and gives each result a term."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture import ops, refusals
from torchferry.capture.ir.builder import BOOL, DOUBLE, FLOAT, INT64, GraphBuilder, RandomOperator, Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import RANDOM, REFUSED, Node, Value
from torchferry.capture.ops import random_ops
from torchferry.capture.ops.movement import reshape_back
from torchferry.capture.symbolic.guards import GuardRecorder
from torchferry.capture.symbolic.sym_node import SymNode, expression, hint, is_symbolic, wrap
from torchferry.capture.tracer import torch_lib
from torchferry.capture.tracer.aliasing import AliasTracker, View
from torchferry.compat import torch_private
from torchferry.compat.kernels import Kernels
from torchferry.compat.torch_private import SymbolicShapeTensor, tree_leaves, tree_map
from torchferry.core.errors import ConversionError
from torchferry.core.patching import patched
from torchferry.shapes import algebra as sym
from torchferry.shapes import expr
from torchferry.shapes.expr import Expr, Sym

aten = torch.ops.aten
Args = Sequence[Any]
Kwargs = dict[str, Any]

_UNSET_MEMORY = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_CHECKS = {"_assert_tensor_metadata", "_assert_async", "_assert_scalar", "_linalg_check_errors"}
_UNSEEN = {"detach_", "requires_grad_", "record_stream", *_CHECKS}
_COPY_OR_VIEW = {"contiguous", "reshape", "flatten"}
_DEEPEST = 12  # decompositions within each other


class Recorder(torch_private.DispatchMode):
    """An operator is translated by our own rule or recipe, else by torch_lib, else through torch's decomposition."""

    def __init__(self, builder: GraphBuilder, guards: GuardRecorder, aliases: AliasTracker, kernels: Kernels) -> None:
        super().__init__()
        self.builder, self.guards, self.aliases, self.kernels = builder, guards, aliases, kernels
        #: The function mode, which recipes and decompositions in Python need for their sizes.
        self.function_mode: Any = contextlib.nullcontext()
        self.is_paused = False
        #: Whether random numbers are recorded, and not refused.
        self.replays = False
        self._disguising = False
        self._open: list[Any] = []
        self._refusals = itertools.count()
        builder.require, builder.origin = guards.require, guards.here
        builder.specialize = lambda value: guards.specialize(value, guards.hints(value))

    def number(self, value: Sym, known: Any = None) -> Any:
        """What the model gets for an expression."""
        return wrap(SymNode(self.guards, value, self.guards.hints(value) if known is None else known))

    def sizes(self, tensor: Tensor) -> list[Any]:
        with self.untraced():
            dims, real = self.aliases.dims(tensor), tensor.shape
        return [self.number(size, known) if isinstance(size, Expr) else known for size, known in zip(dims, real)]

    def item(self, tensor: Tensor) -> Any:
        with self.untraced():
            known = tensor.item()
            if not self.aliases.depends_on_inputs(tensor):
                return known
            kind = type(known)
            term = self.builder.cast(
                self.builder.reshape(self.aliases.value_of(tensor), []), {int: INT64, bool: BOOL}.get(kind, DOUBLE)
            )
        value = expr.make("item", kind, term) if term.content is None else term.content.item()
        if expr.is_data_dependent(value):
            self.guards.hints.known[value] = known
        return self.number(value, known)

    def depends_on_inputs(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return self.aliases.depends_on_inputs(value)
        return is_symbolic(value) and value.node.is_symbolic()

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        """Inside the block, torch is plain torch."""
        with torch_private.no_function_modes(), torch_private.no_dispatch_modes():
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the block nothing is recorded. Unlike `untraced`, it need not nest with the model's own blocks."""
        with patched(self, "is_paused", True), patched(self.guards, "active", False):
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if self.is_paused:
            return operator(*tree_map(hint, args), **tree_map(hint, kwargs or {}))
        disguising, self._disguising = self._disguising, False
        try:
            with torch_private.no_function_modes():
                args, kwargs = tree_map(_plain, (args, kwargs or {}))
                result = self._call(operator, args, kwargs or {})
                return tree_map(self._disguised, result) if disguising else result
        finally:
            self._disguising = disguising

    def _call(self, operator: Any, args: Args, kwargs: Kwargs) -> Any:
        name = torch_private.name_of(operator)
        if "::" in name and operator not in self._open and (kernel := self.kernels.for_operator(name, operator)):
            return self.record_as(operator, kernel, args, kwargs)
        if name in _UNSEEN or name.startswith("profiler::"):
            return operator(*tree_map(hint, args), **kwargs)
        if name in ("item", "_local_scalar_dense"):
            return self.item(args[0])
        rule, recipe = ops.RULES.get(name), ops.DECOMPOSITIONS.get(name)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and not ops.has_translation(
            name.removesuffix("_")
        )
        if is_random and self.replays:
            result = self.record_as(operator, random_ops.decompose, (self._noise, name, *args), kwargs)
            if result is not NotImplemented:
                return result
        live = is_random or any(map(self.depends_on_inputs, tree_leaves((args, kwargs))))
        if any(written for _, _, written, _ in torch_private.parameters_of(operator)):
            return self._mutate(operator, name, args, kwargs, live, is_random)
        if recipe and (live or name in ops.VIEW_DECOMPOSITIONS):
            if name in ops.CHECKED_DECOMPOSITIONS:
                if self.guards.is_caught() and not name.endswith("_ex"):
                    raise refusals.caught_operator_error(name, self.guards.here())
                self._run(operator, None, args, kwargs)
            result = self.record_as(operator, recipe, *_bound(operator, args, kwargs))
            if result is not NotImplemented:
                return result
        result = self._run(operator, rule, args, kwargs)
        if not live:
            return self._constant(operator, name, args, kwargs, result)
        if is_random:
            return self.refused(result, args, refusals.random_numbers(name, self.guards.here()))
        try:
            return self._translated(operator, name, args, kwargs, result)
        except RandomOperator as reason:
            if self.replays:
                return self._decomposed(operator, name, args, kwargs, result, reason)
            return self.refused(result, args, refusals.random_numbers(name, self.guards.here()))
        except Untranslatable as reason:
            return self._decomposed(operator, name, args, kwargs, result, reason)

    def _noise(self, kind: str, shape: Sequence[Any]) -> Tensor:
        frame, dims = self.guards.frames[-1], [expression(size) for size in shape]
        frame.draws += 1
        with self.untraced():
            inputs = (self.builder.literal(dims, INT64), *filter(None, (each.iteration for each in self.guards.frames)))
            node = Node(RANDOM, inputs, {"kind": kind, "offset": random_ops.table_offset()}, self.guards.here())
            result = random_ops.replayed_noise(kind, [hint(size) for size in shape])
            [term] = self.builder.intern_node((RANDOM, frame.history, frame.draws, *inputs), node, [(FLOAT, dims)])
            self.aliases.bind(result, term)
        return result

    def record_as(self, operator: Any, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Runs Python code that stands for an operator, and records what that does."""
        self._open.append(operator)
        try:
            with torch_private.function_modes_enabled(), self.function_mode, self:
                return function(*args, **kwargs)
        finally:
            self._open.pop()

    def _run(self, operator: Any, rule: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            return operator(*tree_map(hint, args), **tree_map(hint, kwargs))
        except Exception:
            # The rule notes the conditions on sizes, and so tells which other sizes would fail as well.
            with contextlib.suppress(Exception):
                self._apply(
                    operator, rule, args, kwargs, next(filter(torch.is_tensor, tree_leaves(args)), torch.empty(0))
                )
            raise

    def _apply(
        self, operator: Any, rule: Any, args: Args, kwargs: Kwargs, result: Tensor, first: Value | None = None
    ) -> list[Any]:
        if result.dtype not in DTYPES:
            raise Untranslatable(f"a tensor of {result.dtype}")
        is_complex = any(torch.is_tensor(x) and x.is_complex() for x in (result, *tree_leaves(args)))
        rule = ops.COMPLEX_RULES.get(torch_private.name_of(operator), rule) if is_complex else rule
        given, options = _bound(operator, args, kwargs) if rule else (args, kwargs)
        operands = [first] * bool(first) + tree_map(self._operand, list(given[bool(first) :]))
        options = tree_map(self._operand, options)
        self.builder.dtype = DTYPES[result.dtype]
        terms = rule(self.builder, *operands, **options) if rule else None
        if terms is None:
            if is_complex or (function := torch_private.torch_lib_function(operator)) is None:
                raise Untranslatable("complex numbers" if is_complex else "")
            operands = tree_map(self._operand, list(args))
            if torch.Tag.pointwise in operator.tags and result.is_floating_point():
                operands = [self.builder.cast(x) if isinstance(x, Value) and x.dtype != BOOL else x for x in operands]
            options = tree_map(self._operand, kwargs)
            if "dtype" in options or not any(map(torch.is_tensor, tree_leaves(args))):
                options["dtype"] = result.dtype
            terms = torch_lib.translate(self.builder, function, [first or operands[0], *operands[1:]], options)
        return list(terms) if isinstance(terms, list | tuple) else [terms]

    def _translated(self, operator: Any, name: str, args: Args, kwargs: Kwargs, result: Any) -> Any:
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not outputs:
            raise Untranslatable("")
        terms = self._apply(operator, ops.RULES.get(name), args, kwargs, outputs[0])
        if len(terms) != len(outputs):
            raise Untranslatable("")
        for term, output in zip(terms, outputs):
            self.recount(term, output)
        terms = [term and self.fitted(term, output) for term, output in zip(terms, outputs)]
        tests = self.aliases.depends_on_layout(args[0]) if name in _COPY_OR_VIEW else []
        if args and result is args[0]:
            if terms[0] is self.aliases.value_of(result) and not tests:
                return result
            outputs = [result := aten.alias(result)]
        for index, (output, term) in enumerate(zip(outputs, terms)):
            if term is None:
                self.refused(
                    output, args, refusals.missing_operator(f"result {index} of {name}", "", self.guards.here())
                )
            else:
                self.aliases.bind(output, term, self._view(operator, name, args, kwargs, output, index))
        if tests:
            self.aliases.doubt(args[0], result, tests)
        return result

    def recount(self, term: Value | None, real: Tensor) -> None:
        """Cuts a new tensor, or fills it with zeros, to the counts that this run pretends."""
        for axis, size in enumerate(term.dims if term and term.rank == real.dim() else ()):
            if (count := self.guards.forced_sizes.get(size, real.shape[axis])) != real.shape[axis]:
                zeros = real.new_zeros(*real.shape[:axis], count, *real.shape[axis + 1 :])
                real.data = torch.cat([real, zeros], axis).narrow(axis, 0, count).clone()

    def fitted(self, term: Value, real: Tensor) -> Value:
        """The real result gives a term its dtype, checks its shape, and tells the sizes that follow no formula."""
        hints, mismatch = self.guards.hints, Untranslatable(f"its translation has the shape {term.dims}")
        if term.rank != real.dim():
            raise mismatch
        for size, known in zip(term.dims, real.shape):
            try:
                if hints(size) != known and not self.guards.was_forced:
                    raise mismatch
            except KeyError:
                hints.known[size] = known
        return self.builder.cast(term, DTYPES[real.dtype])

    def _view(self, operator: Any, name: str, args: Args, kwargs: Kwargs, output: Tensor, index: int) -> View | None:
        if not args or not isinstance(args[0], Tensor) or not torch_private.shares_memory(output, args[0]):
            return None
        rule, inverse = ops.RULES.get(name), ops.INVERSES.get(name)
        like = torch.empty(0, dtype=output.dtype)
        rest, parent = [torch.empty(0, dtype=args[0].dtype), *args[1:]], self.aliases.cell(args[0])

        def read(term: Value) -> Value:
            return self._apply(operator, rule, rest, kwargs, like, term)[index]

        def write(old: Value, new: Value) -> Value:
            assert inverse is not None
            return inverse(self.builder, old, new, *tree_map(expression, _bound(operator, rest, kwargs)[0][1:]))

        if (
            rule is None
            and not self.aliases.depends_on_inputs(args[0])
            and not any(map(is_symbolic, tree_leaves(args)))
        ):
            shape = args[0].shape

            def gather(term: Value) -> Value:
                places = tree_leaves(operator(torch.arange(shape.numel()).view(shape), *args[1:], **kwargs))[index]
                return self.builder.Gather(self.builder.reshape(term, [-1]), self.aliases.constant(places))

            return View(parent, gather, None)
        return View(parent, read, write if inverse else None, inverse is reshape_back)

    def _constant(self, operator: Any, name: str, args: Args, kwargs: Kwargs, result: Any) -> Any:
        if name in _UNSET_MEMORY:
            result.zero_()  # so that no garbage ends up in a file
        for index, output in enumerate(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if not any(output is arg for arg in tree_leaves(args)):
                self.aliases.bind(output, None, self._view(operator, name, args, kwargs, output, index))
        return result

    def _decomposed(
        self, operator: Any, name: str, args: Args, kwargs: Kwargs, result: Any, reason: Untranslatable
    ) -> Any:
        if operator not in self._open and len(self._open) < _DEEPEST:
            if composite := torch_private.composite_of(operator):
                return self._composite(operator, composite, args, kwargs)
            if decomposition := torch_private.decomposition_of(operator):
                with contextlib.suppress(RuntimeError, TypeError, NotImplementedError, AssertionError):
                    if (found := self.record_as(operator, decomposition, args, kwargs)) is not NotImplemented:
                        return found
        error = refusals.missing_operator(name, str(reason), self.guards.here())
        if not any(map(torch.is_tensor, tree_leaves(result))):
            raise error
        return self.refused(result, args, error, by_data=torch.Tag.dynamic_output_shape in operator.tags)

    def _composite(self, operator: Any, composite: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        dims = [size for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) for size in self.aliases.dims(x)]
        self._open.append(operator)
        try:
            if any(isinstance(size, Expr) for size in dims):
                disguised = tree_map(self._disguised, (args, kwargs))
                try:
                    self._disguising = True
                    with self:
                        return tree_map(_plain, composite(*disguised[0], **disguised[1]))
                except RuntimeError:  # this part of torch cannot do with symbolic sizes
                    for size in dims:
                        self.builder.specialize(size)
                finally:
                    self._disguising = False
            with self:
                return composite(*args, **kwargs)
        finally:
            self._open.pop()

    def _disguised(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dims = self.aliases.dims(value)
        strides = [sym.product(dims[axis + 1 :]) for axis in range(len(dims))]
        return SymbolicShapeTensor(value, *([self.number(size) for size in sizes] for sizes in (dims, strides)))

    def _mutate(self, operator: Any, name: str, args: Args, kwargs: Kwargs, live: bool, is_random: bool) -> Any:
        declared = torch_private.parameters_of(operator)
        given = dict(zip((parameter for parameter, *_ in declared), args)) | kwargs
        written = [parameter for parameter, _, is_written, _ in declared if is_written]
        targets = tree_leaves([given.get(parameter) for parameter in written])
        reshapes = torch.Tag.inplace_view in operator.tags
        pure = ops.functional_form(name, by_keyword=written[0] in kwargs)
        if pure is not None and (reshapes or (live and not is_random)):
            options = {key: value for key, value in kwargs.items() if key not in written}
            news = tree_leaves(self.record_as(operator, pure, args, options))
            for target, new in zip(targets, news):
                self._assign(target, new, reshapes or (target.shape != new.shape and written[0] in kwargs))
            return targets[0] if len(targets) == 1 else tuple(targets)
        result = operator(*tree_map(hint, args), **tree_map(hint, kwargs))
        error = (
            refusals.random_numbers(name, self.guards.here())
            if is_random
            else refusals.missing_operator(name, "", self.guards.here())
        )
        for target in filter(torch.is_tensor, targets):
            self.aliases.write(target, self._refusal(error, target, self.aliases.dims(target)) if live else None)
        return self.refused(result, args, error) if live and not any(result is target for target in targets) else result

    def take_over(self, target: Tensor, source: Tensor) -> None:
        """`target.data = source`."""
        self.aliases.rebind(target, source)
        with torch.inference_mode(target.is_inference()):
            target.data = source if target.is_inference() == source.is_inference() else source.detach().clone()

    def by_rule(self, name: str, function: Callable[..., Tensor], args: Args, kwargs: Kwargs) -> Tensor:
        """Records a call that the dispatcher would turn a symbolic number of into a plain one."""
        with self.untraced():
            result = function(*tree_map(hint, args), **kwargs)
            self.builder.dtype = DTYPES[result.dtype]
            term = ops.RULES[name](self.builder, *tree_map(self._operand, args), **kwargs)
            self.aliases.bind(result, self.fitted(term, result))
        return result

    def _operand(self, value: Any) -> Any:
        return self.aliases.value_of(value) if isinstance(value, Tensor) else expression(value)

    def _assign(self, target: Tensor, new: Tensor, reshapes: bool) -> None:
        if reshapes:
            self.take_over(target, new)
            return
        dims, term = self.aliases.dims(target), self.builder.cast(self.aliases.value_of(new), DTYPES.get(target.dtype))
        self.aliases.write(target, self.builder.expand(term, dims))
        if target.shape != new.shape:
            raise RuntimeError(f"A result of shape {new.shape} cannot be written to a tensor of shape {target.shape}.")
        target.copy_(new)

    def refused(self, result: Any, args: Args, error: ConversionError, by_data: bool = False) -> Any:
        """A result's sizes are known only if nothing can move them. Otherwise, using them is refused too."""
        operands = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf) or is_symbolic(leaf)]
        moving = by_data or any(
            is_symbolic(x) or any(isinstance(size, Expr) for size in self.aliases.dims(x)) for x in operands
        )
        for output in filter(torch.is_tensor, tree_leaves(result)):
            term = self._refusal(error, output, [None] * output.dim() if moving else output.shape)
            self.guards.hints.known.update({size: known for size, known in zip(term.dims, output.shape) if moving})
            self.aliases.bind(output, term)
        return result

    def _refusal(self, error: ConversionError, real: Tensor, dims: Sequence[Sym]) -> Value:
        node = Node(REFUSED, attrs={"error": error})
        return self.builder.intern_node(
            (REFUSED, str(error), next(self._refusals), tuple(dims)), node, [(DTYPES.get(real.dtype, FLOAT), dims)]
        )[0]


def _plain(value: Any) -> Any:
    """Takes off what C++ put around our tensors and numbers."""
    if isinstance(value, SymbolicShapeTensor):
        return vars(value)["behind"]
    return wrap(value.node) if is_symbolic(value) else value


def _bound(operator: Any, args: Args, kwargs: Kwargs) -> tuple[list[Any], Kwargs]:
    """With every default filled in, as the dispatcher leaves those out."""
    declared = torch_private.parameters_of(operator)
    positional = [
        *args,
        *(kwargs.get(name, default) for name, keyword, _, default in declared[len(args) :] if not keyword),
    ]
    return positional, {name: kwargs.get(name, default) for name, keyword, _, default in declared if keyword}
