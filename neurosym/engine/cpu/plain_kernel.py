"""Minus the log of a circuit's probability under independent outputs, and its gradient, in plain float64.

Every value and derivative is a probability, so nothing overflows, and what underflows is nothing beside
a root of ordinary size. The derivatives are nodes like the others, so one loop computes both. Like
`kernels.py`, this file must be touched after editing what it imports.

`code` holds four counts, which `_open` reads; the slots of the root and of its derivative by each leaf; the
arity and length of each run; and for each node its slot and its edges. An edge is two slots in one word.

`layout` has a row for each run of like variables: the states and the logits of one, and how many there are.
Fewer logits than states mean a sigmoid, and none an input.
"""

from typing import Any, NamedTuple

import numpy as np

from neurosym.circuit.circuit import Indices
from neurosym.engine.cpu.kernels import (
    LN2,
    Matrix,
    Table,
    Vector,
    inline,
    kernel,
    read_rows,
    split_exp,
    write_rows,
)
from neurosym.engine.cpu.lanes import (
    advance,
    any_positive,
    as_scalars,
    as_table,
    at_least,
    converted,
    exponent_of,
    flush_underflow,
    if_less,
    mantissa_of,
    pointer_to,
    power_of_two,
    small_log,
    zero_lanes,
)
from neurosym.engine.cpu.threads import Part
from neurosym.engine.masks import SMALLEST_PLAIN

#: The rows of a tile.
ROWS = 16
_LANES = (0,) * ROWS
_HEADER = 4


class _Tile(NamedTuple):
    """A program, and the tables of one thread's workspace."""

    num_runs: int
    root: int
    derivatives: Any  # a slot for each leaf
    runs: Any  # and after them, the nodes
    zero: Vector
    values: Table  # the leaves first
    spare: Table  # the last of them, which no node reads
    narrow_zero: Vector  # in the precision of the logits
    staging: Table  # in that too: columns on their way in or out


@inline
def _open(code: Matrix, workspace: Matrix, logits: Matrix) -> _Tile:
    head = pointer_to(code)
    one, num_slots, num_runs, num_results = head[0], head[1], head[2], head[3]
    results = advance(head, _HEADER)
    zero, narrow_zero = zero_lanes(workspace, _LANES), zero_lanes(logits, _LANES)
    values = as_table(pointer_to(workspace), zero)
    values[one] = zero + 1.0
    staging = as_table(advance(values, num_slots), narrow_zero)
    runs, spare = advance(results, num_results), advance(values, num_slots - 1)
    return _Tile(num_runs, results[0], advance(results, 1), runs, zero, values, spare, narrow_zero, staging)


@inline
def _nan_or_zero(gap: Vector) -> Vector:
    """For a gap that is at most 0, unless it is NaN."""
    return if_less(gap, np.inf, 0.0, np.nan)


@inline
def _widened(tile: _Tile, mantissa: Vector, exponent: Vector) -> Vector:
    return converted(mantissa, tile.zero) * power_of_two(converted(exponent, tile.zero))


@inline
def _sigmoid(tile: _Tile, logit: Vector, leaves: Table) -> Vector:
    """Fill two leaves, which add up to 1 in float64. Returns NaN where the logit is, and else 0."""
    distance = if_less(logit, 0.0, logit, 0.0 - logit)
    odds, exponent = split_exp(distance)
    rare = _widened(tile, odds / (1.0 + odds * power_of_two(exponent)), exponent)
    common, wide = 1.0 - rare, converted(logit, tile.zero)
    leaves[0], leaves[1] = if_less(wide, 0.0, common, rare), if_less(wide, 0.0, rare, common)
    return _nan_or_zero(distance)


@inline
def _softmax(tile: _Tile, logits: Table, leaves: Table, states: int) -> Vector:
    """The same for a leaf of each state. The NaN also flags a largest logit that is infinite."""
    top, total, invalid = tile.narrow_zero - np.inf, tile.zero, tile.narrow_zero
    for state in range(states):
        top = at_least(logits[state], top)
    for state in range(states):
        gap = logits[state] - top
        mantissa, exponent = split_exp(gap)
        leaves[state] = odds = _widened(tile, mantissa, exponent)
        total, invalid = total + odds, invalid + _nan_or_zero(gap)
    scale = 1.0 / total
    for state in range(states):
        leaves[state] = leaves[state] * scale
    return invalid


