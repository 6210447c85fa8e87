"""The passes on CPU. Each kernel walks the whole circuit for one tile of rows at a time.

A value is a mantissa of at least 1 and a whole exponent, both floats, with exponent `-inf` for zero. So
no edge needs `exp` or `log`, and nothing underflows. Values live in slots that are reused once their last
parent has run. All that the downward pass needs is the tape: each edge's share of its node.

numba's cache notices changes to this file alone, so the helpers stay in it. Touch it after editing `lanes`.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurosym.circuit.circuit import Indices
from neurosym.circuit.jit import jit
from neurosym.engine.cpu.lanes import (
    BLOCK,
    advance,
    any_positive,
    as_scalars,
    as_table,
    at_least,
    exponent_of,
    if_less,
    mantissa_of,
    pointer_to,
    power_of_two,
    round_down,
    small_exp,
    small_log,
    transpose_block,
    uniform,
    width_of,
    zero_lanes,
)
from neurosym.engine.cpu.threads import Part, Threaded

Matrix = NDArray[Any]
Vector = Any  # a `Lanes` value
Table = Any  # a pointer to `Lanes` values
# Callers cast these to NumPy's types, or numba would compile the helper again for each constant.
Int = int | np.int64
Flag = bool | np.bool_

# Kernels allocate nothing, so they need no reference counting.
kernel = partial(Threaded, _nrt=False)
helper = partial(jit, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = partial(helper, forceinline=True)

LN2 = math.log(2)
#: `code` starts with this many counts, which `_open` reads. Runs, targets, edges and cardinalities follow.
HEADER = 7


class Tile(NamedTuple):
    """A schedule in slots, and the tables of one thread's workspace."""

    num_leaves: int
    num_weights: int
    num_slots: int
    num_runs: int
    num_nodes: int
    num_shares: int
    runs: Any  # see `_run`
    targets: Any  # each node's slot, with the root's last
    edges: Any  # three slots each
    cardinalities: Any
    zero: Vector
    values: Table  # mantissa and exponent of each slot
    flows: Table  # one for each slot
    sigmoids: Table  # of the leaves and weights that came as logits
    staging: Table  # columns on their way in or out
    undefined: Table  # one vector: NaN where a weight is
    tape: Table


def workspace_vectors(num_slots: int, num_factors: int, tape: int) -> int:
    """The size of the tables that `_open` lays out."""
    return 3 * num_slots + 2 * num_factors + 1 + tape


@inline
def _open(code: Indices, workspace: Matrix, lanes: tuple[int, ...]) -> Tile:
    head = pointer_to(code)
    leaves, weights, slots, num_runs, nodes = head[0], head[1], head[2], head[3], head[4]
    runs = advance(head, HEADER)
    targets = advance(runs, 4 * num_runs)
    zero = zero_lanes(workspace, lanes)
    values = as_table(pointer_to(workspace), zero)
    flows = advance(values, 2 * slots)
    sigmoids = advance(flows, slots)
    staging = advance(sigmoids, leaves + weights)
    undefined = advance(staging, leaves + weights)
    return Tile(
        leaves, weights, slots, num_runs, nodes, head[6],
        runs, targets, advance(targets, nodes), advance(targets, nodes + 3 * head[5]),
        zero, values, flows, sigmoids, staging, undefined, advance(undefined, 1),
    )  # fmt: skip


@inline
def _run(tile: Tile, number: int) -> tuple[int, int, int, int]:
    """A stretch of like nodes: arity, first node, end node, first edge. A chain walks some many times."""
    run = advance(tile.runs, 4 * number)
    return run[0] + 0, run[2] + 0, run[2] + run[1] + 0, run[3] + 0


@inline
def _run_backwards(tile: Tile, number: int) -> tuple[int, int, int, int]:
    """Its arity, end node, first node and end edge."""
    arity, first, end, edge = _run(tile, number)
    return arity, end, first, edge + arity * (end - first)


