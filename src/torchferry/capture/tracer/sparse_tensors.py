"""Traces sparse tensors, which no target has, as the dense tensors that they store.

The model gets real sparse tensors. Beside each, the tracker keeps its `Entries`, which are ordinary traced tensors:

    a = torch.sparse_coo_tensor(edges, weights, (n, n))     # The entries of `a` are `edges` and `weights`.
    y = torch.sparse.mm(a, x)                               # A gather and a scatter on those are traced.

An operator first runs for real. That raises what PyTorch raises, and shows the layout and the dtype of the result.
Then its decomposition from `ops/sparse.py` is traced.

The tracker keeps these things true:

- In the alias tracker, a sparse tensor that depends on the inputs holds a refused value with its symbolic sizes. So
  code that knows nothing of entries cannot compute with it.
- A constant sparse tensor is not tracked. Its entries are read at each use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchferry.capture import ops, refusals
from torchferry.capture.ir.builder import Untranslatable
from torchferry.capture.ir.dtypes import DTYPES
from torchferry.capture.ir.values import REFUSED, Node, Value
from torchferry.capture.ops import sparse, sparse_entries
from torchferry.capture.ops.sparse_entries import COMPRESSED_AXES, Entries
from torchferry.capture.symbolic import python_data
from torchferry.capture.symbolic.sym_node import expression
from torchferry.capture.tracer.operator_call import OperatorCall
from torchferry.compat import sparse_checks, torch_private
from torchferry.compat.tensor_trees import tensors_in
from torchferry.compat.torch_private import tree_leaves

if TYPE_CHECKING:
    from torchferry.capture.tracer.dispatch_mode import Recorder

#: These answer the same for every input.
_STATIC_PROPERTIES = {"sparse_dim", "dense_dim", "_dimI", "_dimV"}
#: These return their argument itself where it needs no change, which does not depend on sizes.
_CASTS = {"to", "type_as"}


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout in sparse_checks.LAYOUTS


def is_involved(call: OperatorCall) -> bool:
    """Whether the operator takes a sparse tensor or is there to make one."""
    makes_one = "sparse" in call.name and "::" not in call.name
    operands = call.args[0] if call.args and isinstance(call.args[0], list) else call.args
    return makes_one or any(map(is_sparse, operands))


class SparseTracker:
    """Knows the entries of each sparse tensor of one trace. The `Recorder` owns it, and calls it with its modes off."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: By tensor identity, the entries and the value that stood for the tensor when they were bound.
        self._tracked: dict[int, tuple[Entries, Value]] = {}

    def record(self, call: OperatorCall) -> Any:
        """Carries out and records a call, or returns NotImplemented to have it treated like one on dense tensors."""
        if call.name in _STATIC_PROPERTIES:
            return call.run()
        full_call = call.with_defaults()
        args = [self._as_entries(arg) for arg in full_call.args]
        is_constant = not any(map(self._depends_on_inputs, tree_leaves((args, call.kwargs))))
        if call.written_parameters():
            return NotImplemented if is_constant else self._record_write(call, args[0])
        if is_constant:  # If the model writes to the result of `values()`, the alias tracker finds that by its memory.
            return call.run() if any(map(is_sparse, call.leaves)) else NotImplemented

        decompose = ops.SPARSE_DECOMPOSITIONS.get(call.name)
        if decompose is None or any(map(is_sparse, tree_leaves(args))):
            return self._refuse(call, args)
        real = self._recorder.run_operator(call, None)
        if call.name in _CASTS and real is call.args[0]:
            return real
        result = self._recorder.record_as(call.operator, decompose, args, full_call.kwargs)
        if result is not NotImplemented:
            result = self._recorder.record_as(call.operator, _in_form_of, (real.layout, real.dtype, result), {})
        if result is NotImplemented:
            return self._refuse(call, args)
        if isinstance(result, Tensor):
            return result
        if real is call.args[0]:  # With a single entry `coalesce` returns its argument, but it does not in general.
            real = real.detach()
        self._bind(real, result)
        return real

    def entries_of(self, tensor: Tensor) -> Entries | None:
        """Returns None for blocks, for a batch of compressed matrices, and for a result that was refused."""
        aliases = self._recorder.aliases
        if not aliases.depends_on_inputs(tensor):
            return _real_entries(tensor)
        entries, value = self._tracked.get(torch_private.tensor_identity(tensor), (None, None))
        return entries if aliases.state_of(tensor).value is value else None

    def describe(self, tensor: Tensor) -> Hashable:
        """Returns what is equal for two sparse tensors only if they store the same, in this trace or in another."""
        aliases = self._recorder.aliases
        entries = self.entries_of(tensor)
        if entries is None:
            return aliases.read(aliases.state_of(tensor))
        parts = [aliases.read(aliases.state_of(part)) for part in _parts(entries)]
        return entries.layout, entries.is_coalesced, entries.is_exact, aliases.dims(tensor), *parts

    def _as_entries(self, arg: Any) -> Any:
        """An argument as a decomposition gets it. A sparse tensor whose entries are unknown stays as it is."""
        if isinstance(arg, list):
            return [self._as_entries(item) for item in arg]
        if is_sparse(arg):
            return self.entries_of(arg) or arg
        return arg

    def _depends_on_inputs(self, arg: Any) -> bool:
        if isinstance(arg, Entries):
            return any(map(self._recorder.depends_on_inputs, [*_parts(arg), *arg.shape]))
        return self._recorder.depends_on_inputs(arg)

    def _bind(self, real: Tensor, entries: Entries) -> None:
        recorder = self._recorder
        if entries.is_exact and not recorder.guards.was_forced and not _stores_same_places(real, entries):
            entries = replace(entries, is_exact=False)
        dims = tuple(map(expression, entries.shape))
        error = refusals.sparse_result(recorder.guards.current_origin())
        key = (REFUSED, str(error), real.dtype, dims)
        [value] = recorder.builder.intern_node(key, Node(REFUSED, attrs={"error": error}), [(DTYPES[real.dtype], dims)])
        recorder.aliases.bind(real, value)
        self._tracked[torch_private.tensor_identity(real)] = (entries, value)

    def _record_write(self, call: OperatorCall, target: Any) -> Any:
        """A write to a dense tensor comes back here in its functional form."""
        arguments = call.arguments_by_name()
        if not any(is_sparse(arguments.get(name)) for name in call.written_parameters()):
            return NotImplemented
        if call.name != "_coalesced_" or not isinstance(target, Entries):
            raise refusals.sparse_operator(call.name, self._recorder.guards.current_origin())
        real = call.run()
        self._bind(real, replace(target, is_coalesced=call.args[1]))
        return real

    def _refuse(self, call: OperatorCall, args: list[Any]) -> Any:
        """A constant sparse tensor can still be written into the file as a dense one, so that is not refused."""
        sparse_args = [arg for arg in tree_leaves(args) if isinstance(arg, Entries) or is_sparse(arg)]
        real = self._recorder.run_operator(call, None)
        if not any(map(self._depends_on_inputs, sparse_args)) and not any(map(is_sparse, tensors_in(real))):
            return NotImplemented
        error = refusals.sparse_operator(call.name, self._recorder.guards.current_origin())
        # Such an argument has no entries, so an earlier operator or a loop is to blame.
        for arg in filter(is_sparse, tree_leaves(args)):
            value = self._recorder.aliases.state_of(arg).value
            if value is not None:
                error = value.node.attrs.get("error", refusals.sparse_result(self._recorder.guards.current_origin()))
        if not tensors_in(real):
            raise error
        self._recorder.translator.bind_refused(real, call.args, error, data_dependent_shape=True)
        return real

    # What the function mode hands over, as it would otherwise return a plain number or take one.

    def handlers(self) -> dict[Any, Callable[..., Any]]:
        """Returns handlers for torch's functions, which run with the function mode on."""
        compressed = {
            sparse_checks.CONSTRUCTORS[name]: functools.partial(_compressed_tensor, layout=layout)
            for name, layout in [("sparse_csr_tensor", torch.sparse_csr), ("sparse_csc_tensor", torch.sparse_csc)]
        }
        return compressed | {
            sparse_checks.CONSTRUCTORS["sparse_compressed_tensor"]: _compressed_tensor,
            sparse_checks.CONSTRUCTORS["sparse_coo_tensor"]: _coo_tensor,
            torch_private.entry_count: self._entry_count,
            torch_private.rows_to_offsets: sparse.rows_to_offsets,
            Tensor.is_coalesced: self._is_coalesced,
        }

    def _exact_entries(self, tensor: Tensor) -> Entries | None:
        """Returns None where the real tensor can answer for itself, or its operator will be refused."""
        with self._recorder.untraced():
            if not is_sparse(tensor) or not self._recorder.depends_on_inputs(tensor):
                return None
            entries = self.entries_of(tensor)
        return entries if entries is not None and entries.is_exact else None

    def _entry_count(self, tensor: Tensor) -> Any:
        entries = self._exact_entries(tensor)
        if entries is None:
            return _dispatched(torch_private.entry_count, tensor)
        return entries.values.shape[0]

    def _is_coalesced(self, tensor: Tensor) -> Any:
        entries = self._exact_entries(tensor)
        if entries is None or entries.layout != torch.sparse_coo:
            return _dispatched(Tensor.is_coalesced, tensor)
        if entries.is_coalesced or entries.values.shape[0] > 1:
            return entries.is_coalesced
        with self._recorder.untraced():  # torch takes a single entry to be coalesced, and so may the rest of this path.
            self._bind(tensor, replace(entries, is_coalesced=tensor.is_coalesced()))
            return tensor.is_coalesced()