@inline
def _load(tile: _Tile, layout: Indices, logits: Matrix, inputs: Matrix, row: int) -> Vector:
    """Fill the leaves. Returns NaN for the rows that this kernel cannot do, and else 0."""
    read_rows(logits, row, tile.staging)
    read_rows(inputs, row, advance(tile.staging, logits.shape[1]))
    leaves, columns, invalid = tile.values, tile.staging, tile.narrow_zero
    for run in range(len(layout)):
        states, width, count = layout[run, 0], layout[run, 1], layout[run, 2]
        for _ in range(count):
            if width == states:
                invalid += _softmax(tile, columns, leaves, states)
            elif width:
                invalid += _sigmoid(tile, columns[0], leaves)
            else:
                for state in range(states):
                    gap = converted(columns[0], tile.zero) - state
                    leaves[state] = if_less(0.0, gap * gap, 0.0, 1.0)
            leaves, columns = advance(leaves, states), advance(columns, max(width, 1))
    return converted(invalid, tile.zero)


@inline
def _product(values: Table, edge: int) -> Vector:
    return values[edge & 0xFFFFFFFF] * values[edge >> 32]


@inline
def _add_up(tile: _Tile) -> None:
    values, node = tile.values, advance(tile.runs, 2 * tile.num_runs)
    for run in range(tile.num_runs):
        arity, length = tile.runs[2 * run], tile.runs[2 * run + 1]
        if arity == 1:
            for _ in range(length):
                values[node[0]] = _product(values, node[1])
                node = advance(node, 2)
        elif arity == 2:
            for _ in range(length):
                values[node[0]] = _product(values, node[1]) + _product(values, node[2])
                node = advance(node, 3)
        else:
            for _ in range(length):
                odd = even = tile.zero  # Two sums, so that a term need not wait for the one before it.
                for edge in range(1, arity, 2):
                    odd += _product(values, node[edge])
                    even += _product(values, node[edge + 1])
                if arity & 1:
                    odd += _product(values, node[arity])
                values[node[0]] = odd + even
                node = advance(node, arity + 1)


@inline
def _gradients(tile: _Tile, layout: Indices, factor: Vector) -> None:
    """Stage `factor` times minus the root's derivative by each logit."""
    values, leaves, derivatives, columns = tile.values, tile.values, tile.derivatives, tile.staging
    for run in range(len(layout)):
        states, width, count = layout[run, 0], layout[run, 1], layout[run, 2]
        for _ in range(count):
            if width == states:
                mean = tile.zero
                for state in range(states):
                    mean += leaves[state] * values[derivatives[state]]
                for state in range(states):
                    shortfall = (mean - values[derivatives[state]]) * factor
                    columns[state] = converted(leaves[state] * shortfall, tile.narrow_zero)
            elif width:
                shortfall = (values[derivatives[0]] - values[derivatives[1]]) * factor
                columns[0] = converted(leaves[0] * leaves[1] * shortfall, tile.narrow_zero)
            leaves, derivatives = advance(leaves, states), advance(derivatives, states)
            columns = advance(columns, width)


@kernel
def plain_kernel(
    part: Part,
    code: Matrix,
    workspaces: Matrix,
    layout: Indices,
    logits: Matrix,
    inputs: Matrix,
    scale: float,
    losses: Matrix,
    totals: Matrix,
    gradient: Matrix,
) -> None:
    """`totals` gets the sum of each part's losses, or NaN if it gave up. Only the gradient is scaled."""
    tile, total = _open(code, workspaces[part[0]], logits), 0.0
    was_flushing = flush_underflow(True)
    for row in range(part[1], part[2], ROWS):
        invalid = _load(tile, layout, logits, inputs, row)
        _add_up(tile)
        root = tile.values[tile.root] + invalid
        if any_positive(if_less(SMALLEST_PLAIN, root, 0.0, 1.0)):
            total = np.nan
            break
        if gradient.size:
            _gradients(tile, layout, scale / root)
            write_rows(tile.staging, gradient, row)
        log = small_log(mantissa_of(root)) + exponent_of(root) * LN2
        tile.spare[0] = at_least(0.0 - log, 0.0)  # Rounding may pass 1.
        for lane in range(min(ROWS, part[2] - row)):
            losses[row + lane] = loss = as_scalars(tile.spare)[lane]
            total += loss
    flush_underflow(was_flushing)
    totals[part[0]] = total
