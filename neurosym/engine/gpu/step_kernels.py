"""The passes along a chain in Triton, on the tables of `step_tables.py`. The length is an argument.

One program walks each row back from its end, and for flows another walks it from its start. An edge's flow
then needs only those two values, so all positions find theirs at once. Values are logs, and each position's
are known up to a constant. `positions` counts the end as one.

A tile is `(WIDTH, GROUPS)`. Triton lays gathers out along the first axis, so with a group's edges there,
nothing has to pass through shared memory.
"""

import triton
import triton.language as tl

from neurosym.engine.gpu.launching import unspecialized

ABSENT = tl.constexpr(-1)  # as the stride of a matrix that was not given
INF = tl.constexpr(float("inf"))


@triton.jit
def _or_zero(top: tl.tensor) -> tl.tensor:
    """What to subtract from logs of which `top` is the largest."""
    return tl.where(top > -INF, top, 0.0)


@triton.jit
def _entries(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    other: tl.constexpr,
) -> tl.tensor:
    """`other` stands in outside the mask, and for all of an absent matrix."""
    return tl.load(matrix + row * stride + column, tl.where(stride == ABSENT, False, mask), other)


@triton.jit
def _edge_range(starts: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first edge of each group, and how many it has."""
    first = tl.load(starts + group, group < groups, 0)
    return first, tl.load(starts + group + 1, group < groups, 0) - first


@triton.jit
def _with_term(top: tl.tensor, total: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`exp(top) * total + exp(term)` in the same form."""
    higher = tl.maximum(top, term)
    ratio = tl.exp(tl.minimum(top, term) - _or_zero(higher))
    return higher, tl.where(term > top, total * ratio + 1, total + ratio)


@triton.jit
def _row_factor(log_value: tl.tensor, scale: tl.tensor, scale_stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    """What a row's flows add up to."""
    value = tl.load(log_value + row)
    factor = tl.load(scale + row * scale_stride, scale_stride != ABSENT, 1.0)
    return tl.where(value == value, tl.where(value > -INF, factor, 0 * factor), value)


@unspecialized
def read_leaves(
    leaves: tl.tensor,
    shifts: tl.tensor,
    given: tl.tensor,
    given_stride: tl.tensor,
    evidence: tl.tensor,
    evidence_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    states: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fill `leaves`, `(rows, positions, states)`, with the `given` ones that the evidence allows.

    Each position's largest goes to `shifts`, `(rows, positions)`, as NaN if some leaf is not defined.
    """
    place = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[None, :]
    row, position, state = place // positions, place % positions, tl.arange(0, WIDTH)[:, None]
    is_given = (row < rows) & (position < positions - 1)
    is_leaf = is_given & (state < states - 1)
    logs = _entries(given, given_stride, row, position * (states - 1) + state, is_leaf, 0.0)
    known = _entries(evidence, evidence_stride, row, position, is_given, float("nan"))

    is_defined = logs < INF
    is_open = is_leaf & is_defined & ((known == state) | (known != known))
    is_end = (position == positions - 1) & (state == states - 1)
    logs = tl.where(is_open | is_end, logs, -INF)
    shift = _or_zero(tl.max(logs, 0, keep_dims=True))
    tl.store(leaves + place * states + state, logs - shift, (row < rows) & (state < states))
    all_defined = tl.min(is_defined.to(tl.int32), 0, keep_dims=True) > 0
    tl.store(shifts + place, tl.where(all_defined, shift, float("nan")), row < rows)


@unspecialized
def read_weights(
    moves: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    columns: tl.tensor,
    num_edges: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `moves`, `(rows of weights, edges)`, with each edge's log-weight."""
    blocks = tl.cdiv(num_edges, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    edge = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(columns + edge, edge < num_edges, -1)
    logs = _entries(weights, weight_stride, row, column, column >= 0, 0.0)
    tl.store(moves + row * num_edges + edge, logs, edge < num_edges)


@triton.jit
def _is_defined(
    logs: tl.tensor, stride: tl.tensor, row: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    defined = tl.full([BLOCK], 1, tl.int32)
    first = 0
    while first < count:
        column = first + tl.arange(0, BLOCK)
        defined = tl.where(_entries(logs, stride, row, column, column < count, 0.0) < INF, defined, 0)
        first += BLOCK
    return tl.min(defined) > 0


@unspecialized
def walk(
    values: tl.tensor,
    log_value: tl.tensor,
    shifts: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    num_weights: tl.tensor,
    leaves: tl.tensor,
    moves: tl.tensor,
    move_stride: tl.tensor,
    edges: tl.tensor,
    starts: tl.tensor,
    num_edges: tl.tensor,
    nodes: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    MAXIMISE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Fill `values`, `(directions, rows, positions + 1, nodes)`, in the order of the steps.

    Direction 0 goes back from the end, and also gives the root's `log_value`.
    """
    row, direction = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values += (direction * rows + row) * (positions + 1) * nodes
    moves += row * move_stride
    starts += direction * nodes
    neighbours = edges + (1 - direction) * num_edges
    block, lane = tl.arange(0, GROUPS)[None, :], tl.arange(0, WIDTH)[:, None]
    nothing = tl.full([WIDTH, GROUPS], -INF, values.dtype.element_ty)

    done = 0
    while done < nodes:
        tl.store(values + done + block, tl.where(done + block == 0, 0.0, -INF), done + block < nodes)
        done += GROUPS

    taken_out = tl.zeros([], tl.float64)  # Small values keep their digits.
    shift = tl.zeros([], values.dtype.element_ty)
    step = 0
    while step < positions:
        tl.debug_barrier()  # Other threads wrote the values that this one reads.
        place = row * positions + tl.where(direction == 0, positions - 1 - step, step)
        taken_out += shift.to(tl.float64) + tl.load(shifts + place)
        largest = tl.full([1, GROUPS], -INF, values.dtype.element_ty)
        done = 0
        while done < nodes:
            node = done + block
            first, count = _edge_range(starts, node, nodes)
            top, total, widest, seen = nothing, tl.zeros_like(nothing), tl.max(count), 0
            while seen < widest:
                edge, is_edge = first + seen + lane, seen + lane < count
                term = tl.load(moves + edge, is_edge, -INF)
                term += tl.load(leaves + place * states + tl.load(edges + 2 * num_edges + edge, is_edge, 0))
                term += tl.load(values + tl.load(neighbours + edge, is_edge, 0))
                if MAXIMISE:
                    top = tl.maximum(top, term)
                else:
                    top, total = _with_term(top, total, term)
                seen += WIDTH
            best = tl.max(top, 0, keep_dims=True)
            value = best - shift
            if not MAXIMISE:
                value += tl.log(
                    tl.maximum(tl.sum(total * tl.exp(top - _or_zero(best)), 0, keep_dims=True), 1)
                )
            tl.store(values + nodes + node, value, node < nodes)
            largest = tl.maximum(largest, value)
            done += GROUPS
        shift = _or_zero(tl.max(largest))
        values += nodes
        step += 1

    tl.debug_barrier()
    if direction == 0:
        is_defined = _is_defined(weights, weight_stride, row, num_weights, GROUPS * WIDTH)
        tl.store(log_value + row, tl.where(is_defined, taken_out + tl.load(values), float("nan")))


@triton.jit
def _both_sides(
    values: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    nodes: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the walks left the values of all that comes before the position, and of all that comes after."""
    before = values + ((rows + row) * (positions + 1) + position) * nodes
    return before, values + (row * (positions + 1) + positions - 1 - position) * nodes


@triton.jit
def _edges_at(
    edges: tl.tensor, moves: tl.tensor, num_edges: tl.tensor, edge: tl.tensor, is_edge: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sources, targets and log-weights."""
    source, target = tl.load(edges + edge, is_edge, 0), tl.load(edges + num_edges + edge, is_edge, 0)
    return source, target, tl.load(moves + edge, is_edge, -INF)


@unspecialized
def leaf_flows(
    flows: tl.tensor,
    flow_stride: tl.tensor,
    sums: tl.tensor,
    values: tl.tensor,
    log_value: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    leaves: tl.tensor,
    moves: tl.tensor,
    move_stride: tl.tensor,
    edges: tl.tensor,
    starts: tl.tensor,
    num_edges: tl.tensor,
    nodes: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for each position of each row. Its flows add up to 1, however coarse the logs are.

    `sums`, `(rows, positions, 2)`, gets the log of its largest path, and the sum of all over that one.
    """
    place = tl.program_id(0).to(tl.int64)
    row, position = place // positions, place % positions
    before, after = _both_sides(values, row, position, nodes, rows, positions)
    state, lane = tl.arange(0, GROUPS)[None, :], tl.arange(0, WIDTH)[:, None]
    leaf = tl.load(leaves + place * states + state, state < states, -INF)
    first, count = _edge_range(starts + 2 * nodes, state, states)
    count = tl.where(leaf > -INF, count, 0)

    top = tl.full([WIDTH, GROUPS], -INF, values.dtype.element_ty)
    total, widest, seen = tl.zeros_like(top), tl.max(count), 0
    while seen < widest:
        edge, is_edge = first + seen + lane, seen + lane < count
        source, target, move = _edges_at(edges, moves + row * move_stride, num_edges, edge, is_edge)
        top, total = _with_term(top, total, move + leaf + tl.load(before + source) + tl.load(after + target))
        seen += WIDTH
    largest = _or_zero(tl.max(top))
    parts = tl.sum(total * tl.exp(top - largest), 0, keep_dims=True)
    whole = tl.maximum(tl.sum(parts), 1)
    tl.store(sums + 2 * place, largest)
    tl.store(sums + 2 * place + 1, whole)

    if flow_stride != ABSENT and position < positions - 1:
        flow = parts / whole * _row_factor(log_value, scale, scale_stride, row)
        tl.store(flows + row * flow_stride + position * (states - 1) + state, flow, state < states - 1)


@unspecialized
def weight_flows(
    flows: tl.tensor,
    num_weights: tl.tensor,
    sums: tl.tensor,
    values: tl.tensor,
    log_value: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    leaves: tl.tensor,
    moves: tl.tensor,
    move_stride: tl.tensor,
    edges: tl.tensor,
    starts: tl.tensor,
    num_edges: tl.tensor,
    nodes: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for some weights of a row. It rounds each path as `leaf_flows` did, whose `sums` it reads."""
    blocks = tl.cdiv(num_weights, GROUPS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * GROUPS + tl.arange(0, GROUPS)[None, :]
    lane = tl.arange(0, WIDTH)[:, None]
    first, count = _edge_range(starts + 2 * nodes + states, column, num_weights)

    total, widest, seen = tl.zeros([WIDTH, GROUPS], values.dtype.element_ty), tl.max(count), 0
    while seen < widest:
        edge, is_edge = first + seen + lane, seen + lane < count
        source, target, move = _edges_at(edges, moves + row * move_stride, num_edges, edge, is_edge)
        state = tl.load(edges + 2 * num_edges + edge, is_edge, 0)
        position = 0
        while position < positions:
            place = row * positions + position
            before, after = _both_sides(values, row, position, nodes, rows, positions)
            leaf = tl.load(leaves + place * states + state)
            path = move + leaf + tl.load(before + source) + tl.load(after + target)
            total += tl.exp(path - tl.load(sums + 2 * place)) * (1 / tl.load(sums + 2 * place + 1))
            position += 1
        seen += WIDTH
    flow = tl.sum(total, 0, keep_dims=True) * _row_factor(log_value, scale, scale_stride, row)
    tl.store(flows + row * num_weights + column, flow, column < num_weights)


@unspecialized
def follow(
    chosen: tl.tensor,
    draw_stride: tl.tensor,
    draws: tl.tensor,
    values: tl.tensor,
    leaves: tl.tensor,
    moves: tl.tensor,
    move_stride: tl.tensor,
    edges: tl.tensor,
    starts: tl.tensor,
    num_edges: tl.tensor,
    nodes: tl.tensor,
    states: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    MAXIMISE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Take one edge at each position, and put its state into `chosen`, `(draws, rows, T)`.

    It is the best edge, or else one that is drawn by the uniform number that `chosen` held.
    """
    path = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[None, :]
    draw, row, lane = path // rows, path % rows, tl.arange(0, WIDTH)[:, None]
    chosen += draw * draw_stride + row * (positions - 1)
    node = tl.zeros([1, GROUPS], tl.int32)
    position = 0
    while position < positions - 1:
        first, count = _edge_range(starts, node, nodes)
        _, target, term = _edges_at(edges, moves + row * move_stride, num_edges, first + lane, lane < count)
        state = tl.load(edges + 2 * num_edges + first + lane, lane < count, 0)
        term += tl.load(leaves + (row * positions + position) * states + state)
        term += tl.load(_both_sides(values, row, position, nodes, rows, positions)[1] + target)
        top = _or_zero(tl.max(term, 0, keep_dims=True))
        if MAXIMISE:  # A row without any state takes each first edge.
            taken = tl.min(tl.where(term == top, lane, WIDTH), 0, keep_dims=True) % WIDTH
        else:
            part = tl.exp(term - top)
            threshold = tl.load(chosen + position, draw < draws, 0.0) * tl.sum(part, 0, keep_dims=True)
            is_reached = (part > 0) & (tl.cumsum(part, 0) - part <= threshold)
            taken = tl.max(tl.where(is_reached, lane, 0), 0, keep_dims=True)
            tl.debug_barrier()  # Every thread has read the number that is overwritten.
        node = tl.load(edges + num_edges + first + taken)
        tl.store(chosen + position, tl.load(edges + 2 * num_edges + first + taken), draw < draws)
        position += 1
