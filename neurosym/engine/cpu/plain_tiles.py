"""A tile of rows in plain float64: leaves from logits, a program of sums of products, and the gradients.

Every value and derivative is a probability, so nothing overflows, and what underflows is nothing beside
a root of ordinary size. The derivatives are nodes like the others, so one loop computes both.

For the entropy, each slot also has a tangent: the same sum over states, each times its surprise, which is
minus its log-probability.

`code` holds four counts, which `open_tile` reads; the slots of the root and of its derivatives by some
leaves; the arity and length of each run; and for each node its slot and its edges. An edge is two slots in
one word.
"""

from typing import Any, NamedTuple

import numpy as np

from neurosym.engine.cpu.kernels import LN2, Matrix, Table, Vector, inline, split_exp
from neurosym.engine.cpu.lanes import (
    advance,
    as_table,
    at_least,
    converted,
    exponent_of,
    if_less,
    mantissa_of,
    pointer_to,
    power_of_two,
    small_log,
    zero_lanes,
)
from neurosym.engine.cpu.plain_programs import PlainProgram

#: The rows of a tile.
ROWS = 16
_LANES = (0,) * ROWS
_HEADER = 4


class PlainTile(NamedTuple):
    """A program, and its tables in one thread's workspace."""

    num_runs: int
    root: int
    derivatives: Any  # their slots
    runs: Any  # and after them, the nodes
    is_entropy: bool
    zero: Vector
    narrow_zero: Vector  # in the precision of the logits
    values: Table  # the leaves first
    tangents: Table
    surprises: Table  # of the leaves
    end: Table  # where the free memory starts


def tile_vectors(program: PlainProgram, is_entropy: bool) -> int:
    """The size of the tables that `open_tile` lays out."""
    return 2 * program.num_slots + program.num_leaves if is_entropy else program.num_slots


@inline
def first_table(workspace: Matrix) -> Table:
    return as_table(pointer_to(workspace), zero_lanes(workspace, _LANES))


@inline
def open_tile(code: Matrix, values: Table, logits: Matrix, is_entropy: bool) -> PlainTile:
    head = pointer_to(code)
    one, num_slots, num_runs, num_results = head[0], head[1], head[2], head[3]
    results = advance(head, _HEADER)
    narrow_zero = zero_lanes(logits, _LANES)
    zero = converted(narrow_zero, values[0])
    tangents = advance(values, num_slots)
    surprises = advance(tangents, num_slots * is_entropy)
    values[one] = zero + 1.0
    if is_entropy:
        tangents[one] = zero
    return PlainTile(
        num_runs, results[0], advance(results, 1), advance(results, num_results), is_entropy,
        zero, narrow_zero, values, tangents, surprises, advance(surprises, one * is_entropy),
    )  # fmt: skip


@inline
def _log(positive: Vector) -> Vector:
    """Zero gets about -709."""
    return small_log(mantissa_of(positive)) + exponent_of(positive) * LN2


@inline
def _nan_or_zero(gap: Vector) -> Vector:
    """For a gap that is at most 0, unless it is NaN."""
    return if_less(gap, np.inf, 0.0, np.nan)


@inline
def _widened(tile: PlainTile, mantissa: Vector, exponent: Vector) -> Vector:
    return converted(mantissa, tile.zero) * power_of_two(converted(exponent, tile.zero))


@inline
def load_sigmoid(tile: PlainTile, logit: Vector, leaf: int) -> Vector:
    """Fill two leaves, which add up to 1 in float64. Returns NaN where the logit is, and else 0."""
    distance = if_less(logit, 0.0, logit, 0.0 - logit)
    odds, exponent = split_exp(distance)
    rare = _widened(tile, odds / (1.0 + odds * power_of_two(exponent)), exponent)
    common, wide = 1.0 - rare, converted(logit, tile.zero)
    tile.values[leaf] = if_less(wide, 0.0, common, rare)
    tile.values[leaf + 1] = if_less(wide, 0.0, rare, common)
    return _nan_or_zero(distance)


