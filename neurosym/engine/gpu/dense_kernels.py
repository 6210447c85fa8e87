"""The ways up and down a `DenseProgram`, in Triton.

A block of threads takes `ROWS` rows of the batch. It makes `TALL` lines at once, from products over `DEEP`
lines at once, and adds up `ADDED` lines at once. `rows` is a multiple of the table's tiles.
"""

import triton
import triton.language as tl

from neurosym.engine.gpu.dense_blocks import (
    END_SUM,
    FAINT,
    FEW,
    FIRST_SUM,
    FLOW_SUM,
    FLOWS,
    NEVER,
    OUTPUTS,
    RECORD,
    SENT,
    SHIFT,
    TERMS,
    VARIABLE,
    add_lines,
    faint_flows,
    finite,
    flow_ratios,
    from_row,
    line_at,
    load_lines,
    log_totals,
    log_weights,
    matrix_of,
    own_share,
    product,
    quick_exp,
    store_lines,
    weight_factor,
)


@triton.jit(do_not_specialize=["lines", "rows", "first_record"])
def look_up(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    records: tl.tensor,
    first_record: tl.tensor,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
) -> None:
    """An input's outputs: the weights of the state, of all states for NaN, and of none for anything else."""
    region, row = own_share(first_record, rows, ROWS)
    table, record = from_row(table, lines, row), records + region * RECORD
    place, units, width = matrix_of(record, 1)
    evidence = tl.load(line_at(table, tl.load(record + VARIABLE), ROWS))
    is_state = (evidence >= 0) & (evidence < width) & (evidence == tl.floor(evidence))
    states, is_missing = tl.where(is_state, evidence, 0.0).to(tl.int32), evidence != evidence
    has_missing = tl.max(is_missing.to(tl.int32)) > 0
    for unit in range(0, units, TALL):
        nodes = unit + tl.arange(0, TALL)[:, None]
        exist = (nodes < units) & is_state[None, :]
        logs = tl.load(weights + place + (nodes * width + states[None, :]), exist, NEVER)
        if has_missing:
            totals = log_totals(weights + place, unit, units, width, TALL)
            logs = tl.where(is_missing[None, :], totals[:, None], logs)
        store_lines(table, tl.load(record + OUTPUTS) + unit, units - unit, logs)


@triton.jit
def _mend_outputs(table: tl.tensor, record: tl.tensor, weights: tl.tensor, shift: tl.tensor) -> None:
    """Make a region's faint outputs again, from logarithms."""
    ROWS: tl.constexpr = shift.shape[0]
    place, units, width = matrix_of(record, 1)
    terms, outputs = tl.load(record + TERMS), tl.load(record + OUTPUTS)
    for unit in range(0, units, FEW):
        largest = tl.full((FEW, ROWS), NEVER, shift.dtype)
        total = tl.zeros_like(largest)
        for term in range(width):
            scaled = tl.load(line_at(table, terms + term, ROWS)) - shift
            edges = log_weights(weights + place, unit, units, term, width, FEW, 1) + scaled[None, :]
            larger = tl.maximum(largest, edges)
            total = total * tl.exp(largest - finite(larger)) + tl.exp(edges - finite(larger))
            largest = larger
        logs = load_lines(table, outputs + unit, units - unit, 0.0, FEW, ROWS)
        tl.debug_barrier()
        store_lines(
            table, outputs + unit, units - unit, tl.where(logs < FAINT, tl.log(total) + largest, logs)
        )


