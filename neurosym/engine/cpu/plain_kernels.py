"""The semantic loss or the entropy of independent outputs, with its gradient, for a circuit or a chain.

`layout` has a row for each run of like variables: the states and the logits of one, and how many there are.
Fewer logits than states mean a sigmoid, and none an input. `totals` gets the sum of each part's losses, or
NaN if it gave up. `scale` multiplies the gradient alone.

Like `kernels.py`, this file must be touched after editing what it imports.
"""

from typing import Any, NamedTuple

import numpy as np

from neurosym.circuit.circuit import Indices, Mask
from neurosym.engine.cpu.kernels import Matrix, Table, Vector, inline, kernel, read_rows, write_rows
from neurosym.engine.cpu.lanes import (
    advance,
    any_positive,
    as_scalars,
    as_table,
    converted,
    flush_underflow,
    if_less,
)
from neurosym.engine.cpu.plain_tiles import (
    ROWS,
    Outcome,
    PlainTile,
    add_up,
    first_table,
    load_input,
    load_sigmoid,
    load_softmax,
    load_surprises,
    open_tile,
    outcome_of,
    sigmoid_gradient,
    softmax_gradients,
)
from neurosym.engine.cpu.threads import Part
from neurosym.engine.masks import SMALLEST_PLAIN


@inline
def _stage(logits: Matrix, inputs: Matrix, row: int, staging: Table) -> None:
    read_rows(logits, row, staging)
    read_rows(inputs, row, advance(staging, logits.shape[1]))


@inline
def _is_beyond_reach(tile: PlainTile, invalid: Vector) -> bool:
    root = tile.values[tile.root] + converted(invalid, tile.zero)
    return any_positive(if_less(SMALLEST_PLAIN, root, 0.0, 1.0))


@inline
def _write_losses(outcome: Outcome, spare: Table, losses: Matrix, row: int, total: float) -> float:
    """Returns the `total` with them."""
    spare[0] = outcome.losses
    for lane in range(min(ROWS, len(losses) - row)):
        losses[row + lane] = loss = as_scalars(spare)[lane]
        total += loss
    return total


@inline
def _load_variables(tile: PlainTile, layout: Indices, columns: Table) -> Vector:
    """Fill the leaves. Returns NaN for the rows that these kernels cannot do, and else 0."""
    leaf, invalid = np.int64(0), tile.narrow_zero
    for run in range(len(layout)):
        states, width, count = layout[run, 0], layout[run, 1], layout[run, 2]
        for _ in range(count):
            if width == states:
                invalid += load_softmax(tile, columns, leaf, states, tile.zero + 1.0)
            elif width:
                invalid += load_sigmoid(tile, columns[0], leaf)
            else:
                load_input(tile, columns[0], leaf, states)
            leaf, columns = leaf + states, advance(columns, max(width, 1))
    load_surprises(tile, leaf)
    return invalid


@inline
def _stage_gradients(tile: PlainTile, layout: Indices, outcome: Outcome, columns: Table) -> None:
    leaf = np.int64(0)
    for run in range(len(layout)):
        states, width, count = layout[run, 0], layout[run, 1], layout[run, 2]
        for _ in range(count):
            if width == states:
                softmax_gradients(tile, outcome, leaf, states, columns)
            elif width:
                columns[0] = sigmoid_gradient(tile, outcome, leaf)
            leaf, columns = leaf + states, advance(columns, width)


@kernel
def circuit_kernel(
    part: Part,
    code: Matrix,
    workspaces: Matrix,
    layout: Indices,
    logits: Matrix,
    inputs: Matrix,
    is_entropy: bool,
    scale: float,
    losses: Matrix,
    totals: Matrix,
    gradient: Matrix,
) -> None:
    tile, total = open_tile(code, first_table(workspaces[part[0]]), logits, is_entropy), 0.0
    staging = as_table(tile.end, tile.narrow_zero)
    was_flushing = flush_underflow(True)
    for row in range(part[1], part[2], ROWS):
        _stage(logits, inputs, row, staging)
        invalid = _load_variables(tile, layout, staging)
        add_up(tile)
        if _is_beyond_reach(tile, invalid):
            total = np.nan
            break
        outcome = outcome_of(tile, scale)
        if gradient.size:
            _stage_gradients(tile, layout, outcome, staging)
            write_rows(staging, gradient, row)
        total = _write_losses(outcome, tile.end, losses, row, total)
    flush_underflow(was_flushing)
    totals[part[0]] = total


class _Walk(NamedTuple):
    """Along a chain. A record has a value for each state of the automaton, then any tangents."""

    labels: int
    length: int
    states: int
    record_size: int
    pasts: Table  # a record before each position and after the last: the mass that leads to each state
    ends: Table  # one record: 1 for the accepting states
    columns: Table  # the logits of each position, and then the mask


