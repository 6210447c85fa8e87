"""Triton kernels for a `DenseProgram`. Each value has one writer, so their results never vary.

A region's outputs are a product of matrices: its weights, and its terms scaled so that each row's largest
is 1. An output under `e ** FAINT` may have lost terms to underflow, so it is made again from logarithms,
and so are its flows. A block of threads takes `ROWS` columns of the table, makes `TALL` lines at once, and
sums over `DEEP` lines at once.
"""

import math

import triton
import triton.language as tl

from neurosym.engine.gpu.dense_program import Record, Source, Sum

RECORD, SUM, SOURCE = (tl.constexpr(len(kind._fields)) for kind in (Record, Sum, Source))
WEIGHTS, UNITS, WIDTH, TERMS, OUTPUTS, SHIFT, FLOWS, SENT, FIRST_SUM, END_SUM, FLOW_SUM, VARIABLE = (
    tl.constexpr(place) for place in range(len(Record._fields))
)
TILE = tl.constexpr(128)  # rows
NEVER = tl.constexpr(-math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
FAINT = tl.constexpr(
    -50.0
)  # 37 nats above float32's underflow, so what is lost beside it is under any rounding
FEW = tl.constexpr(16)  # lines at once on rare paths, which must not take the common path's registers
_SHAPE = ["lines", "rows"]


@triton.jit
def _from_row(table, lines, row):
    """The table is `(tiles, lines, TILE)`, so that offsets within a block of lines are constants."""
    tile = tl.cast(row, tl.int64) // TILE
    return table + tile * lines * TILE + (row - tile * TILE)


@triton.jit
def _share(first, rows, ROWS: tl.constexpr):
    """This block's item and its first row. Blocks that read the same weights are neighbours."""
    return first + tl.program_id(0) // (rows // ROWS), tl.program_id(0) % (rows // ROWS) * ROWS


@triton.jit
def _block(table, line, LINES: tl.constexpr, ROWS: tl.constexpr):
    return table + line * TILE + (tl.arange(0, LINES)[:, None] * TILE + tl.arange(0, ROWS)[None, :])


@triton.jit
def _load(table, line, count, other, LINES: tl.constexpr, ROWS: tl.constexpr):
    """`(LINES, ROWS)`, with `other` past the first `count` lines."""
    return tl.load(_block(table, line, LINES, ROWS), tl.arange(0, LINES)[:, None] < count, other)


@triton.jit
def _store(table, line, count, values):
    LINES: tl.constexpr = values.shape[0]
    tl.store(_block(table, line, LINES, values.shape[1]), values, tl.arange(0, LINES)[:, None] < count)


@triton.jit
def _line(table, line, ROWS: tl.constexpr):
    return table + line * TILE + tl.arange(0, ROWS)


@triton.jit
def _matrix(record, ALIGN: tl.constexpr):
    """The place of a region's weights, and their shape."""
    place = tl.multiple_of(tl.load(record + WEIGHTS), ALIGN)
    width = tl.multiple_of(tl.load(record + WIDTH).to(tl.int32), ALIGN)
    return place, tl.load(record + UNITS).to(tl.int32), width


@triton.jit
def _entries(unit, units, term, width, NODES: tl.constexpr, EDGES: tl.constexpr):
    """The offsets `(NODES, EDGES)` of a block of weights, and which of them exist."""
    nodes, edges = unit + tl.arange(0, NODES)[:, None], term + tl.arange(0, EDGES)[None, :]
    return nodes * width + edges, (nodes < units) & (edges < width)


@triton.jit
def _log_weights(matrix, unit, units, term, width, NODES: tl.constexpr, EDGES: tl.constexpr):
    offsets, exist = _entries(unit, units, term, width, NODES, EDGES)
    return tl.load(matrix + offsets, exist, NEVER)


@triton.jit
def _factor(matrix, unit, units, term, width, NODES: tl.constexpr, EDGES: tl.constexpr):
    """Weights for a product. Those that do not exist are 1, which costs nothing, and must meet zeros."""
    offsets, exist = _entries(unit, units, term, width, NODES, EDGES)
    return _exp(tl.load(matrix + offsets, exist, 0.0))


@triton.jit
def _exp(logs):
    """Without subnormal results, which would double the work."""
    return tl.exp2(logs * LOG2_E)


@triton.jit
def _finite(shift):
    return tl.where(shift == NEVER, 0.0, shift)


@triton.jit
def _halves(values):
    # Rounded in integers, since a GPU converts single values to bfloat16 as slowly as it takes `exp`.
    high = ((values.to(tl.uint32, bitcast=True) + 0x8000) >> 16 << 16).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (values - high).to(tl.bfloat16)


@triton.jit
def _product(left, right, total, SPLIT: tl.constexpr, LEFT_FITS: tl.constexpr = False):
    """`total + left @ right`. `SPLIT` takes each factor as a sum of two bfloat16s, which keep 17 bits."""
    if SPLIT:
        left_high, left_low = _halves(left)
        right_high, right_low = _halves(right)
        if not LEFT_FITS:
            total = tl.dot(left_low, right_high, total)
        return tl.dot(left_high, right_high, tl.dot(left_high, right_low, total))
    else:
        return tl.dot(left, right, total, "ieee", out_dtype=total.dtype)


@triton.jit
def _add_lines(table, sums, sources, number, TALL: tl.constexpr, ROWS: tl.constexpr):
    """Store a `Sum`. Returns the largest value in each column."""
    own = sums + number * SUM
    target, length = tl.load(own), tl.load(own + 1).to(tl.int32)
    first_source, end_source = tl.load(own + 2), tl.load(own + 3)
    largest = tl.full((ROWS,), NEVER, table.dtype.element_ty)
    for first in range(0, length, TALL):
        lines = first + tl.arange(0, TALL)[:, None]
        total = tl.zeros((TALL, ROWS), largest.dtype)
        for source in range(first_source, end_source):
            fields = sources + source * SOURCE
            line, step, shift = tl.load(fields), tl.load(fields + 1).to(tl.int32), tl.load(fields + 2)
            columns = table + tl.arange(0, ROWS)[None, :]
            values = tl.load(columns + line * TILE + lines * step * TILE, lines < length, 0.0)
            has_shift = tl.full((1, ROWS), shift, tl.int64) >= 0
            total += values + tl.load(columns + shift * TILE, has_shift, 0.0)
        _store(table, target + first, length - first, total)
        largest = tl.maximum(largest, tl.max(tl.where(lines < length, total, NEVER), 0))
    return largest


@triton.jit
def _mend_outputs(table, record, weights, shift):
    """Make a region's faint outputs again, from logarithms."""
    ROWS: tl.constexpr = shift.shape[0]
    place, units, width = _matrix(record, 1)
    terms, outputs = tl.load(record + TERMS), tl.load(record + OUTPUTS)
    for unit in range(0, units, FEW):
        largest = tl.full((FEW, ROWS), NEVER, shift.dtype)
        total = tl.zeros_like(largest)
        for term in range(width):
            scaled = tl.load(_line(table, terms + term, ROWS)) - shift
            edges = _log_weights(weights + place, unit, units, term, width, FEW, 1) + scaled[None, :]
            larger = tl.maximum(largest, edges)
            total = total * tl.exp(largest - _finite(larger)) + tl.exp(edges - _finite(larger))
            largest = larger
        logs = _load(table, outputs + unit, units - unit, 0.0, FEW, ROWS)
        tl.debug_barrier()
        _store(table, outputs + unit, units - unit, tl.where(logs < FAINT, tl.log(total) + largest, logs))


@triton.jit(do_not_specialize=[*_SHAPE, "first_chain"])
def upward(
    table,
    lines,
    rows,
    weights,
    records,
    sums,
    sources,
    chains,
    first_chain,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
    DEEP: tl.constexpr,
    ADDED: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
):
    chain, row = _share(first_chain, rows, ROWS)
    table, first, end = _from_row(table, lines, row), tl.load(chains + chain), tl.load(chains + chain + 1)
    for region in range(first, end):
        record = records + region * RECORD
        place, units, width = _matrix(record, ALIGN)
        terms, outputs, shifts = tl.load(record + TERMS), tl.load(record + OUTPUTS), tl.load(record + SHIFT)
        largest = tl.full((ROWS,), NEVER, table.dtype.element_ty)
        for number in range(tl.load(record + FIRST_SUM), tl.load(record + END_SUM)):
            largest = tl.maximum(largest, _add_lines(table, sums, sources, number, ADDED, ROWS))
        tl.debug_barrier()
        shift, lowest = _finite(largest), tl.zeros_like(largest)
        for unit in range(0, units, TALL):
            total = tl.zeros((TALL, ROWS), shift.dtype)
            for term in range(0, width, DEEP):
                matrix = _factor(weights + place, unit, units, term, width, TALL, DEEP)
                scaled = _load(table, terms + term, width - term, NEVER, DEEP, ROWS) - shift[None, :]
                total = _product(matrix, _exp(scaled), total, SPLIT)
            logs = tl.log(total)
            matters = (unit + tl.arange(0, TALL)[:, None] < units) & (largest[None, :] > NEVER)
            lowest = tl.minimum(lowest, tl.min(tl.where(matters, logs, 0.0), 0))
            _store(table, outputs + unit, units - unit, logs)
        if units > 0:
            tl.store(_line(table, shifts, ROWS), shift)
            tl.store(_line(table, shifts + 1, ROWS), lowest)
        if tl.min(lowest) < FAINT:
            tl.debug_barrier()
            _mend_outputs(table, record, weights, shift)
        tl.debug_barrier()


@triton.jit
def _gather_flows(table, sums, sources, record, TALL: tl.constexpr, ROWS: tl.constexpr):
    number = tl.load(record + FLOW_SUM)
    if number >= 0:
        _add_lines(table, sums, sources, number, TALL, ROWS)
        tl.debug_barrier()


@triton.jit
def _ratios(table, flows, outputs, count, LINES: tl.constexpr, ROWS: tl.constexpr):
    """Flows over outputs, and 0 where those are faint."""
    logs = _load(table, outputs, count, 0.0, LINES, ROWS)
    return _load(table, flows, count, 0.0, LINES, ROWS) * _exp(tl.where(logs < FAINT, NEVER, -logs))


@triton.jit
def _faint_flows(flows, outputs, edges):
    """What `_ratios` leaves out: the flows of edges with these log-values, into these outputs."""
    return tl.where((outputs < FAINT) & (outputs > NEVER), flows * tl.exp(edges - outputs), 0.0)


@triton.jit
def _send_faint_flows(table, record, weights, shift):
    ROWS: tl.constexpr = shift.shape[0]
    place, units, width = _matrix(record, 1)
    terms, outputs = tl.load(record + TERMS), tl.load(record + OUTPUTS)
    flows, sent = tl.load(record + FLOWS), tl.load(record + SENT)
    for term in range(0, width, FEW):
        scaled = _load(table, terms + term, width - term, NEVER, FEW, ROWS) - shift[None, :]
        total = _load(table, sent + term, width - term, 0.0, FEW, ROWS)
        for unit in range(units):
            logs = tl.trans(_log_weights(weights + place, unit, units, term, width, 1, FEW))
            flow, output = (
                tl.load(_line(table, flows + unit, ROWS)),
                tl.load(_line(table, outputs + unit, ROWS)),
            )
            total += _faint_flows(flow[None, :], output[None, :], logs + scaled)
        tl.debug_barrier()
        _store(table, sent + term, width - term, total)


@triton.jit(do_not_specialize=[*_SHAPE, "first_chain"])
def downward(
    table,
    lines,
    rows,
    weights,
    records,
    sums,
    sources,
    chains,
    first_chain,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
    DEEP: tl.constexpr,
    ADDED: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
):
    chain, row = _share(first_chain, rows, ROWS)
    table, first, end = _from_row(table, lines, row), tl.load(chains + chain), tl.load(chains + chain + 1)
    for back in range(end - first):
        record = records + (end - 1 - back) * RECORD
        place, units, width = _matrix(record, ALIGN)
        terms, outputs, shifts = tl.load(record + TERMS), tl.load(record + OUTPUTS), tl.load(record + SHIFT)
        flows, sent = tl.load(record + FLOWS), tl.load(record + SENT)
        _gather_flows(table, sums, sources, record, ADDED, ROWS)
        if units > 0:
            shift = tl.load(_line(table, shifts, ROWS))
            lowest = tl.load(_line(table, shifts + 1, ROWS))
            for term in range(0, width, TALL):
                total = tl.zeros((TALL, ROWS), shift.dtype)
                for unit in range(0, units, DEEP):
                    matrix = _factor(weights + place, unit, units, term, width, DEEP, TALL)
                    ratios = _ratios(table, flows + unit, outputs + unit, units - unit, DEEP, ROWS)
                    total = _product(tl.trans(matrix), ratios, total, SPLIT)
                scaled = _load(table, terms + term, width - term, NEVER, TALL, ROWS) - shift[None, :]
                total *= _exp(scaled)
                _store(table, sent + term, width - term, total)
            if tl.min(lowest) < FAINT:
                tl.debug_barrier()
                _send_faint_flows(table, record, weights, shift)
        tl.debug_barrier()


@triton.jit(do_not_specialize=[*_SHAPE, "first_chain", "draws", "num_variables"])
def draw(
    table,
    lines,
    rows,
    weights,
    records,
    sums,
    sources,
    chains,
    first_chain,
    uniforms,
    states,
    draws,
    num_variables,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
):
    """Like `downward`, but all of a row's flow takes one edge. Input regions write to `states` instead."""
    chain, row = _share(first_chain, rows, ROWS)
    table, first, end = _from_row(table, lines, row), tl.load(chains + chain), tl.load(chains + chain + 1)
    tall, own_rows = tl.arange(0, TALL)[:, None], row + tl.arange(0, ROWS)
    for back in range(end - first):
        region = (end - 1 - back).to(tl.int64)
        record = records + region * RECORD
        place, units, width = _matrix(record, 1)
        _gather_flows(table, sums, sources, record, TALL, ROWS)
        if units > 0:
            chosen = tl.full((ROWS,), -1, tl.int32)
            for unit in range(0, units, TALL):
                flows = _load(table, tl.load(record + FLOWS) + unit, units - unit, 0.0, TALL, ROWS)
                chosen = tl.maximum(chosen, tl.max(tl.where(flows > 0, unit + tall, -1), 0))
            is_reached = chosen >= 0
            output = tl.load(_line(table, tl.load(record + OUTPUTS) + chosen, ROWS), is_reached, 0.0)
            shift = tl.load(_line(table, tl.load(record + SHIFT), ROWS))
            left, pick = tl.load(uniforms + region * rows + own_rows), tl.full((ROWS,), -1, tl.int32)
            for term in range(0, width, TALL):
                exist = (term + tall < width) & is_reached[None, :]
                logs = tl.load(weights + place + (chosen[None, :] * width + term + tall), exist, NEVER)
                terms = _load(table, tl.load(record + TERMS) + term, width - term, NEVER, TALL, ROWS)
                shares = tl.exp(logs + (terms - shift[None, :]) - output[None, :])
                # The last possible edge that starts before the threshold, however the sums are rounded.
                is_passed = (shares > 0) & (tl.cumsum(shares, 0) - shares <= left[None, :])
                pick = tl.maximum(pick, tl.max(tl.where(is_passed, term + tall, -1), 0))
                left -= tl.sum(shares, 0)
            variable = tl.load(record + VARIABLE)
            if variable >= 0:
                places = own_rows.to(tl.int64) * num_variables + variable
                tl.store(states + places, pick.to(shift.dtype), (pick >= 0) & (own_rows < draws))
            else:
                for term in range(0, width, TALL):
                    is_taken = (term + tall == pick[None, :]).to(shift.dtype)
                    _store(table, tl.load(record + SENT) + term, width - term, is_taken)
        tl.debug_barrier()


@triton.jit(do_not_specialize=[*_SHAPE, "first_sum"])
def add_up(table, lines, rows, sums, sources, first_sum, ROWS: tl.constexpr, TALL: tl.constexpr):
    number, row = _share(first_sum, rows, ROWS)
    _add_lines(_from_row(table, lines, row), sums, sources, number, TALL, ROWS)


@triton.jit
def _log_totals(matrix, unit, units, width, NODES: tl.constexpr):
    """The log of the sum of each node's weights."""
    largest = tl.full((NODES,), NEVER, matrix.dtype.element_ty)
    total = tl.zeros_like(largest)
    for term in range(0, width, FEW):
        logs = _log_weights(matrix, unit, units, term, width, NODES, FEW)
        larger = tl.maximum(largest, tl.max(logs, 1))
        shift = _finite(larger)
        total = total * tl.exp(largest - shift) + tl.sum(tl.exp(logs - shift[:, None]), 1)
        largest = larger
    return tl.log(total) + _finite(largest)


@triton.jit(do_not_specialize=[*_SHAPE, "first_record"])
def look_up(table, lines, rows, weights, records, first_record, ROWS: tl.constexpr, TALL: tl.constexpr):
    """An input's outputs: the weights of the state, of all states for NaN, and of none for anything else."""
    region, row = _share(first_record, rows, ROWS)
    table, record = _from_row(table, lines, row), records + region * RECORD
    place, units, width = _matrix(record, 1)
    evidence = tl.load(_line(table, tl.load(record + VARIABLE), ROWS))
    is_state = (evidence >= 0) & (evidence < width) & (evidence == tl.floor(evidence))
    states, is_missing = tl.where(is_state, evidence, 0.0).to(tl.int32), evidence != evidence
    has_missing = tl.max(is_missing.to(tl.int32)) > 0
    for unit in range(0, units, TALL):
        nodes = unit + tl.arange(0, TALL)[:, None]
        exist = (nodes < units) & is_state[None, :]
        logs = tl.load(weights + place + (nodes * width + states[None, :]), exist, NEVER)
        if has_missing:
            totals = _log_totals(weights + place, unit, units, width, TALL)
            logs = tl.where(is_missing[None, :], totals[:, None], logs)
        _store(table, tl.load(record + OUTPUTS) + unit, units - unit, logs)


@triton.jit
def _weight_block(records, first_record, node_blocks, edge_blocks, NODES: tl.constexpr, EDGES: tl.constexpr):
    """This block's record, and its first unit and term. Blocks that read the same lines are neighbours."""
    block = tl.program_id(0) % (node_blocks * edge_blocks)
    record = records + (first_record + tl.program_id(0) // (node_blocks * edge_blocks)) * RECORD
    return record, block // edge_blocks * NODES, block % edge_blocks * EDGES


@triton.jit
def _add_counts(totals, unit, units, term, width, counts, has_totals):
    offsets, exist = _entries(unit, units, term, width, counts.shape[0], counts.shape[1])
    if has_totals:
        counts += tl.load(totals + offsets, exist)
        tl.debug_barrier()  # Several threads may have read one total.
    tl.store(totals + offsets, counts, exist)


@triton.jit
def _count_faint_flows(table, lines, rows, record, weights, unit, term, NODES: tl.constexpr):
    """`(NODES, FEW)`, from the rows that have any."""
    place, units, width = _matrix(record, 1)
    flows, outputs = tl.load(record + FLOWS) + unit, tl.load(record + OUTPUTS) + unit
    terms, shifts = tl.load(record + TERMS) + term, tl.load(record + SHIFT)
    logs = _log_weights(weights + place, unit, units, term, width, NODES, FEW)
    counts = tl.zeros_like(logs)
    for row in range(rows):
        part = _from_row(table, lines, row)
        if tl.load(part + (shifts + 1) * TILE) < FAINT:
            flow = _load(part, flows, units - unit, 0.0, NODES, 1)
            output = _load(part, outputs, units - unit, 0.0, NODES, 1)
            scaled = _load(part, terms, width - term, NEVER, FEW, 1) - tl.load(part + shifts * TILE)
            counts += _faint_flows(flow, output, logs + tl.trans(scaled))
    return counts


@triton.jit
def _flows_of_missing(table, lines, rows, record, unit, NODES: tl.constexpr):
    """For each node, the flow of the rows that lack its variable."""
    flows, units = tl.load(record + FLOWS) + unit, tl.load(record + UNITS)
    total = tl.zeros((NODES, FEW), table.dtype.element_ty)
    for block in range(rows // FEW):
        part = _from_row(table, lines, block * FEW)
        evidence = tl.load(_line(part, tl.load(record + VARIABLE), FEW))
        total += tl.where(
            (evidence != evidence)[None, :], _load(part, flows, units - unit, 0.0, NODES, FEW), 0.0
        )
    return tl.sum(total, 1)


_COUNTING = [*_SHAPE, "first_record", "node_blocks", "edge_blocks", "has_totals"]


@triton.jit(do_not_specialize=_COUNTING)
def count_terms(
    table,
    lines,
    rows,
    weights,
    totals,
    records,
    first_record,
    node_blocks,
    edge_blocks,
    has_totals,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """The flows of a block of weights, summed over all rows."""
    record, unit, term = _weight_block(records, first_record, node_blocks, edge_blocks, NODES, EDGES)
    place, units, width = _matrix(record, ALIGN)
    if (unit < units) & (term < width):
        flows, outputs = tl.load(record + FLOWS) + unit, tl.load(record + OUTPUTS) + unit
        terms, shifts = tl.load(record + TERMS) + term, tl.load(record + SHIFT)
        counts = tl.zeros((NODES, EDGES), table.dtype.element_ty)
        lowest = tl.zeros((ROWS,), counts.dtype)
        for block in range(rows // ROWS):
            part = _from_row(table, lines, block * ROWS)
            shift = tl.load(_line(part, shifts, ROWS))
            lowest = tl.minimum(lowest, tl.load(_line(part, shifts + 1, ROWS)))
            ratios = _ratios(part, flows, outputs, units - unit, NODES, ROWS)
            scaled = _load(part, terms, width - term, 0.0, EDGES, ROWS) - shift[None, :]
            counts = _product(ratios, tl.trans(_exp(scaled)), counts, SPLIT)
        counts *= _factor(weights + place, unit, units, term, width, NODES, EDGES)
        _add_counts(totals + place, unit, units, term, width, counts, has_totals)
        if tl.min(lowest) < FAINT:
            tl.debug_barrier()
            for first in range(term, min(term + EDGES, width), FEW):
                faint = _count_faint_flows(table, lines, rows, record, weights, unit, first, NODES)
                _add_counts(totals + place, unit, units, first, width, faint, True)


@triton.jit(do_not_specialize=_COUNTING)
def count_states(
    table,
    lines,
    rows,
    weights,
    totals,
    records,
    first_record,
    node_blocks,
    edge_blocks,
    has_totals,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """The same for weights that were looked up. A product with one-hot states takes the place of atomics."""
    record, unit, term = _weight_block(records, first_record, node_blocks, edge_blocks, NODES, EDGES)
    place, units, width = _matrix(record, ALIGN)
    if (unit < units) & (term < width):
        flows, variable = tl.load(record + FLOWS) + unit, tl.load(record + VARIABLE)
        by_state = tl.zeros((EDGES, NODES), table.dtype.element_ty)
        states = (term + tl.arange(0, EDGES)).to(by_state.dtype)
        missing = tl.zeros((ROWS,), tl.int32)
        for block in range(rows // ROWS):
            part = _from_row(table, lines, block * ROWS)
            evidence = tl.load(_line(part, variable, ROWS))
            missing |= (evidence != evidence).to(tl.int32)
            hot = (states[:, None] == evidence[None, :]).to(by_state.dtype)
            reached = _load(part, flows, units - unit, 0.0, NODES, ROWS)
            by_state = _product(hot, tl.trans(reached), by_state, SPLIT, LEFT_FITS=True)
        _add_counts(totals + place, unit, units, term, width, tl.trans(by_state), has_totals)
        if tl.max(missing) > 0:
            tl.debug_barrier()
            unplaced = _flows_of_missing(table, lines, rows, record, unit, NODES)
            log_totals = _finite(_log_totals(weights + place, unit, units, width, NODES))
            for first in range(term, min(term + EDGES, width), FEW):
                logs = _log_weights(weights + place, unit, units, first, width, NODES, FEW)
                spread = unplaced[:, None] * tl.exp(logs - log_totals[:, None])
                _add_counts(totals + place, unit, units, first, width, spread, True)
