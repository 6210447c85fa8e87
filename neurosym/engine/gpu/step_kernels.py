"""The passes along a chain in Triton, on the tables of `step_tables.py`. The length is an argument.

One program walks each row back from its end, and for flows another walks it from its start. An edge's flow
then needs only those two values, so all positions find theirs at once. Values are logs, and each position's
are known up to a constant. `positions` counts the end as one.

With `TANGENTS`, each leaf, move and value has its derivative along some direction, `twins` places further on.
"""

import triton
import triton.language as tl

from neurosym.engine.gpu.launching import INFINITY, unspecialized

ABSENT = tl.constexpr(-1)  # as the stride of a matrix that was not given


@triton.jit
def _or_zero(top: tl.tensor) -> tl.tensor:
    """What to subtract from logs of which `top` is the largest."""
    return tl.where(top > -INFINITY, top, 0.0)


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
def _tile(GROUPS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The group and the lane of each entry. With two axes, each gather would pass through shared memory."""
    entry = tl.arange(0, GROUPS * WIDTH)
    return entry // WIDTH, entry % WIDTH


@triton.jit
def _group_sums(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(tile, [tile.numel // WIDTH, WIDTH]), 1)


@triton.jit
def _edge_range(starts: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first edge of each group, and how many it has."""
    first = tl.load(starts + group, group < groups, 0)
    return first, tl.load(starts + group + 1, group < groups, 0) - first


@triton.jit
def _rescaled(top: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The higher of two logs, and the `exp` of each less that one."""
    rises = term > top
    higher = tl.where(rises, term, top)
    ratio = tl.exp(tl.where(rises, top, term) - _or_zero(higher))
    return higher, tl.where(rises, ratio, 1), tl.where(rises, 1, ratio)


@triton.jit
def _root_flow(log_value: tl.tensor) -> tl.tensor:
    """1; or 0 if the value is zero, and NaN if it is that."""
    return tl.where(log_value > -INFINITY, 1, tl.where(log_value == -INFINITY, 0, log_value))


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

    is_defined = logs < INFINITY
    is_open = is_leaf & is_defined & ((known == state) | (known != known))
    is_end = (position == positions - 1) & (state == states - 1)
    logs = tl.where(is_open | is_end, logs, -INFINITY)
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
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `moves`, `(rows or 1, edges)`, with each edge's log-weight."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(columns + place % num_edges, place < size, -1)
    logs = _entries(weights, weight_stride, place // num_edges, column, column >= 0, 0.0)
    tl.store(moves + place, logs, place < size)


@triton.jit
def _is_defined(
    logs: tl.tensor, stride: tl.tensor, row: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    defined = tl.full([BLOCK], 1, tl.int32)
    first = 0
    while first < count:
        column = first + tl.arange(0, BLOCK)
        defined = tl.where(_entries(logs, stride, row, column, column < count, 0.0) < INFINITY, defined, 0)
        first += BLOCK
    return tl.min(defined) > 0


@triton.jit
def _pooled(
    tables: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    lane: tl.tensor,
    twins: tl.tensor,
    MAXIMISE: tl.constexpr,
    TANGENTS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each node: the log of its largest term, the sum of all over that one, and their mean tangent."""
    moves, leaves, edge_states, values, neighbours = tables
    total = tl.zeros([GROUPS * WIDTH], moves.dtype.element_ty)
    top, moment, widest, seen = total - INFINITY, total, tl.max(count), 0
    while seen < widest:
        edge, is_edge = first + seen + lane, seen + lane < count
        leaf = leaves + tl.load(edge_states + edge, is_edge, 0)
        rest = values + tl.load(neighbours + edge, is_edge, 0)
        term = tl.load(moves + edge, is_edge, -INFINITY) + tl.load(leaf) + tl.load(rest)
        if MAXIMISE:
            top = tl.maximum(top, term)
        else:
            top, kept, added = _rescaled(top, term)
            total = kept * total + added
            if TANGENTS:
                tangent = tl.load(moves + twins + edge, is_edge, 0.0) + tl.load(leaf + twins)
                moment = kept * moment + added * (tangent + tl.load(rest + twins))
        seen += WIDTH
    by_node = tl.reshape(top, [GROUPS, WIDTH])
    best = tl.max(by_node, 1)
    kept = tl.reshape(tl.exp(by_node - _or_zero(best)[:, None]), [GROUPS * WIDTH])
    whole = tl.maximum(_group_sums(kept * total, WIDTH), 1)
    return best, whole, _group_sums(kept * moment, WIDTH) / whole


@unspecialized
def walk(
    log_value: tl.tensor,
    shifts: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    num_weights: tl.tensor,
    values: tl.tensor,
    twins: tl.tensor,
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
    TANGENTS: tl.constexpr,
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
    block = tl.arange(0, GROUPS)
    group, lane = _tile(GROUPS, WIDTH)

    done = 0
    while done < nodes:
        tl.store(values + done + block, tl.where(done + block == 0, 0.0, -INFINITY), done + block < nodes)
        done += GROUPS

    taken_out = tl.zeros([], tl.float64)  # Small values keep their digits.
    shift = tl.zeros([], values.dtype.element_ty)
    step = 0
    while step < positions:
        tl.debug_barrier()  # Other threads wrote the values that this one reads.
        place = row * positions + tl.where(direction == 0, positions - 1 - step, step)
        taken_out += shift.to(tl.float64) + tl.load(shifts + place)
        largest = tl.full([GROUPS], -INFINITY, values.dtype.element_ty)
        done = 0
        while done < nodes:
            node = done + block
            first, count = _edge_range(starts, done + group, nodes)
            tables = (moves, leaves + place * states, edges + 2 * num_edges, values, neighbours)
            top, total, tangent = _pooled(
                tables, first, count, lane, twins, MAXIMISE, TANGENTS, GROUPS, WIDTH
            )
            value = top - shift if MAXIMISE else top - shift + tl.log(total)
            tl.store(values + nodes + node, value, node < nodes)
            if TANGENTS:
                tl.store(values + twins + nodes + node, tangent, node < nodes)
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
    return source, target, tl.load(moves + edge, is_edge, -INFINITY)


@unspecialized
def leaf_flows(
    flows: tl.tensor,
    flow_stride: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    sums: tl.tensor,
    log_value: tl.tensor,
    values: tl.tensor,
    twins: tl.tensor,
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
    TANGENTS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for each position of each row. Its shares add up to 1, however coarse the logs are.

    An edge gives its share times the row's `scale`, and with `TANGENTS`, times its tangent less the mean too.
    `sums`, `(rows, positions, 3)`, gets the largest term's log, that term's share, and `scale` less the mean.
    """
    place = tl.program_id(0).to(tl.int64)
    row, position = place // positions, place % positions
    before, after = _both_sides(values, row, position, nodes, rows, positions)
    moves += row * move_stride
    state, lane = _tile(GROUPS, WIDTH)
    leaf = tl.load(leaves + place * states + state, state < states, -INFINITY)
    first, count = _edge_range(starts + 2 * nodes, state, states)
    count = tl.where(leaf > -INFINITY, count, 0)

    total = tl.zeros([GROUPS * WIDTH], moves.dtype.element_ty)
    top, moment, widest, seen = total - INFINITY, total, tl.max(count), 0
    while seen < widest:
        edge, is_edge = first + seen + lane, seen + lane < count
        source, target, move = _edges_at(edges, moves, num_edges, edge, is_edge)
        top, kept, added = _rescaled(top, move + leaf + tl.load(before + source) + tl.load(after + target))
        total = kept * total + added
        if TANGENTS:
            tangent = tl.load(moves + twins + edge, is_edge, 0.0)
            tangent += tl.load(leaves + twins + place * states + state, state < states, 0.0)
            tangent += tl.load(before + twins + source) + tl.load(after + twins + target)
            moment = kept * moment + added * tangent
        seen += WIDTH
    largest = _or_zero(tl.max(top))
    kept = tl.exp(top - largest)
    parts = _group_sums(kept * total, WIDTH)
    unit = 1 / tl.maximum(tl.sum(parts), 1)
    factor = tl.load(scale + row * scale_stride, scale_stride != ABSENT, 1.0)
    moments = 0.0
    if TANGENTS:
        moments = _group_sums(kept * moment, WIDTH)
        factor -= tl.sum(moments) * unit
    tl.store(sums + 3 * place, largest)
    tl.store(sums + 3 * place + 1, unit)
    tl.store(sums + 3 * place + 2, factor)

    if flow_stride != ABSENT and position < positions - 1:
        flow = (parts * factor + moments) * unit * _root_flow(tl.load(log_value + row))
        column = tl.arange(0, GROUPS)
        tl.store(flows + row * flow_stride + position * (states - 1) + column, flow, column < states - 1)


@unspecialized
def weight_flows(
    flows: tl.tensor,
    flow_stride: tl.tensor,
    num_weights: tl.tensor,
    sums: tl.tensor,
    log_value: tl.tensor,
    values: tl.tensor,
    twins: tl.tensor,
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
    TANGENTS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for some weights of a row. It rounds each term as `leaf_flows` did, whose `sums` it reads."""
    blocks = tl.cdiv(num_weights, GROUPS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    moves += row * move_stride
    first_column = tl.program_id(0) % blocks * GROUPS
    group, lane = _tile(GROUPS, WIDTH)
    first, count = _edge_range(starts + 2 * nodes + states, first_column + group, num_weights)

    total, widest, seen = tl.zeros([GROUPS * WIDTH], moves.dtype.element_ty), tl.max(count), 0
    while seen < widest:
        edge, is_edge = first + seen + lane, seen + lane < count
        source, target, move = _edges_at(edges, moves, num_edges, edge, is_edge)
        state = tl.load(edges + 2 * num_edges + edge, is_edge, 0)
        position = 0
        while position < positions:
            place = row * positions + position
            before, after = _both_sides(values, row, position, nodes, rows, positions)
            leaf = leaves + place * states + state
            term = move + tl.load(leaf) + tl.load(before + source) + tl.load(after + target)
            share = tl.exp(term - tl.load(sums + 3 * place)) * tl.load(sums + 3 * place + 1)
            factor = tl.load(sums + 3 * place + 2)
            if TANGENTS:
                factor += tl.load(moves + twins + edge, is_edge, 0.0) + tl.load(leaf + twins)
                factor += tl.load(before + twins + source) + tl.load(after + twins + target)
            total += share * factor
            position += 1
        seen += WIDTH
    column = first_column + tl.arange(0, GROUPS)
    flow = _group_sums(total, WIDTH) * _root_flow(tl.load(log_value + row))
    tl.store(flows + row * flow_stride + column, flow, column < num_weights)


@unspecialized
def follow(
    chosen: tl.tensor,
    draw_stride: tl.tensor,
    draws: tl.tensor,
    values: tl.tensor,
    twins: tl.tensor,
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
