"""Huge and infinite logits made harmless in one launch, as `distributions/precision.py` defines it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from neurosym.engine import masks
from neurosym.engine.gpu.launching import INFINITY, launch, scratch, unspecialized

UNCHANGED, LARGEST, NEVER = map(tl.constexpr, (masks.UNCHANGED, masks.LARGEST, masks.NEVER))
_NARROW, _WIDE = 256, 4096  # entries that a program reads at once


@triton.jit
def _excess(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    return tl.where((size > UNCHANGED) & (size < INFINITY), size - UNCHANGED, 0)


@triton.jit
def shrinkage(rows: tl.tensor, columns: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The scale of the masks, `(1, ROWS)`, from pointers to the rows."""
    largest = tl.zeros((LANES, rows.shape[1]), tl.float64)
    first = 0
    while first < columns:
        column = first + tl.arange(0, LANES)[:, None]
        largest = tl.maximum(largest, _excess(tl.load(rows + column, column < columns, 0).to(tl.float64)))
        first += LANES
    limit = tl.full((1, 1), LARGEST, tl.float64)  # Triton 3.6 would round a plain number to float32.
    return limit / tl.maximum(tl.max(largest, 0, keep_dims=True), limit)


@triton.jit
def shrunk(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    excess = _excess(x)
    size = UNCHANGED + scale * excess
    return tl.where(excess > 0, tl.where(x < 0, -size, size), x)


@unspecialized
def tame(
    logits: tl.tensor,
    result: tl.tensor,
    stand_ins: tl.tensor,
    columns: tl.tensor,
    FINITE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    own, lanes = logits + row * columns, tl.arange(0, LANES)[:, None]
    scale = shrinkage(own, columns, LANES)
    limit = tl.full((1, 1), INFINITY, tl.float64)
    if FINITE:
        sizes = tl.zeros((LANES, 1), tl.float64)
        first = 0
        while first < columns:
            x = tl.load(own + first + lanes, first + lanes < columns, 0).to(tl.float64)
            sizes += tl.where(tl.abs(x) < INFINITY, tl.abs(shrunk(x, scale)), 0)
            first += LANES
        limit = 4 * tl.sum(sizes, 0, keep_dims=True) + NEVER
        tl.store(stand_ins + row, limit)
    first = 0
    while first < columns:
        inside = first + lanes < columns
        x = shrunk(tl.load(own + first + lanes, inside, 0).to(tl.float64), scale)
        x = tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))
        tl.store(result + row * columns + first + lanes, x, inside)
        first += LANES


def _run(logits: Tensor, stand_ins: Tensor | None) -> Tensor:
    result, columns = scratch(logits.shape, torch.float64, logits), logits.shape[-1]
    lanes, warps = (_NARROW, 2) if columns < _WIDE else (_WIDE, 16)
    launch(
        tame,
        (logits.numel() // max(columns, 1),),
        logits.contiguous(),
        result,
        result if stand_ins is None else stand_ins,
        columns,
        FINITE=stand_ins is not None,
        LANES=lanes,
        num_warps=warps,
    )
    return result


class _Tamed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, logits: Tensor) -> Tensor:
        return _run(logits, None)

    @staticmethod
    def backward(ctx: object, upstream: Tensor) -> Tensor:
        return upstream


def tamed(logits: Tensor) -> Tensor:
    """`(..., entries)` in float64. The gradient passes as it is."""
    return _Tamed.apply(logits) if logits.requires_grad and torch.is_grad_enabled() else _run(logits, None)


def finite(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The same without gradients or infinities, and the size `(..., 1)` that stands in for those."""
    stand_ins = scratch((*logits.shape[:-1], 1), torch.float64, logits)
    return _run(logits, stand_ins), stand_ins
