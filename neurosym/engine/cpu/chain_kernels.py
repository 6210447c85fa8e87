"""The passes along a chain on CPU: one row at a time, with the nodes of a step in vector registers.

Values are scaled to a total of 1 at each step. One that would underflow is raised to a floor, and marked. If
the marked ones turn out to matter, the row is reported as `DOUBTFUL`, and the general engine takes over.
A row whose labels are all known has one path, and its scores are simply added up.
"""

import math
from typing import NamedTuple

import numpy as np

from neurosym.circuit.circuit import Indices, Mask
from neurosym.circuit.jit import jit
from neurosym.engine.cpu.kernels import Matrix, Vector, helper, inline, split_exp
from neurosym.engine.cpu.lanes import (
    advance,
    as_table,
    at_least,
    if_less,
    largest_of,
    pointer_to,
    power_of_two,
    sum_of,
    zero_lanes,
)
from neurosym.engine.cpu.threads import Part, Threaded

DOUBTFUL = math.inf
WIDEST_SPREAD = 35.0  # of the log-weights; with `_FLOOR`, no product leaves float32's range
_FLOOR, _TINY = 1e-22, 2e-38  # after and before scaling
_NEGLIGIBLE = 1e-12  # the share of the total that a raised value may carry
_CHUNK = 32  # positions whose vectors stay in the first cache together
_FORWARD, _BACKWARD = 0, 1
_FREE, _SKIPPED, _IMPOSSIBLE, _MIXED, _UNDEFINED = -1, -2, -3, -4, -5


class Step(NamedTuple):
    """A link under one set of weights. Its matrices are aligned, with rows padded to whole vectors.

    The start is the last node here. No edge leads to it, so 16 other nodes take one vector and not two.
    """

    labels: Indices  # (nodes,)
    may_end: Mask
    columns: Indices  # (nodes, nodes), with -1 where there is no edge
    end_columns: Indices
    successors: Indices  # (nodes, labels)
    rows: Indices  # (2, blocks, nodes): for each vector of columns of each matrix, the rows with an edge
    row_counts: Indices  # (2, blocks)
    logs: Matrix  # the log-weights as they came
    moves: Matrix  # (2, nodes, width): each edge's weight or its log, forward and then transposed
    ends: Matrix  # (width,)
    shift: float  # the log of what all weights were divided by
    lanes: tuple[int, ...]


class _Trace(NamedTuple):
    """One row's upward pass. Entry `t` is after `t` positions that are not skipped, which are `positions`."""

    positions: Indices
    values: Matrix  # (T + 1, width)
    sums: Matrix  # the same, before the emissions; the downward pass leaves flows over sums here
    raised: Matrix  # the same shape, with 1 for a raised value
    emissions: Matrix  # (width,)
    futures: Matrix  # (width,): each node's flow over its value
    totals: Matrix  # (nodes, width): each transition's flow over its weight


def scratch_rows(nodes: int, length: int) -> int:
    return 3 * (length + 1) + 2 + nodes


@jit
def _new_trace(scratch: Matrix, nodes: int, length: int) -> _Trace:
    history = scratch[nodes + 2 :].reshape(3, length + 1, -1)
    scratch[: nodes + 3] = 0
    history[0, :, nodes - 1] = 0  # the start's values, which no step writes
    positions, totals = np.empty(length, np.int32), scratch[2 : nodes + 2]
    return _Trace(positions, history[0], history[1], history[2], scratch[0], scratch[1], totals)


@jit
def span(logs: Matrix) -> tuple[float, float]:
    """The least and the largest of 0 and the log-weights that are not `-inf`. NaN counts as infinite."""
    least = largest = 0.0
    for log in logs:
        if log < least and log > -np.inf:
            least = log
        elif not log <= largest:
            largest = log if log == log else np.inf
    return least, largest


@jit
def fill(step: Step, values: Matrix, in_logs: bool) -> None:
    """`values` are the weights over `exp(shift)`, or their logs."""
    nothing, neutral = (-np.inf, 0.0) if in_logs else (0.0, math.exp(-step.shift))
    step.moves[:], step.ends[:] = nothing, nothing
    for node in range(len(step.labels)):
        end = step.end_columns[node]
        step.ends[node] = nothing if not step.may_end[node] else neutral if end < 0 else values[end]
        for successor, column in enumerate(step.columns[node]):
            if column >= 0:
                step.moves[_FORWARD, node, successor] = values[column]
                step.moves[_BACKWARD, successor, node] = values[column]