@helper
def read_rows(matrix: Matrix, row: int, table: Table) -> None:
    """One vector for each column, from `row` on. Lanes past the end repeat the last row."""
    width, (rows, columns) = width_of(table), matrix.shape
    source, target = pointer_to(matrix), as_scalars(table)
    blocked = max(0, min(width, rows - row)) // BLOCK * BLOCK if columns >= BLOCK else 0
    for step in range(0, columns, BLOCK):
        column = min(step, columns - BLOCK)
        for lane in range(0, blocked, BLOCK):
            corner = advance(source, (row + lane) * columns + column)
            transpose_block(corner, columns, advance(target, column * width + lane), width)
    for lane in range(blocked, width):
        start = min(row + lane, rows - 1) * columns
        for column in range(columns):
            target[column * width + lane] = source[start + column]


@helper
def write_rows(table: Table, matrix: Matrix, row: int) -> None:
    """The inverse of `read_rows`."""
    width, (rows, columns) = width_of(table), matrix.shape
    source, target = as_scalars(table), pointer_to(matrix)
    used = min(width, rows - row)
    blocked = used // BLOCK * BLOCK if columns >= BLOCK else 0
    for lane in range(0, blocked, BLOCK):
        for step in range(0, columns, BLOCK):
            column = min(step, columns - BLOCK)
            corner = advance(target, (row + lane) * columns + column)
            transpose_block(advance(source, column * width + lane), width, corner, columns)
    for lane in range(blocked, used):
        for column in range(columns):
            target[(row + lane) * columns + column] = source[column * width + lane]


@inline
def split_exp(x: Vector) -> tuple[Vector, Vector]:
    exponent = round_down(x * (1 / LN2))
    rest = at_least(x - exponent * LN2, 0.0)
    return small_exp(if_less(rest, LN2, rest, LN2)), exponent


@helper
def _load(tile: Tile, matrix: Matrix, row: int, first: Int, count: Int) -> Vector:
    """Fill `count` slots from log-values, from half as many logits, or with ones. Flags NaN rows."""
    values, sigmoids = advance(tile.values, 2 * first), advance(tile.sigmoids, first)
    columns, invalid = matrix.shape[1], tile.zero
    read_rows(matrix, row, tile.staging)
    if columns == 0:
        for slot in range(count):
            values[2 * slot], values[2 * slot + 1] = tile.zero + 1.0, tile.zero
    elif columns == count:
        for slot in range(count):
            values[2 * slot], values[2 * slot + 1] = split_exp(tile.staging[slot])
            invalid = if_less(tile.staging[slot], np.inf, invalid, np.nan)
    else:
        for column in range(columns):
            logit = tile.staging[column]
            distance = if_less(logit, 0.0, logit, 0.0 - logit)
            invalid = if_less(distance, np.inf, invalid, np.nan)
            odds, exponent = split_exp(distance)
            likely = 2.0 / (1.0 + odds * power_of_two(exponent))
            unlikely, exponent = odds * likely, exponent - 1.0
            rare, common = unlikely * power_of_two(exponent), likely * 0.5
            off, on = 2 * column, 2 * column + 1
            values[2 * off] = if_less(logit, 0.0, likely, unlikely)
            values[2 * off + 1] = if_less(logit, 0.0, -1.0, exponent)
            values[2 * on] = if_less(logit, 0.0, unlikely, likely)
            values[2 * on + 1] = if_less(logit, 0.0, exponent, -1.0)
            sigmoids[off] = if_less(logit, 0.0, common, rare)
            sigmoids[on] = if_less(logit, 0.0, rare, common)
    return invalid


@inline
def _term(values: Table, edges: Any, edge: int, weighted: bool) -> tuple[Vector, Vector]:
    a, b = 2 * edges[3 * edge], 2 * edges[3 * edge + 1]
    mantissa, exponent = values[a] * values[b], values[a + 1] + values[b + 1]
    if weighted:
        w = 2 * edges[3 * edge + 2]
        return mantissa * values[w], exponent + values[w + 1]
    return mantissa, exponent


@inline
def _store(values: Table, slot: int, total: Vector, exponent: Vector) -> None:
    values[2 * slot], values[2 * slot + 1] = mantissa_of(total), exponent + exponent_of(total)