def _dispatched(function: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    with torch_private.no_function_modes():
        return function(tensor)


def _parts(entries: Entries) -> list[Tensor]:
    return [*entries.stored_indices, entries.values]


def _real_entries(tensor: Tensor) -> Entries | None:
    """The parts are new tensors, so that the alias tracker looks again for a write to their memory."""
    *indices, values = [part.detach() for part in sparse_checks.stored_parts(tensor)]
    if tensor.layout == torch.sparse_coo:
        return sparse_entries.coo(indices[0], values, tensor.shape, is_coalesced=tensor.is_coalesced())
    if tensor.layout not in COMPRESSED_AXES or indices[0].dim() != 1:
        return None
    return Entries(tensor.layout, tuple(indices), values, tuple(tensor.shape), is_coalesced=True)


def _stores_same_places(real: Tensor, entries: Entries) -> bool:
    stored = sparse_checks.stored_parts(real)
    return all(x.dtype == y.dtype and torch.equal(x, y) for x, y in zip(stored, entries.stored_indices))


def _in_form_of(layout: torch.layout, dtype: torch.dtype, result: Entries | Tensor) -> Any:
    """Gives the result of a decomposition the layout and the dtype of PyTorch's."""
    if isinstance(result, Tensor):
        return result.to(dtype) if layout == torch.strided else NotImplemented
    result = replace(result, values=result.values.to(dtype))
    if layout == torch.strided:
        return sparse_entries.to_dense(result)
    if layout == result.layout:
        return result
    if layout != torch.sparse_coo and layout not in COMPRESSED_AXES:
        return NotImplemented
    # torch's kernels for compressed layouts need not sort a row's entries.
    return replace(sparse_entries.with_layout(result, layout), is_exact=False)


def _coo_tensor(
    indices: Any = None, values: Any = None, size: Any = None, *, dtype: Any = None, is_coalesced: Any = None, **_: Any
) -> Any:
    """Calls the overload that takes symbolic sizes. Without values, the only argument is the size."""
    if values is None:
        size = indices if size is None else size
        indices = torch.zeros(len(size), 0)
        values = torch.zeros(0)
    values = torch.as_tensor(python_data.unwrap(values), dtype=dtype)
    indices = torch.as_tensor(python_data.unwrap(indices), dtype=torch.int64)
    if values.dim() == 0:
        values = values[None]
    if size is None:
        size = sparse.inferred_shape(indices, values)
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    return torch_private.unchecked_coo_tensor(indices, values, list(size), is_coalesced=is_coalesced, **options)


def _compressed_tensor(*args: Any, layout: Any = None, dtype: Any = None, size: Any = None, **named: Any) -> Any:
    """The same for CSR and CSC, whose constructors each have their own names for the indices."""
    names = ["compressed_indices", "crow_indices", "ccol_indices", "plain_indices", "col_indices", "row_indices"]
    offsets, others, values, *sizes = [*args, *(named[name] for name in [*names, "values"] if name in named)]
    offsets = torch.as_tensor(offsets)
    others = torch.as_tensor(others, dtype=offsets.dtype)
    values = torch.as_tensor(values, dtype=dtype)
    size = sizes[0] if sizes else size
    if size is None:
        if layout not in COMPRESSED_AXES or offsets.dim() != 1:
            raise Untranslatable("a batched or blocked sparse tensor without a size")
        size = sparse.inferred_shape(others[None], values)
        size.insert(COMPRESSED_AXES[layout], offsets.shape[0] - 1)
    options = {"dtype": values.dtype, "layout": layout, "device": values.device}
    return torch_private.unchecked_compressed_tensor(offsets, others, values, list(size), **options)