@inline
def load_softmax(tile: PlainTile, logits: Table, leaf: int, states: int, mass: Vector) -> Vector:
    """The same for leaves that add up to `mass`. The NaN also flags a largest logit that is infinite."""
    leaves = advance(tile.values, leaf)
    top, total, invalid = tile.narrow_zero - np.inf, tile.zero, tile.narrow_zero
    for state in range(states):
        top = at_least(logits[state], top)
    for state in range(states):
        gap = logits[state] - top
        mantissa, exponent = split_exp(gap)
        leaves[state] = odds = _widened(tile, mantissa, exponent)
        total, invalid = total + odds, invalid + _nan_or_zero(gap)
    scale = mass / total
    for state in range(states):
        leaves[state] = leaves[state] * scale
    return invalid


@inline
def load_input(tile: PlainTile, known: Vector, leaf: int, states: int) -> None:
    for state in range(states):
        gap = converted(known, tile.zero) - state
        tile.values[leaf + state] = if_less(0.0, gap * gap, 0.0, 1.0)


@inline
def load_surprises(tile: PlainTile, leaves: int) -> None:
    """For the entropy, once the first `leaves` have their values."""
    for leaf in range(leaves * tile.is_entropy):
        tile.surprises[leaf] = surprise = 0.0 - _log(tile.values[leaf])
        tile.tangents[leaf] = tile.values[leaf] * surprise


@inline
def _factors(edge: int) -> tuple[int, int]:
    return edge & 0xFFFFFFFF, edge >> 32


@inline
def _product(values: Table, edge: int) -> Vector:
    left, right = _factors(edge)
    return values[left] * values[right]


@inline
def _add_up_values(tile: PlainTile) -> None:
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
def _add_up_with_tangents(tile: PlainTile) -> None:
    values, tangents, node = tile.values, tile.tangents, advance(tile.runs, 2 * tile.num_runs)
    for run in range(tile.num_runs):
        arity, length = tile.runs[2 * run], tile.runs[2 * run + 1]
        for _ in range(length):
            total = tangent = tile.zero
            for edge in range(1, arity + 1):
                left, right = _factors(node[edge])
                total += values[left] * values[right]
                tangent += tangents[left] * values[right] + values[left] * tangents[right]
            values[node[0]], tangents[node[0]] = total, tangent
            node = advance(node, arity + 1)


@inline
def add_up(tile: PlainTile) -> None:
    if tile.is_entropy:
        _add_up_with_tangents(tile)
    else:
        _add_up_values(tile)


class Outcome(NamedTuple):
    """A tile's losses, and what their gradients need."""

    losses: Vector
    mean_surprise: Vector  # of the valid states
    factor: Vector  # the gradient's scale over the root's value


@inline
def outcome_of(tile: PlainTile, scale: float) -> Outcome:
    root = tile.values[tile.root]
    mean_surprise = tile.tangents[tile.root] / root if tile.is_entropy else tile.zero
    losses = mean_surprise + _log(root) if tile.is_entropy else 0.0 - _log(root)
    return Outcome(at_least(losses, 0.0), mean_surprise, scale / root)  # Rounding may end below zero.


@inline
def _slope(tile: PlainTile, outcome: Outcome, leaf: int) -> Vector:
    """The loss's derivative by a leaf, times the root's value."""
    slot = tile.derivatives[leaf]
    if tile.is_entropy:
        return tile.tangents[slot] + tile.values[slot] * (tile.surprises[leaf] - outcome.mean_surprise)
    return 0.0 - tile.values[slot]


@inline
def sigmoid_gradient(tile: PlainTile, outcome: Outcome, leaf: int) -> Vector:
    excess = (_slope(tile, outcome, leaf + 1) - _slope(tile, outcome, leaf)) * outcome.factor
    return converted(tile.values[leaf] * tile.values[leaf + 1] * excess, tile.narrow_zero)


@inline
def softmax_gradients(tile: PlainTile, outcome: Outcome, leaf: int, states: int, columns: Table) -> None:
    leaves, mean = advance(tile.values, leaf), tile.zero
    for state in range(states):
        mean += leaves[state] * _slope(tile, outcome, leaf + state)
    for state in range(states):
        excess = (_slope(tile, outcome, leaf + state) - mean) * outcome.factor
        columns[state] = converted(leaves[state] * excess, tile.narrow_zero)