@helper
def _upward(
    tile: Tile,
    inputs: tuple[Matrix, Matrix, Matrix],
    row: int,
    warm: Flag,
    maximise: Flag,
    keep: Flag,
    result: Matrix,
) -> Vector:
    """Write the root's log-value, and return the root's flow: 1, 0 if its value is zero, or NaN.

    With `maximise`, a share is 1 for a best edge and otherwise 0. Without `keep`, no tape is left.
    A `warm` workspace still holds the weights of the last tile, which may be shared.
    """
    leaves, weights, evidence = inputs
    values, edges, targets, tape, zero = tile.values, tile.edges, tile.targets, tile.tape, tile.zero
    one, weighted = tile.num_leaves + tile.num_weights, weights.shape[1] > 0
    if len(weights) > 1 or not warm:
        tile.undefined[0] = _load(tile, weights, row, np.int64(tile.num_leaves), np.int64(tile.num_weights))
    invalid = tile.undefined[0] + _load(tile, leaves, row, np.int64(0), np.int64(tile.num_leaves))
    values[2 * one], values[2 * one + 1] = zero + 1.0, zero
    read_rows(evidence, row, tile.staging)
    at = 1
    for variable in range(evidence.shape[1]):
        for state in range(tile.cardinalities[variable]):
            gap = tile.staging[variable] - state
            values[at] = if_less(0.0, gap * gap, -np.inf, values[at])
            at += 2

    for run in range(tile.num_runs):
        arity, node, end, edge = _run(tile, run)
        stride = arity if keep else 0
        if arity == 1:
            while node < end:
                total, top = _term(values, edges, edge, weighted)
                _store(values, targets[node], total, top)
                node, edge = node + 1, edge + 1
        elif arity == 2 and not maximise:  # Most nodes: both terms stay in registers.
            while node < end:
                a, a_exponent = _term(values, edges, edge, weighted)
                b, b_exponent = _term(values, edges, edge + 1, weighted)
                top = at_least(a_exponent, b_exponent)
                a, b = a * power_of_two(a_exponent - top), b * power_of_two(b_exponent - top)
                total = at_least(a + b, 1.0)
                scale = 1.0 / total
                tape[0], tape[1] = a * scale, b * scale
                _store(values, targets[node], total, top)
                node, edge, tape = node + 1, edge + 2, advance(tape, stride)
        else:
            while node < end:
                top, total = zero - np.inf, zero
                for i in range(arity):
                    top = at_least(_term(values, edges, edge + i, weighted)[1], top)
                for i in range(arity):
                    a, a_exponent = _term(values, edges, edge + i, weighted)
                    tape[i] = a = a * power_of_two(a_exponent - top)
                    total = at_least(a, total) if maximise else total + a
                total = at_least(total, 1.0)
                scale = 1.0 / total
                for i in range(arity):
                    tape[i] = if_less(tape[i], total, 0.0, 1.0) if maximise else tape[i] * scale
                _store(values, targets[node], total, top)
                node, edge, tape = node + 1, edge + arity, advance(tape, stride)

    root, width = 2 * targets[tile.num_nodes - 1], width_of(values)
    values[root + 1] = values[root + 1] + invalid
    scalars = as_scalars(advance(values, root))
    for lane in range(min(width, len(result) - row)):
        result[row + lane] = math.log(np.float64(scalars[lane])) + scalars[width + lane] * LN2
    return if_less(-np.inf, values[root + 1], 1.0, 0.0) + invalid


@inline
def _start(tile: Tile, flows: Table, seed: Vector, keep_weights: bool) -> None:
    for slot in range(tile.num_leaves):
        flows[slot] = tile.zero
    for slot in range(tile.num_leaves + keep_weights * tile.num_weights, tile.num_slots):
        flows[slot] = tile.zero
    flows[tile.targets[tile.num_nodes - 1]] = seed


@inline
def _take(tile: Tile, flows: Table, node: int) -> Vector:
    """A node's flow. Its slot is left at zero for the next node that uses it."""
    slot = tile.targets[node]
    flow, flows[slot] = flows[slot], tile.zero
    return flow


@inline
def _send(tile: Tile, flows: Table, edge: int, flow: Vector) -> None:
    flows[tile.edges[3 * edge]] += flow
    flows[tile.edges[3 * edge + 1]] += flow
    if tile.num_weights:
        flows[tile.edges[3 * edge + 2]] += flow


