"""What the kernels of a `DenseProgram` share: blocks of its table and of the weights, and their products.

A region's outputs are a product of matrices: its weights, and its terms scaled so that each row's largest
is 1. An output under `e ** FAINT` may have lost terms to underflow, so it is made again from logarithms,
and so are its flows. Each value has one writer, so results never vary.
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
FAINT = tl.constexpr(-50.0)  # 37 nats above float32's underflow, so what is lost beside it is under rounding
FEW = tl.constexpr(16)  # lines at once on rare paths, which must not take the common path's registers


@triton.jit
def from_row(table: tl.tensor, lines: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The table is `(tiles, lines, TILE)`, so that offsets within a block of lines are constants."""
    tile = tl.cast(row, tl.int64) // TILE
    return table + tile * lines * TILE + (row - tile * TILE)


@triton.jit
def own_share(first: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This block's item and its first row. Blocks that read the same weights are neighbours."""
    return first + tl.program_id(0) // (rows // ROWS), tl.program_id(0) % (rows // ROWS) * ROWS


@triton.jit
def _block(table: tl.tensor, line: tl.tensor, LINES: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    return table + line * TILE + (tl.arange(0, LINES)[:, None] * TILE + tl.arange(0, ROWS)[None, :])


@triton.jit
def load_lines(
    table: tl.tensor,
    line: tl.tensor,
    count: tl.tensor,
    other: tl.constexpr,
    LINES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """`(LINES, ROWS)`, with `other` past the first `count` lines."""
    return tl.load(_block(table, line, LINES, ROWS), tl.arange(0, LINES)[:, None] < count, other)


@triton.jit
def store_lines(table: tl.tensor, line: tl.tensor, count: tl.tensor, values: tl.tensor) -> None:
    LINES: tl.constexpr = values.shape[0]
    tl.store(_block(table, line, LINES, values.shape[1]), values, tl.arange(0, LINES)[:, None] < count)


@triton.jit
def line_at(table: tl.tensor, line: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return table + line * TILE + tl.arange(0, ROWS)


@triton.jit
def cell(table: tl.tensor, line: tl.tensor) -> tl.tensor:
    return tl.load(table + line * TILE)


@triton.jit
def matrix_of(record: tl.tensor, ALIGN: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The place of a region's weights, and their shape."""
    place = tl.multiple_of(tl.load(record + WEIGHTS), ALIGN)
    width = tl.multiple_of(tl.load(record + WIDTH).to(tl.int32), ALIGN)
    return place, tl.load(record + UNITS).to(tl.int32), width


@triton.jit
def entries(
    unit: tl.tensor,
    units: tl.tensor,
    term: tl.tensor,
    width: tl.tensor,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets `(NODES, EDGES)` of a block of weights, and which of them exist."""
    nodes, edges = unit + tl.arange(0, NODES)[:, None], term + tl.arange(0, EDGES)[None, :]
    return nodes * width + edges, (nodes < units) & (edges < width)


@triton.jit
def log_weights(
    matrix: tl.tensor,
    unit: tl.tensor,
    units: tl.tensor,
    term: tl.tensor,
    width: tl.tensor,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
) -> tl.tensor:
    offsets, exist = entries(unit, units, term, width, NODES, EDGES)
    return tl.load(matrix + offsets, exist, NEVER)


@triton.jit
def weight_factor(
    matrix: tl.tensor,
    unit: tl.tensor,
    units: tl.tensor,
    term: tl.tensor,
    width: tl.tensor,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
) -> tl.tensor:
    """Weights for a product. Those that do not exist are 1, which costs nothing, and must meet zeros."""
    offsets, exist = entries(unit, units, term, width, NODES, EDGES)
    return quick_exp(tl.load(matrix + offsets, exist, 0.0))


@triton.jit
def quick_exp(logs: tl.tensor) -> tl.tensor:
    """Without subnormal results, which would double the work."""
    return tl.exp2(logs * LOG2_E)


@triton.jit
def finite(shift: tl.tensor) -> tl.tensor:
    return tl.where(shift == NEVER, 0.0, shift)


@triton.jit
def _halves(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Rounded in integers, since a GPU converts single values to bfloat16 as slowly as it takes `exp`.
    high = ((values.to(tl.uint32, bitcast=True) + 0x8000) >> 16 << 16).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (values - high).to(tl.bfloat16)


@triton.jit
def product(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, SPLIT: tl.constexpr, LEFT_FITS: tl.constexpr = False
) -> tl.tensor:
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
def add_lines(
    table: tl.tensor,
    sums: tl.tensor,
    sources: tl.tensor,
    number: tl.tensor,
    TALL: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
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
        store_lines(table, target + first, length - first, total)
        largest = tl.maximum(largest, tl.max(tl.where(lines < length, total, NEVER), 0))
    return largest


@triton.jit
def flow_ratios(
    table: tl.tensor,
    flows: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    LINES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Flows over outputs, and 0 where those are faint."""
    logs = load_lines(table, outputs, count, 0.0, LINES, ROWS)
    return load_lines(table, flows, count, 0.0, LINES, ROWS) * quick_exp(tl.where(logs < FAINT, NEVER, -logs))


@triton.jit
def faint_flows(flows: tl.tensor, outputs: tl.tensor, edges: tl.tensor) -> tl.tensor:
    """What `_ratios` leaves out: the flows of edges with these log-values, into these outputs."""
    return tl.where((outputs < FAINT) & (outputs > NEVER), flows * tl.exp(edges - outputs), 0.0)


@triton.jit
def log_totals(
    matrix: tl.tensor, unit: tl.tensor, units: tl.tensor, width: tl.tensor, NODES: tl.constexpr
) -> tl.tensor:
    """The log of the sum of each node's weights."""
    largest = tl.full((NODES,), NEVER, matrix.dtype.element_ty)
    total = tl.zeros_like(largest)
    for term in range(0, width, FEW):
        logs = log_weights(matrix, unit, units, term, width, NODES, FEW)
        larger = tl.maximum(largest, tl.max(logs, 1))
        shift = finite(larger)
        total = total * tl.exp(largest - shift) + tl.sum(tl.exp(logs - shift[:, None]), 1)
        largest = larger
    return tl.log(total) + finite(largest)