@inline
def _vectors(step: Step, array: Matrix) -> Matrix:
    return as_table(pointer_to(array), zero_lanes(array, step.lanes))


@inline
def _start(step: Step) -> int:
    return len(step.labels) - 1


@inline
def _blocks(step: Step) -> int:
    """The vectors that hold the nodes before the start."""
    return (_start(step) + len(step.lanes) - 1) // len(step.lanes)


@inline
def _stride(step: Step) -> int:
    """The vectors from one row of a matrix to the next."""
    return len(step.ends) // len(step.lanes)


@inline
def _with_term(total: Vector, row: Vector, value: float, in_logs: bool) -> Vector:
    return at_least(row + value, total) if in_logs else total + row * value


@inline
def _multiply(step: Step, values: Matrix, direction: int, result: Matrix, in_logs: bool) -> None:
    """`result = values @ moves[direction]`; in logs, with `max` and `+`."""
    stride, factors = _stride(step), pointer_to(values)
    nothing = zero_lanes(result, step.lanes) - (np.inf if in_logs else 0.0)
    for block in range(_blocks(step)):
        column = advance(_vectors(step, step.moves[direction]), block)
        rows, count = pointer_to(step.rows[direction, block]), step.row_counts[direction, block]
        even = odd = nothing  # Two chains keep the core busy.
        for pair in range(count // 2):
            first, second = rows[2 * pair], rows[2 * pair + 1]
            even = _with_term(even, column[first * stride], factors[first], in_logs)
            odd = _with_term(odd, column[second * stride], factors[second], in_logs)
        if count % 2:
            last = rows[count - 1]
            even = _with_term(even, column[last * stride], factors[last], in_logs)
        _vectors(step, result)[block] = at_least(even, odd) if in_logs else even + odd


@inline
def _kind(leaves: Matrix, evidence: Matrix, position: int) -> int:
    """The position's known label, or one of the kinds above."""
    skip, is_defined, has_label = len(leaves) - 1, True, False
    for label in range(skip):
        is_defined &= leaves[label] < np.inf
        has_label |= leaves[label] > -np.inf
    if not is_defined:
        return _UNDEFINED
    known = evidence[position] if len(evidence) else np.nan
    if known == known:
        if not 0 <= known <= skip or known != int(known) or leaves[int(known)] == -np.inf:
            return _IMPOSSIBLE
        return _SKIPPED if known == skip else int(known)
    if leaves[skip] > -np.inf:
        return _MIXED if has_label else _SKIPPED
    return _FREE if has_label else _IMPOSSIBLE


@inline
def _failure(kind: int) -> float:
    return -np.inf if kind == _IMPOSSIBLE else DOUBTFUL if kind == _MIXED else np.nan


@inline
def _read_emissions(step: Step, leaves: Matrix, kind: int, emissions: Matrix) -> None:
    logs = pointer_to(leaves)
    for node in range(_start(step)):
        label = step.labels[node]
        emissions[node] = logs[label] if (kind == _FREE) | (kind == label) else -np.inf


@inline
def _emit(step: Step, trace: _Trace, at: int) -> tuple[float, bool]:
    """Fill the values. Returns the log of what they were divided by, and whether any was raised."""
    emissions, sums = _vectors(step, trace.emissions), _vectors(step, trace.sums[at])
    values, raised = _vectors(step, trace.values[at]), _vectors(step, trace.raised[at])
    zero = zero_lanes(trace.emissions, step.lanes)
    tops, totals, marks = zero - np.inf, zero, zero
    for block in range(_blocks(step)):
        emissions[block] = if_less(0.0, sums[block], emissions[block], -np.inf)
        tops = at_least(emissions[block], tops)
    top = largest_of(tops)
    if top == -np.inf:
        return -np.inf, False
    for block in range(_blocks(step)):
        mantissa, exponent = split_exp(emissions[block] - top)
        values[block] = sums[block] * mantissa * power_of_two(exponent)
        totals += values[block]
    total = sum_of(totals)
    least = max(_TINY, _FLOOR * total)
    for block in range(_blocks(step)):
        floors = if_less(-np.inf, emissions[block], zero + least, zero)
        raised[block] = if_less(values[block], floors, 1.0, zero)
        values[block] = at_least(values[block], floors) / total
        marks += raised[block]
    return np.float64(top) + math.log(np.float64(total)), sum_of(marks) > 0


@inline
def _dot(values: Matrix, weights: Matrix, nodes: int) -> float:
    total = 0.0
    for node in range(nodes):
        total += np.float64(values[node]) * weights[node]
    return total


@helper
def _upward(step: Step, leaves: Matrix, evidence: Matrix, trace: _Trace) -> tuple[float, int, bool]:
    """The log-value, the positions that are not skipped, and whether any value was raised."""
    log_value, count, any_raised = step.shift, 0, False
    trace.values[0, _start(step)] = 1
    for position in range(len(leaves)):
        kind = _kind(leaves[position], evidence, position)
        if kind < _SKIPPED:
            return _failure(kind), 0, False
        if kind == _SKIPPED:
            log_value += leaves[position, -1]
            continue
        trace.positions[count] = position
        count += 1
        _multiply(step, trace.values[count - 1], _FORWARD, trace.sums[count], False)
        _read_emissions(step, leaves[position], kind, trace.emissions)
        log_scale, has_raised = _emit(step, trace, count)
        if log_scale == -np.inf:
            return -np.inf, 0, False
        log_value += log_scale + step.shift
        any_raised |= has_raised
    total = _dot(trace.values[count], step.ends, len(step.labels))
    return log_value + math.log(total) if total > 0 else -np.inf, count, any_raised


@inline
def _send_down(step: Step, trace: _Trace, at: int, scale: float) -> bool:
    """Turn `futures` into flows times `scale`, and `sums` into flows over sums. False if in doubt."""
    values, sums = _vectors(step, trace.values[at]), _vectors(step, trace.sums[at])
    futures, raised = _vectors(step, trace.futures), _vectors(step, trace.raised[at])
    doubts = zero = zero_lanes(trace.futures, step.lanes)
    for block in range(_blocks(step)):
        flows = if_less(0.0, values[block], values[block] * futures[block], zero)
        limits = if_less(0.0, raised[block], _NEGLIGIBLE, zero + 2.0)
        doubts += if_less(flows, limits, zero, 1.0)
        sums[block] = if_less(0.0, flows, flows / sums[block], zero)
        futures[block] = if_less(0.0, raised[block], zero, flows * scale)
    return sum_of(doubts) == 0


@helper
def _downward(step: Step, trace: _Trace, count: int, scale: float, leaves: Matrix, weights: Matrix) -> bool:
    """Add the flows times `scale` into `leaves` and the ends' `weights`, unless empty. False if in doubt."""
    nodes, futures, last = len(step.labels), trace.futures, trace.values[count]
    total = _dot(last, step.ends, nodes)
    for node in range(nodes):
        futures[node] = step.ends[node] / total if last[node] > 0 else 0
        if len(weights) and step.end_columns[node] >= 0:
            weights[step.end_columns[node]] += scale * last[node] * futures[node]
    for at in range(count, 0, -1):
        if not _send_down(step, trace, at, scale):
            return False
        if len(leaves):
            of_labels = pointer_to(leaves[trace.positions[at - 1]])
            for node in range(_start(step)):
                of_labels[step.labels[node]] += futures[node]
        _multiply(step, trace.sums[at], _BACKWARD, futures, False)
    return True


@helper
def _add_transitions(step: Step, trace: _Trace, count: int, scale: float) -> None:
    """After the downward pass, add the row's share to `totals`."""
    stride, width = _stride(step), trace.values.shape[1]
    for first in range(0, count, _CHUNK):
        for block in range(_blocks(step)):
            sent = advance(_vectors(step, trace.sums[first + 1]), block)
            for node in step.rows[_FORWARD, block, : step.row_counts[_FORWARD, block]]:
                sources, total = (
                    advance(pointer_to(trace.values[first]), node),
                    zero_lanes(trace.sums, step.lanes),
                )
                for at in range(min(_CHUNK, count - first)):
                    total += sent[at * stride] * sources[at * width]
                _vectors(step, trace.totals[node])[block] += total * scale


@helper
def _collect(step: Step, totals: Matrix, weights: Matrix) -> None:
    for node in range(len(step.labels)):
        for successor in range(len(step.labels)):
            weight = step.moves[_FORWARD, node, successor]
            if weight > 0:
                weights[step.columns[node, successor]] += totals[node, successor] * weight
            totals[node, successor] = 0


@inline
def _take_weight(step: Step, column: int, scale: float, flows: Matrix) -> float:
    if column >= 0 and len(flows):
        flows[column] += scale
    return step.logs[column] if column >= 0 else 0.0


@helper
def _follow_labels(
    step: Step, leaves: Matrix, evidence: Matrix, scale: float, leaf_flows: Matrix, weights: Matrix
) -> tuple[float, bool]:
    """The log-value of the one path that known labels leave, and whether they do. Adds flows unless empty."""
    node, log_value = _start(step), 0.0
    for position in range(len(leaves)):
        kind = _kind(leaves[position], evidence, position)
        if kind == _FREE or kind < _SKIPPED or (kind != _SKIPPED and step.successors[node, kind] < 0):
            return 0.0, False
        leaf = -1 if kind == _SKIPPED else kind
        log_value += leaves[position, leaf]
        if len(leaf_flows):
            leaf_flows[position, leaf] = scale
        if kind != _SKIPPED:
            successor = step.successors[node, kind]
            log_value += _take_weight(step, step.columns[node, successor], scale, weights)
            node = successor
    log_value += _take_weight(step, step.end_columns[node], scale, weights)
    return log_value, step.ends[node] > 0 and log_value > -np.inf


@helper
def _row_flows(
    step: Step,
    trace: _Trace,
    leaves: Matrix,
    evidence: Matrix,
    scale: float,
    leaf_flows: Matrix,
    weights: Matrix,
) -> float:
    log_value, is_path = _follow_labels(step, leaves, evidence, scale, leaf_flows[:0], weights[:0])
    is_wanted = len(leaf_flows) + len(weights) > 0
    if is_path:
        return (
            _follow_labels(step, leaves, evidence, scale, leaf_flows, weights)[0] if is_wanted else log_value
        )
    log_value, count, any_raised = _upward(step, leaves, evidence, trace)
    if not (math.isfinite(log_value) and (is_wanted or any_raised)):
        return log_value
    if not _downward(step, trace, count, scale, leaf_flows, weights):
        return DOUBTFUL
    if len(weights):
        _add_transitions(step, trace, count, scale)
    for position in range(len(leaf_flows)):
        leaf_flows[position, -1] = scale
    for at in range(count if len(leaf_flows) else 0):
        leaf_flows[trace.positions[at], -1] = 0
    return log_value


@Threaded
def flow_rows(
    part: Part,
    step: Step,
    scratches: Matrix,
    leaves: Matrix,
    evidence: Matrix,
    log_value: Matrix,
    scale: Matrix,
    leaf_flows: Matrix,
    weight_flows: Matrix,
) -> None:
    """`leaves` and their flows are `(rows, T, labels + 1)`. With a `scale`, weights have a row a part."""
    trace = _new_trace(scratches[part[0]], len(step.labels), leaves.shape[1])
    for row in range(part[1], part[2]):
        own, known = leaves[row % len(leaves)], evidence[row % len(evidence)]
        weights, factor = weight_flows[part[0] if len(scale) else row], scale[row] if len(scale) else 1.0
        log_value[row] = _row_flows(step, trace, own, known, factor, leaf_flows[row], weights)
        if math.isnan(log_value[row]):
            leaf_flows[row], weights[:] = np.nan, np.nan
        if len(weights) and (not len(scale) or row == part[2] - 1):
            _collect(step, trace.totals, weights)


@inline
def _pick(values: Matrix, weights: Matrix, nodes: int, threshold: float) -> int:
    """A node in proportion to `values * weights`, for a `threshold` that is uniform in [0, 1)."""
    chosen, left = 0, threshold * _dot(values, weights, nodes)
    for node in range(nodes):
        share = np.float64(values[node]) * weights[node]
        if share > 0 and left >= 0:
            chosen, left = node, left - share
    return chosen


@Threaded
def drawn_rows(
    part: Part,
    step: Step,
    scratches: Matrix,
    leaves: Matrix,
    evidence: Matrix,
    log_value: Matrix,
    states: Matrix,
) -> None:
    """`states`, `(draws, rows, T)`, comes filled with uniform numbers."""
    nodes = len(step.labels)
    trace = _new_trace(scratches[part[0]], nodes, leaves.shape[1])
    no_leaves, no_weights = np.empty((0, 0), leaves.dtype), np.empty(0, leaves.dtype)
    for row in range(part[1], part[2]):
        own, known = leaves[row % len(leaves)], evidence[row % len(evidence)]
        log_value[row], count, any_raised = _upward(step, own, known, trace)
        needs_check = any_raised and math.isfinite(log_value[row])
        if needs_check and not _downward(step, trace, count, 1.0, no_leaves, no_weights):
            log_value[row] = DOUBTFUL
        for draw in states[:, row]:
            thresholds, weights = draw.copy(), step.ends
            draw[:] = leaves.shape[2] - 1
            for at in range(count, 0, -1):
                node = _pick(trace.values[at], weights, nodes, thresholds[at - 1])
                draw[trace.positions[at - 1]], weights = step.labels[node], step.moves[_BACKWARD, node]


@inline
def _add_and_lower(step: Step, first: Matrix, second: Matrix, result: Matrix) -> float:
    """`result = first + second`, less its largest entry, which is returned: small scores keep digits."""
    sums, tops = _vectors(step, result), zero_lanes(result, step.lanes) - np.inf
    for block in range(_blocks(step)):
        sums[block] = _vectors(step, first)[block] + _vectors(step, second)[block]
        tops = at_least(sums[block], tops)
    top = largest_of(tops)
    for block in range(_blocks(step) if top > -np.inf else 0):
        sums[block] = sums[block] - top
    return top


@inline
def _best(step: Step, scores: Matrix, weights: Matrix, spare: Matrix) -> tuple[int, float]:
    top = _add_and_lower(step, scores, weights, spare)
    for node in range(_start(step)):
        if spare[node] == 0:
            return node, top
    return 0, top


@helper
def _best_path(step: Step, leaves: Matrix, evidence: Matrix, trace: _Trace, states: Matrix) -> float:
    """Viterbi's algorithm on log-weights."""
    scores, total, count = trace.values, 0.0, 0
    for position in range(len(leaves)):
        kind = _kind(leaves[position], evidence, position)
        if kind < _SKIPPED:
            return _failure(kind)
        if kind == _SKIPPED:
            total += leaves[position, -1]
            continue
        trace.positions[count] = position
        count += 1
        _multiply(step, scores[count - 1], _FORWARD, scores[count], True)
        _read_emissions(step, leaves[position], kind, trace.emissions)
        total += _add_and_lower(step, scores[count], trace.emissions, scores[count])
    if count == 0:
        return total + step.ends[_start(step)]
    node, top = _best(step, scores[count], step.ends, trace.futures)
    for at in range(count, 0, -1):
        states[trace.positions[at - 1]] = step.labels[node]
        node = _best(step, scores[at - 1], step.moves[_BACKWARD, node], trace.futures)[0]
    return total + top


@Threaded
def best_rows(
    part: Part,
    step: Step,
    scratches: Matrix,
    leaves: Matrix,
    evidence: Matrix,
    log_value: Matrix,
    states: Matrix,
) -> None:
    """`states` is `(1, rows, T)`."""
    trace = _new_trace(scratches[part[0]], len(step.labels), leaves.shape[1])
    trace.values[0] = trace.values[:, _start(step)] = -np.inf
    trace.values[0, _start(step)] = 0
    states[0, part[1] : part[2]] = leaves.shape[2] - 1
    for row in range(part[1], part[2]):
        own, known = leaves[row % len(leaves)], evidence[row % len(evidence)]
        log_value[row] = _best_path(step, own, known, trace, states[0, row])