@helper
def _downward(tile: Tile) -> None:
    """Send flow from the root in proportion to the shares."""
    flows, tape = tile.flows, advance(tile.tape, tile.num_shares)
    for run in range(tile.num_runs - 1, -1, -1):
        arity, node, end, edge = _run_backwards(tile, run)
        if arity == 1:
            while node > end:
                node, edge = node - 1, edge - 1
                _send(tile, flows, edge, _take(tile, flows, node))
        elif arity == 2:
            while node > end:
                node, edge, tape = node - 1, edge - 2, advance(tape, -2)
                flow = _take(tile, flows, node)
                _send(tile, flows, edge, flow * tape[0])
                _send(tile, flows, edge + 1, flow * tape[1])
        else:
            while node > end:
                node, edge, tape = node - 1, edge - arity, advance(tape, -arity)
                flow = _take(tile, flows, node)
                for i in range(arity):
                    _send(tile, flows, edge + i, flow * tape[i])


@helper
def _descend(tile: Tile, draw: bool, counter: int, rows: int) -> None:
    """Send all of a node's flow down one edge: drawn by the shares, or the first that has any."""
    flows, at = tile.flows, tile.num_shares + 0
    _start(tile, flows, tile.zero + 1.0, False)
    for run in range(tile.num_runs - 1, -1, -1):
        arity, node, end, edge = _run_backwards(tile, run)
        stride = 0 if arity == 1 else arity
        while node > end:
            node, edge, at = node - 1, edge - arity, at - stride
            if not any_positive(flows[tile.targets[node]]):
                continue
            flow = _take(tile, flows, node)
            if arity == 1:
                _send(tile, flows, edge, flow)
                continue
            tape = advance(tile.tape, at)
            threshold = passed = tile.zero
            if draw:  # Scaling by the shares' own sum means that rounding never picks an empty edge.
                for i in range(arity):
                    threshold += tape[i]
                threshold = threshold * uniform(flow, counter + at * rows)
            for i in range(arity):
                passed += tape[i]
                chosen = if_less(threshold, passed, flow, 0.0)
                _send(tile, flows, edge + i, chosen)
                flow = flow - chosen


@helper
def _gradients(tile: Tile, first: Int, count: Int, columns: int) -> Table:
    """The flows of `count` slots or, for half as many columns, the gradients of their logits."""
    flows, sigmoids = advance(tile.flows, first), advance(tile.sigmoids, first)
    if columns == count:
        return flows
    for column in range(columns):
        off, on = 2 * column, 2 * column + 1
        tile.staging[column] = flows[on] * sigmoids[off] - flows[off] * sigmoids[on]
    return tile.staging


