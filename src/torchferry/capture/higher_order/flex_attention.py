"""Traces `flex_attention` as the dense attention that it computes: `softmax(mask(score_mod(q @ k.T))) @ v`.

A block mask holds a `mask_mod`, and lists of the blocks of scores that a kernel may skip. Only `mask_mod` goes into the
graph. So `create_block_mask`, which would branch on the lengths, runs without being recorded.

torch's eager mode ignores the lists too, but a compiled kernel obeys them. A mask on which the two would disagree is
refused, since the model runs uncompiled here, and its user may not run it so.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry.capture.higher_order import score_functions
from torchferry.capture.symbolic.sym_node import hint
from torchferry.capture.tracer.dispatch_mode import Recorder
from torchferry.compat import higher_order_private
from torchferry.compat.higher_order import FLEX_ATTENTION_MODULE, Function
from torchferry.core.errors import ConversionError
from torchferry.core.patching import copy_of, patched, redirected


@contextlib.contextmanager
def lazy_block_masks(recorder: Recorder) -> Iterator[None]:
    """Inside the block, the lengths of a block mask stay symbolic."""
    module = sys.modules.get(FLEX_ATTENTION_MODULE)
    if module is None:
        yield
        return
    create = functools.partial(_create_block_mask, recorder, copy_of(module.create_block_mask))
    transpose = getattr(module, higher_order_private.FLEX_TRANSPOSE_BLOCKS)
    with (
        redirected(transpose, functools.partial(_transpose_blocks, recorder, copy_of(transpose))),
        redirected(module.create_block_mask, create),
        redirected(module.create_mask, _create_mask),
        patched(module, "has_free_unbacked_symbols", lambda _: False),  # it can read only torch's own symbols
    ):
        yield


def _create_block_mask(
    recorder: Recorder, original: Function, mask_mod: Function, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any,
    *args: Any, **options: Any,
) -> Any:  # fmt: skip
    """The parameters have torch's names, since a model may pass them by keyword."""
    options.pop("_compile", None)
    with recorder.paused():
        block_mask = original(mask_mod, *map(hint, (B, H, Q_LEN, KV_LEN)), *args, **options)
    block_mask.seq_lengths = (Q_LEN, KV_LEN)
    _refuse_if_read(recorder, [value for value in vars(block_mask).values() if isinstance(value, Tensor)])
    return block_mask


def _transpose_blocks(recorder: Recorder, original: Function, *args: Any) -> Any:
    with recorder.paused():
        blocks = original(*map(hint, args))
    _refuse_if_read(recorder, blocks)
    return blocks


def _refuse_if_read(recorder: Recorder, blocks: Sequence[Tensor]) -> None:
    """Lists that were made without being recorded must not pass for constants."""
    if recorder.is_paused:
        return
    error = ConversionError(
        "The model reads the blocks of this mask, and a file holds only its mask_mod.",
        recorder.guards.current_origin(),
        "Use create_mask for a mask whose elements can be read.",
    )
    with recorder.untraced():
        recorder.translator.bind_refused(blocks, (), error, True)


def _create_mask(mod_fn: Function, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, device: Any = None) -> Tensor:
    sizes = [1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN]
    if higher_order_private.flex_modifies_scores(mod_fn):
        mask = score_functions.evaluate(mod_fn, sizes, [torch.zeros(sizes)]) != -math.inf
    else:
        mask = score_functions.evaluate(mod_fn, sizes, [])
    return mask.expand(sizes).to(device)


def attend(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """torch's `flex_attention` operator. It also returns each row's logsumexp and maximum, in units of ln 2."""
    groups = query.shape[1] // key.shape[1]
    if groups != 1:
        key = key.repeat_interleave(groups, 1)
        value = value.repeat_interleave(groups, 1)
    precision = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(precision) @ key.to(precision).transpose(2, 3) * scale

    allowed = score_functions.evaluate(block_mask[-1], scores.shape, [], mask_buffers)
    _require_blocks_to_agree(recorder, block_mask, allowed, scores)
    modified = score_functions.evaluate(score_mod, scores.shape, [scores], score_buffers)
    scores = torch.where(allowed, modified.to(precision), -math.inf).expand_as(scores)

    weights = higher_order_private.safe_softmax(scores, -1)
    output = _with_layout_of(recorder, query, weights.to(query.dtype) @ value.to(query.dtype))
    return output, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _with_layout_of(recorder: Recorder, query: Tensor, output: Tensor) -> Tensor:
    """torch lays the output out as the query is, and a model may count on that in a `view`."""
    with recorder.untraced():
        order = sorted(range(query.dim()), key=query.stride().__getitem__, reverse=True)
    return output.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def _require_blocks_to_agree(recorder: Recorder, block_mask: Sequence[Any], allowed: Tensor, scores: Tensor) -> None:
    """Refuses a mask with which a compiled kernel would attend to other scores than `mask_mod` allows."""
    _, _, partial_counts, partial_columns, full_counts, full_columns, *_, block_height, block_width, _ = block_mask
    with recorder.untraced():
        rows = torch.arange(scores.shape[2]) // block_height
        columns = torch.arange(scores.shape[3]) // block_width
        by_kernel = allowed & _listed(partial_counts, partial_columns, rows, columns)
        if full_counts is not None:
            by_kernel = by_kernel | _listed(full_counts, full_columns, rows, columns)
        agrees = bool((by_kernel == allowed).all())
    if not agrees:
        raise ConversionError(
            "The blocks of this mask disagree with its mask_mod, so PyTorch gives one result eagerly and another "
            "when compiled.",
            recorder.guards.current_origin(),
            "Make the mask with create_block_mask, and give it B and H if mask_mod reads the batch or the head.",
        )


def _listed(counts: Tensor, listed_columns: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """For each score, whether its block is listed. A row of blocks lists the first `counts` of `listed_columns`."""
    is_used = torch.arange(listed_columns.shape[-1]) < counts[..., None]
    is_listed = ((listed_columns[..., None] == columns) & is_used[..., None]).any(-2)
    return is_listed[..., rows, :]