def walk_vectors(labels: int, length: int, states: int, is_entropy: bool) -> int:
    """The size of the tables that `_open_walk` lays out."""
    return (length + 2) * states * (1 + is_entropy) + length * (labels + 1)


@inline
def _open_walk(last: PlainTile, layout: Indices, accepting: Mask) -> _Walk:
    labels, length, states = layout[0, 1] + 0, layout[0, 2] + 0, len(accepting)
    record_size, ends = states * (1 + last.is_entropy), last.end
    for entry in range(record_size):
        ends[entry] = last.zero + (entry < states and accepting[entry])
    pasts = advance(ends, record_size)
    columns = as_table(advance(pasts, (length + 1) * record_size), last.narrow_zero)
    for position in range(length):  # A mask replaces these.
        columns[length * labels + position] = last.narrow_zero + 1.0
    return _Walk(labels, length, states, record_size, pasts, ends, columns)


@inline
def _load_record(tile: PlainTile, record: Table, leaf: int, states: int) -> None:
    for state in range(states):
        tile.values[leaf + state] = record[state]
    for state in range(states * tile.is_entropy):
        tile.tangents[leaf + state] = record[states + state]


@inline
def _write_record(tile: PlainTile, slots: Any, states: int, record: Table) -> None:
    for state in range(states):
        record[state] = tile.values[slots[state]]
    for state in range(states * tile.is_entropy):
        record[states + state] = tile.tangents[slots[state]]


@inline
def _step(tile: PlainTile, walk: _Walk, position: int, future: Table) -> Vector:
    """Run a program of the step, and return as `_load_variables` does."""
    labels, states = walk.labels, walk.states
    logits = advance(walk.columns, position * labels)
    is_counted = walk.columns[walk.length * labels + position]
    for label in range(labels):  # Padding may hold anything.
        logits[label] = if_less(0.0, is_counted, logits[label], 0.0)
    mass = converted(is_counted, tile.zero)
    invalid = load_softmax(tile, logits, np.int64(0), labels, mass)
    tile.values[labels] = 1.0 - mass
    load_surprises(tile, labels + 1)
    _load_record(tile, advance(walk.pasts, position * walk.record_size), labels + 1, states)
    _load_record(tile, future, labels + 1 + states, states)
    add_up(tile)
    return invalid


@inline
def _walk_forward(tile: PlainTile, walk: _Walk) -> Vector:
    """Leaves the whole chain's value at the root."""
    for entry in range(walk.record_size):
        walk.pasts[entry] = tile.zero + (entry == 0)
    invalid = tile.narrow_zero
    for position in range(walk.length):
        invalid += _step(tile, walk, position, walk.ends)
        following = advance(walk.pasts, (position + 1) * walk.record_size)
        _write_record(tile, tile.derivatives, walk.states, following)
    return invalid


@inline
def _walk_back(tile: PlainTile, walk: _Walk, outcome: Outcome) -> None:
    """Gradients take the place of the logits, and each state's future that of its past."""
    future, by_states = walk.ends, advance(tile.derivatives, walk.labels + 1)
    for position in range(walk.length - 1, -1, -1):
        _step(tile, walk, position, future)
        columns = advance(walk.columns, position * walk.labels)
        softmax_gradients(tile, outcome, np.int64(0), walk.labels, columns)
        future = advance(walk.pasts, position * walk.record_size)
        _write_record(tile, by_states, walk.states, future)


@kernel
def chain_kernel(
    part: Part,
    code: tuple[Matrix, Matrix, Mask],
    workspaces: Matrix,
    layout: Indices,
    logits: Matrix,
    mask: Matrix,
    is_entropy: bool,
    scale: float,
    losses: Matrix,
    totals: Matrix,
    gradient: Matrix,
) -> None:
    """`code` has the programs of `step_programs_of`, and which states accept."""
    forward_code, backward_code, accepting = code
    forward = open_tile(forward_code, first_table(workspaces[part[0]]), logits, is_entropy)
    backward = open_tile(backward_code, forward.end, logits, is_entropy)
    walk, total = _open_walk(backward, layout, accepting), 0.0
    was_flushing = flush_underflow(True)
    for row in range(part[1], part[2], ROWS):
        _stage(logits, mask, row, walk.columns)
        if _is_beyond_reach(forward, _walk_forward(forward, walk)):
            total = np.nan
            break
        outcome = outcome_of(forward, scale)
        if gradient.size:
            _walk_back(backward, walk, outcome)
            write_rows(walk.columns, gradient, row)
        total = _write_losses(outcome, walk.pasts, losses, row, total)
    flush_underflow(was_flushing)
    totals[part[0]] = total