@kernel
def flow_kernel(
    part: Part,
    code: Indices,
    workspaces: Matrix,
    lanes: tuple[int, ...],
    inputs: tuple[Matrix, Matrix, Matrix],
    log_value: Matrix,
    scale: Matrix,
    leaf_flows: Matrix,
    weight_flows: Matrix,
) -> None:
    tile = _open(code, workspaces[part[0]], lanes)
    keep, summed = leaf_flows.shape[1] + weight_flows.shape[1] > 0, scale.shape[1] > 0
    for row in range(part[1], part[2], len(lanes)):
        seed = _upward(tile, inputs, row, row > part[1], np.bool_(False), keep, log_value)
        if keep:
            read_rows(scale, row, tile.staging)
            _start(tile, tile.flows, seed * tile.staging[0] if summed else seed, summed and row > part[1])
            _downward(tile)
            write_rows(
                _gradients(tile, np.int64(0), np.int64(tile.num_leaves), leaf_flows.shape[1]), leaf_flows, row
            )
        if keep and (not summed or row + len(lanes) >= part[2]):
            table = _gradients(
                tile, np.int64(tile.num_leaves), np.int64(tile.num_weights), weight_flows.shape[1]
            )
            if summed:
                for index in range(weight_flows.shape[1] * len(lanes)):
                    weight_flows[part[0], index // len(lanes)] += as_scalars(table)[index]
            else:
                write_rows(table, weight_flows, row)


@kernel
def mean_log_kernel(
    part: Part,
    code: Indices,
    workspaces: Matrix,
    lanes: tuple[int, ...],
    inputs: tuple[Matrix, Matrix, Matrix],
    log_value: Matrix,
    result: Matrix,
) -> None:
    """The sum, over the leaves and weights, of flow times log-value."""
    tile = _open(code, workspaces[part[0]], lanes)
    for row in range(part[1], part[2], len(lanes)):
        seed = _upward(tile, inputs, row, row > part[1], np.bool_(False), np.bool_(True), log_value)
        _start(tile, tile.flows, seed, False)
        _downward(tile)
        total = tile.zero
        for slot in range(tile.num_leaves + tile.num_weights):
            mantissa, exponent, flow = tile.values[2 * slot], tile.values[2 * slot + 1], tile.flows[slot]
            log = small_log(mantissa_of(mantissa)) + (exponent + exponent_of(mantissa)) * LN2
            total += if_less(0.0, flow, flow * log, 0.0)
        tile.staging[0] = total
        write_rows(tile.staging, result, row)


@kernel
def state_kernel(
    part: Part,
    code: Indices,
    workspaces: Matrix,
    lanes: tuple[int, ...],
    inputs: tuple[Matrix, Matrix, Matrix],
    log_value: Matrix,
    states: Matrix,
    draw: bool,
    seed: int,
) -> None:
    """`states` is `(draws, rows, variables)`. A draw depends on its place alone, not on the tiling."""
    tile, rows = _open(code, workspaces[part[0]], lanes), len(log_value)
    for row in range(part[1], part[2], len(lanes)):
        _upward(tile, inputs, row, row > part[1], not draw, np.bool_(True), log_value)
        for index in range(len(states)):
            _descend(tile, draw, seed + index * tile.num_shares * rows + row, rows)
            leaf = 0
            for variable in range(states.shape[2]):
                chosen = tile.zero
                for state in range(1, tile.cardinalities[variable]):
                    chosen += tile.flows[leaf + state] * state
                tile.staging[variable], leaf = chosen, leaf + tile.cardinalities[variable]
            write_rows(tile.staging, states[index], row)


@inline
def _edge_sum(tile: Tile, table: Table, edge: int) -> Vector:
    return table[tile.edges[3 * edge]] + table[tile.edges[3 * edge + 1]] + table[tile.edges[3 * edge + 2]]


@kernel
def tangent_kernel(
    part: Part,
    code: Indices,
    workspaces: Matrix,
    lanes: tuple[int, ...],
    inputs: tuple[Matrix, Matrix, Matrix],
    log_value: Matrix,
    direction: Matrix,
    scale: Matrix,
    result: Matrix,
) -> None:
    """How the flows of the leaves and weights change as their log-values move along `direction`,
    plus `scale` times the flows.
    """
    tile = _open(code, workspaces[part[0]], lanes)
    # The values are spent once the shares are known, so tangents take their place.
    tangents, flows, shares = tile.values, tile.flows, tile.tape
    gaps = advance(shares, tile.num_shares)
    for row in range(part[1], part[2], len(lanes)):
        seed = _upward(tile, inputs, row, np.bool_(False), np.bool_(False), np.bool_(True), log_value)
        read_rows(direction, row, tangents)
        tangents[direction.shape[1]] = tile.zero
        at = 0
        for run in range(tile.num_runs):
            arity, node, end, edge = _run(tile, run)
            while node < end:
                if arity == 1:
                    mean = _edge_sum(tile, tangents, edge)
                else:
                    mean = tile.zero
                    for i in range(arity):
                        gaps[at + i] = _edge_sum(tile, tangents, edge + i)
                        mean += shares[at + i] * gaps[at + i]
                    for i in range(arity):
                        gaps[at + i] = gaps[at + i] - mean
                    at += arity
                tangents[tile.targets[node]] = mean
                node, edge = node + 1, edge + arity

        _start(tile, flows, seed, False)
        read_rows(scale, row, tile.staging)
        _start(tile, tangents, seed * tile.staging[0], False)
        for run in range(tile.num_runs - 1, -1, -1):
            arity, node, end, edge = _run_backwards(tile, run)
            while node > end:
                node, edge = node - 1, edge - arity
                flow, change = _take(tile, flows, node), _take(tile, tangents, node)
                if arity == 1:
                    _send(tile, flows, edge, flow)
                    _send(tile, tangents, edge, change)
                    continue
                at -= arity
                for i in range(arity):
                    _send(tile, flows, edge + i, shares[at + i] * flow)
                    _send(tile, tangents, edge + i, shares[at + i] * (change + flow * gaps[at + i]))
        write_rows(tangents, result, row)