@triton.jit(do_not_specialize=["lines", "rows", "first_chain"])
def upward(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    records: tl.tensor,
    sums: tl.tensor,
    sources: tl.tensor,
    chains: tl.tensor,
    first_chain: tl.tensor,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
    DEEP: tl.constexpr,
    ADDED: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    chain, row = own_share(first_chain, rows, ROWS)
    table, first, end = from_row(table, lines, row), tl.load(chains + chain), tl.load(chains + chain + 1)
    for region in range(first, end):
        record = records + region * RECORD
        place, units, width = matrix_of(record, ALIGN)
        terms, outputs, shifts = tl.load(record + TERMS), tl.load(record + OUTPUTS), tl.load(record + SHIFT)
        largest = tl.full((ROWS,), NEVER, table.dtype.element_ty)
        for number in range(tl.load(record + FIRST_SUM), tl.load(record + END_SUM)):
            largest = tl.maximum(largest, add_lines(table, sums, sources, number, ADDED, ROWS))
        tl.debug_barrier()
        shift, lowest = finite(largest), tl.zeros_like(largest)
        for unit in range(0, units, TALL):
            total = tl.zeros((TALL, ROWS), shift.dtype)
            for term in range(0, width, DEEP):
                matrix = weight_factor(weights + place, unit, units, term, width, TALL, DEEP)
                scaled = load_lines(table, terms + term, width - term, NEVER, DEEP, ROWS) - shift[None, :]
                total = product(matrix, quick_exp(scaled), total, SPLIT)
            logs = tl.log(total)
            matters = (unit + tl.arange(0, TALL)[:, None] < units) & (largest[None, :] > NEVER)
            lowest = tl.minimum(lowest, tl.min(tl.where(matters, logs, 0.0), 0))
            store_lines(table, outputs + unit, units - unit, logs)
        if units > 0:
            tl.store(line_at(table, shifts, ROWS), shift)
            tl.store(line_at(table, shifts + 1, ROWS), lowest)
        if tl.min(lowest) < FAINT:
            tl.debug_barrier()
            _mend_outputs(table, record, weights, shift)
        tl.debug_barrier()


@triton.jit
def _gather_flows(
    table: tl.tensor,
    sums: tl.tensor,
    sources: tl.tensor,
    record: tl.tensor,
    TALL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    number = tl.load(record + FLOW_SUM)
    if number >= 0:
        add_lines(table, sums, sources, number, TALL, ROWS)
        tl.debug_barrier()


@triton.jit
def _send_faint_flows(table: tl.tensor, record: tl.tensor, weights: tl.tensor, shift: tl.tensor) -> None:
    ROWS: tl.constexpr = shift.shape[0]
    place, units, width = matrix_of(record, 1)
    terms, outputs = tl.load(record + TERMS), tl.load(record + OUTPUTS)
    flows, sent = tl.load(record + FLOWS), tl.load(record + SENT)
    for term in range(0, width, FEW):
        scaled = load_lines(table, terms + term, width - term, NEVER, FEW, ROWS) - shift[None, :]
        total = load_lines(table, sent + term, width - term, 0.0, FEW, ROWS)
        for unit in range(units):
            logs = tl.trans(log_weights(weights + place, unit, units, term, width, 1, FEW))
            flow = tl.load(line_at(table, flows + unit, ROWS))
            output = tl.load(line_at(table, outputs + unit, ROWS))
            total += faint_flows(flow[None, :], output[None, :], logs + scaled)
        tl.debug_barrier()
        store_lines(table, sent + term, width - term, total)


@triton.jit(do_not_specialize=["lines", "rows", "first_chain"])
def downward(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    records: tl.tensor,
    sums: tl.tensor,
    sources: tl.tensor,
    chains: tl.tensor,
    first_chain: tl.tensor,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
    DEEP: tl.constexpr,
    ADDED: tl.constexpr,
    ALIGN: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    chain, row = own_share(first_chain, rows, ROWS)
    table, first, end = from_row(table, lines, row), tl.load(chains + chain), tl.load(chains + chain + 1)
    for back in range(end - first):
        record = records + (end - 1 - back) * RECORD
        place, units, width = matrix_of(record, ALIGN)
        terms, outputs, shifts = tl.load(record + TERMS), tl.load(record + OUTPUTS), tl.load(record + SHIFT)
        flows, sent = tl.load(record + FLOWS), tl.load(record + SENT)
        _gather_flows(table, sums, sources, record, ADDED, ROWS)
        if units > 0:
            shift = tl.load(line_at(table, shifts, ROWS))
            lowest = tl.load(line_at(table, shifts + 1, ROWS))
            for term in range(0, width, TALL):
                total = tl.zeros((TALL, ROWS), shift.dtype)
                for unit in range(0, units, DEEP):
                    matrix = weight_factor(weights + place, unit, units, term, width, DEEP, TALL)
                    ratios = flow_ratios(table, flows + unit, outputs + unit, units - unit, DEEP, ROWS)
                    total = product(tl.trans(matrix), ratios, total, SPLIT)
                scaled = load_lines(table, terms + term, width - term, NEVER, TALL, ROWS) - shift[None, :]
                total *= quick_exp(scaled)
                store_lines(table, sent + term, width - term, total)
            if tl.min(lowest) < FAINT:
                tl.debug_barrier()
                _send_faint_flows(table, record, weights, shift)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["lines", "rows", "first_chain", "draws", "num_variables"])
def draw(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    records: tl.tensor,
    sums: tl.tensor,
    sources: tl.tensor,
    chains: tl.tensor,
    first_chain: tl.tensor,
    uniforms: tl.tensor,
    states: tl.tensor,
    draws: tl.tensor,
    num_variables: tl.tensor,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
) -> None:
    """Like `downward`, but all of a row's flow takes one edge. Input regions write to `states` instead."""
    chain, row = own_share(first_chain, rows, ROWS)
    table, first, end = from_row(table, lines, row), tl.load(chains + chain), tl.load(chains + chain + 1)
    tall, own_rows = tl.arange(0, TALL)[:, None], row + tl.arange(0, ROWS)
    for back in range(end - first):
        region = (end - 1 - back).to(tl.int64)
        record = records + region * RECORD
        place, units, width = matrix_of(record, 1)
        _gather_flows(table, sums, sources, record, TALL, ROWS)
        if units > 0:
            chosen = tl.full((ROWS,), -1, tl.int32)
            for unit in range(0, units, TALL):
                flows = load_lines(table, tl.load(record + FLOWS) + unit, units - unit, 0.0, TALL, ROWS)
                chosen = tl.maximum(chosen, tl.max(tl.where(flows > 0, unit + tall, -1), 0))
            is_reached = chosen >= 0
            output = tl.load(line_at(table, tl.load(record + OUTPUTS) + chosen, ROWS), is_reached, 0.0)
            shift = tl.load(line_at(table, tl.load(record + SHIFT), ROWS))
            left, pick = tl.load(uniforms + region * rows + own_rows), tl.full((ROWS,), -1, tl.int32)
            for term in range(0, width, TALL):
                exist = (term + tall < width) & is_reached[None, :]
                logs = tl.load(weights + place + (chosen[None, :] * width + term + tall), exist, NEVER)
                terms = load_lines(table, tl.load(record + TERMS) + term, width - term, NEVER, TALL, ROWS)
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
                    store_lines(table, tl.load(record + SENT) + term, width - term, is_taken)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["lines", "rows", "first_sum"])
def add_up(
    table: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    sums: tl.tensor,
    sources: tl.tensor,
    first_sum: tl.tensor,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
) -> None:
    number, row = own_share(first_sum, rows, ROWS)
    add_lines(from_row(table, lines, row), sums, sources, number, TALL, ROWS)
