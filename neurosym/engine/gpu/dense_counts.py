"""The flows of a `DenseProgram`'s weights, in Triton. One block of threads sums over all the rows."""

import triton
import triton.language as tl

from neurosym.engine.gpu.dense_blocks import (
    FAINT,
    FEW,
    FLOWS,
    NEVER,
    OUTPUTS,
    RECORD,
    SHIFT,
    TERMS,
    UNITS,
    VARIABLE,
    cell,
    entries,
    faint_flows,
    finite,
    flow_ratios,
    from_row,
    line_at,
    load_lines,
    log_totals,
    log_weights,
    matrix_of,
    product,
    quick_exp,
    weight_factor,
)

_COUNTING = ["lines", "rows", "first_record", "node_blocks", "edge_blocks", "has_totals"]


@triton.jit
def _weight_block(
    records: tl.tensor,
    first_record: tl.tensor,
    node_blocks: tl.tensor,
    edge_blocks: tl.tensor,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This block's record, and its first unit and term. Blocks that read the same lines are neighbours."""
    block = tl.program_id(0) % (node_blocks * edge_blocks)
    record = records + (first_record + tl.program_id(0) // (node_blocks * edge_blocks)) * RECORD
    return record, block // edge_blocks * NODES, block % edge_blocks * EDGES


@triton.jit
def _add_counts(
    totals: tl.tensor,
    unit: tl.tensor,
    units: tl.tensor,
    term: tl.tensor,
    width: tl.tensor,
    counts: tl.tensor,
    has_totals: tl.tensor,
) -> None:
    offsets, exist = entries(unit, units, term, width, counts.shape[0], counts.shape[1])
    if has_totals:
        counts += tl.load(totals + offsets, exist)
        tl.debug_barrier()  # Several threads may have read one total.
    tl.store(totals + offsets, counts, exist)


@triton.jit
def _count_faint_flows(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    record: tl.tensor,
    weights: tl.tensor,
    unit: tl.tensor,
    term: tl.tensor,
    NODES: tl.constexpr,
) -> tl.tensor:
    """`(NODES, FEW)`, from the rows that have any."""
    place, units, width = matrix_of(record, 1)
    flows, outputs = tl.load(record + FLOWS) + unit, tl.load(record + OUTPUTS) + unit
    terms, shifts = tl.load(record + TERMS) + term, tl.load(record + SHIFT)
    logs = log_weights(weights + place, unit, units, term, width, NODES, FEW)
    counts = tl.zeros_like(logs)
    for row in range(rows):
        part = from_row(table, lines, row)
        if cell(part, shifts + 1) < FAINT:
            flow = load_lines(part, flows, units - unit, 0.0, NODES, 1)
            output = load_lines(part, outputs, units - unit, 0.0, NODES, 1)
            scaled = load_lines(part, terms, width - term, NEVER, FEW, 1) - cell(part, shifts)
            counts += faint_flows(flow, output, logs + tl.trans(scaled))
    return counts


@triton.jit
def _flows_of_missing(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    record: tl.tensor,
    unit: tl.tensor,
    NODES: tl.constexpr,
) -> tl.tensor:
    """For each node, the flow of the rows that lack its variable."""
    flows, units = tl.load(record + FLOWS) + unit, tl.load(record + UNITS)
    total = tl.zeros((NODES, FEW), table.dtype.element_ty)
    for block in range(rows // FEW):
        part = from_row(table, lines, block * FEW)
        evidence = tl.load(line_at(part, tl.load(record + VARIABLE), FEW))
        reached = load_lines(part, flows, units - unit, 0.0, NODES, FEW)
        total += tl.where((evidence != evidence)[None, :], reached, 0.0)
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=_COUNTING)
def count_terms(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    records: tl.tensor,
    first_record: tl.tensor,
    node_blocks: tl.tensor,
    edge_blocks: tl.tensor,
    has_totals: tl.tensor,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """The flows of a block of weights, summed over all rows."""
    record, unit, term = _weight_block(records, first_record, node_blocks, edge_blocks, NODES, EDGES)
    place, units, width = matrix_of(record, ALIGN)
    if (unit < units) & (term < width):
        flows, outputs = tl.load(record + FLOWS) + unit, tl.load(record + OUTPUTS) + unit
        terms, shifts = tl.load(record + TERMS) + term, tl.load(record + SHIFT)
        counts = tl.zeros((NODES, EDGES), table.dtype.element_ty)
        lowest = tl.zeros((ROWS,), counts.dtype)
        for block in range(rows // ROWS):
            part = from_row(table, lines, block * ROWS)
            shift = tl.load(line_at(part, shifts, ROWS))
            lowest = tl.minimum(lowest, tl.load(line_at(part, shifts + 1, ROWS)))
            ratios = flow_ratios(part, flows, outputs, units - unit, NODES, ROWS)
            scaled = load_lines(part, terms, width - term, 0.0, EDGES, ROWS) - shift[None, :]
            counts = product(ratios, tl.trans(quick_exp(scaled)), counts, SPLIT)
        counts *= weight_factor(weights + place, unit, units, term, width, NODES, EDGES)
        _add_counts(totals + place, unit, units, term, width, counts, has_totals)
        if tl.min(lowest) < FAINT:
            tl.debug_barrier()
            for first in range(term, min(term + EDGES, width), FEW):
                faint = _count_faint_flows(table, lines, rows, record, weights, unit, first, NODES)
                _add_counts(totals + place, unit, units, first, width, faint, True)


@triton.jit(do_not_specialize=_COUNTING)
def count_states(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    records: tl.tensor,
    first_record: tl.tensor,
    node_blocks: tl.tensor,
    edge_blocks: tl.tensor,
    has_totals: tl.tensor,
    ROWS: tl.constexpr,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """The same for weights that were looked up. A product with one-hot states takes the place of atomics."""
    record, unit, term = _weight_block(records, first_record, node_blocks, edge_blocks, NODES, EDGES)
    place, units, width = matrix_of(record, ALIGN)
    if (unit < units) & (term < width):
        flows, variable = tl.load(record + FLOWS) + unit, tl.load(record + VARIABLE)
        by_state = tl.zeros((EDGES, NODES), table.dtype.element_ty)
        states = (term + tl.arange(0, EDGES)).to(by_state.dtype)
        missing = tl.zeros((ROWS,), tl.int32)
        for block in range(rows // ROWS):
            part = from_row(table, lines, block * ROWS)
            evidence = tl.load(line_at(part, variable, ROWS))
            missing |= (evidence != evidence).to(tl.int32)
            hot = (states[:, None] == evidence[None, :]).to(by_state.dtype)
            reached = load_lines(part, flows, units - unit, 0.0, NODES, ROWS)
            by_state = product(hot, tl.trans(reached), by_state, SPLIT, LEFT_FITS=True)
        _add_counts(totals + place, unit, units, term, width, tl.trans(by_state), has_totals)
        if tl.max(missing) > 0:
            tl.debug_barrier()
            unplaced = _flows_of_missing(table, lines, rows, record, unit, NODES)
            shift = finite(log_totals(weights + place, unit, units, width, NODES))
            for first in range(term, min(term + EDGES, width), FEW):
                logs = log_weights(weights + place, unit, units, first, width, NODES, FEW)
                spread = unplaced[:, None] * tl.exp(logs - shift[:, None])
                _add_counts(totals + place, unit, units, first, width, spread, True)
