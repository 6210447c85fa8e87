"""The passes over a `DenseCircuit` with shared weights on a GPU. None of them waits for the host."""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from neurosym.circuit.dense import DenseCircuit
from neurosym.engine.backend import Factors, Flows, Want, on_device, pull_back
from neurosym.engine.dense_inputs import allowed_leaves
from neurosym.engine.gpu import dense_blocks, dense_counts, dense_kernels
from neurosym.engine.gpu.dense_program import program_of
from neurosym.engine.gpu.launching import launch, scratch

_SHARE_OF_MEMORY = 8  # The table takes at most one part in so many.
_INTERPRETED_BYTES = 1 << 28
_MOST_TILES = 64  # Tensor cores round sums down, which would show in counts over many more rows.
_ALIGNMENT = 16  # bytes
_LEAST = 16  # the shortest side of a matrix that Triton multiplies
_ADDED_BY_A_WARP = 1024  # values at once


class Blocks(NamedTuple):
    """A kernel's share of the work: `tall` by `wide` results, from sums over `deep` values at once."""

    tall: int
    wide: int
    deep: int
    warps: int
    stages: int = 2


class Tuning(NamedTuple):
    up: Blocks  # units, rows, terms
    down: Blocks  # terms, rows, units
    terms: Blocks  # units, terms, rows
    states: Blocks  # units, states, rows
    copy: Blocks  # lines, rows


@cache
def tuning(units: int, states: int, splits: bool) -> Tuning:
    """Blocks that fit the shared memory of every card, and are small where there are no tensor cores."""
    most = 128 if splits else 32
    side, edges = (min(max(triton.next_power_of_2(count), _LEAST), most) for count in (units, states))
    deep, warps = min(side, 32), 8 if side > 64 else 4
    chain = Blocks(side, 64, deep, warps, 3) if side > 32 else Blocks(side, 32, deep, warps, 1)
    return Tuning(
        chain, chain, Blocks(side, side, 32, warps), Blocks(side, edges, 32, warps), Blocks(deep, 64, 1, 4)
    )


@cache
def _table_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_BYTES
    return torch.cuda.get_device_properties(device).total_memory // _SHARE_OF_MEMORY


@cache
def _splits(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether products go to tensor cores for bfloat16."""
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and dtype == torch.float32


class _Passes:
    """The kernels of one circuit and its weights. `upward` makes the table that the others use."""

    def __init__(self, circuit: DenseCircuit, factors: Factors, looks_up: bool) -> None:
        assert factors.weights is not None
        self.circuit, self.program = circuit, program_of(circuit, looks_up)
        weights = factors.weights.contiguous()
        self.weights = weights.clone() if weights.data_ptr() % _ALIGNMENT else weights
        splits = _splits(weights.device, weights.dtype)
        self.tuning = tuning(circuit.units, self.program.states, splits)
        self.records, self.sums, self.sources, self.chains = (
            on_device(self.program, name, weights.device) for name in ("records", "sums", "sources", "chains")
        )
        self.products = {"ALIGN": 4 if self.program.is_aligned else 1, "SPLIT": splits}
        self.tile, self.rows, self.table = dense_blocks.TILE.value, 0, weights[:0]

    def rows_at_once(self) -> int:
        tile_bytes = self.program.num_lines * self.tile * self.weights.element_size()
        return min(max(_table_bytes(self.weights.device) // tile_bytes, 1), _MOST_TILES) * self.tile

    def _write(self, first_line: int, values: Tensor) -> None:
        """Fill lines from `values`, `(rows, lines)`. Rows that only complete a tile get zeros."""
        spare = self.rows - len(values)
        values = pad(values, (0, 0, 0, spare)) if spare else values
        self.table.narrow(1, first_line, values.shape[1]).copy_(values.unflatten(0, (-1, self.tile)).mT)

    def read(self, first_line: int, count: int, rows: int) -> Tensor:
        """`(rows, count)`."""
        return self.table.narrow(1, first_line, count).mT.flatten(0, 1)[:rows]

    def upward(self, factors: Factors) -> Tensor:
        """Each row's log-value."""
        program, template = self.program, factors.template()
        tiles = triton.cdiv(len(template), self.tile)
        self.rows = tiles * self.tile
        if tiles > len(self.table):
            self.table = scratch((tiles, program.num_lines, self.tile), template.dtype, template)
        elif tiles < len(self.table):
            self.table = self.table[:tiles]
        if not program.looks_up:
            self._write(0, allowed_leaves(self.circuit, factors))
        elif factors.evidence is None:
            self.table[:, : self.circuit.num_variables] = math.nan
        else:
            self._write(0, factors.evidence)
        self._copying(dense_kernels.look_up, program.looked_up, self.weights, self.records)
        for stage in program.stages:
            self._walk(dense_kernels.upward, stage, self.tuning.up)
        root = program.root
        shift = self.table[:, root.shift] if program.stages else 0
        return (self.table[:, root.outputs] + shift).flatten()[: len(template)]

    def _seed(self, roots: Tensor, scale: Tensor | None) -> None:
        is_possible = roots != -math.inf
        self._write(self.program.root.flows, (is_possible if scale is None else is_possible * scale)[:, None])

    def downward(self, roots: Tensor, scale: Tensor | None) -> None:
        self._seed(roots, scale)
        for stage in reversed(self.program.stages):
            self._walk(dense_kernels.downward, stage, self.tuning.down)
        self._copying(dense_kernels.add_up, self.program.last_sums, self.sums, self.sources)

    def count(self, totals: Tensor, has_totals: bool) -> None:
        """After `downward`: store the weights' flows in `totals`, or add them if it `has_totals`."""
        program = self.program
        for kernel, records, width, blocks in (
            (dense_counts.count_terms, program.chained, program.width, self.tuning.terms),
            (dense_counts.count_states, program.looked_up, program.states, self.tuning.states),
        ):
            node_blocks = triton.cdiv(self.circuit.units, blocks.tall)
            edge_blocks = triton.cdiv(width, blocks.wide)
            launch(
                kernel,
                (len(records) * node_blocks * edge_blocks,),
                *self._table(),
                *(self.weights, totals, self.records),
                *(records.start, node_blocks, edge_blocks, int(has_totals)),
                ROWS=blocks.deep,
                NODES=blocks.tall,
                EDGES=blocks.wide,
                num_warps=blocks.warps,
                num_stages=blocks.stages,
                **self.products,
            )

    def draw(self, roots: Tensor, states: Tensor) -> None:
        self._seed(roots, None)
        uniforms = torch.rand(len(self.records), self.rows, dtype=roots.dtype, device=roots.device)
        blocks = self.tuning.copy
        for stage in reversed(self.program.stages):
            launch(
                dense_kernels.draw,
                (len(stage) * self.rows // blocks.wide,),
                *self._chains(stage),
                *(uniforms, states, len(states), self.circuit.num_variables),
                ROWS=blocks.wide,
                TALL=blocks.tall,
            )

    def _table(self) -> tuple[Tensor, int, int]:
        return self.table, self.program.num_lines, self.rows

    def _chains(self, stage: range) -> tuple[Tensor | int, ...]:
        arrays = self.records, self.sums, self.sources, self.chains
        return *self._table(), self.weights, *arrays, stage.start

    def _walk(self, kernel: "triton.JITFunction", stage: range, blocks: Blocks) -> None:
        launch(
            kernel,
            (len(stage) * self.rows // blocks.wide,),
            *self._chains(stage),
            ROWS=blocks.wide,
            TALL=blocks.tall,
            DEEP=blocks.deep,
            ADDED=min(blocks.tall, _ADDED_BY_A_WARP * blocks.warps // blocks.wide),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            **self.products,
        )

    def _copying(self, kernel: "triton.JITFunction", items: range, *arrays: Tensor) -> None:
        blocks = self.tuning.copy
        launch(
            kernel,
            (len(items) * self.rows // blocks.wide,),
            *self._table(),
            *arrays,
            items.start,
            ROWS=blocks.wide,
            TALL=blocks.tall,
            num_warps=blocks.warps,
        )


def flows(circuit: DenseCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
    """As `Backend.flows`, but the weights' flows are always added up."""
    passes = _Passes(circuit, factors, looks_up=factors.leaves is None and not want.leaves)
    template = factors.template()
    leaf_width, weight_width = want.widths(circuit, factors.form)
    roots = template.new_empty(len(template))
    leaves = scratch((len(template), leaf_width), template.dtype, template)
    totals = scratch((1, weight_width), template.dtype, template)
    if not len(template):
        totals.zero_()
    for place, piece in factors.pieces(passes.rows_at_once()):
        roots[place] = own = passes.upward(piece)
        if want.leaves or want.weights:
            passes.downward(own, None if scale is None else scale[place])
        if want.weights:
            passes.count(totals, has_totals=place.start > 0)
        if want.leaves:
            reached = passes.read(0, circuit.one, len(own))
            leaves[place] = pull_back(reached, piece.leaves, want.gradients and piece.form.leaf_logits)
    return Flows(roots, leaves, totals)


def draw(circuit: DenseCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
    """Each row's log-value, and a sample for it."""
    passes, template = _Passes(circuit, factors, looks_up=False), factors.template()
    roots = template.new_empty(len(template))
    states = template.new_zeros(len(template), circuit.num_variables)
    for place, piece in factors.pieces(passes.rows_at_once()):
        roots[place] = passes.upward(piece)
        passes.draw(roots[place], states[place])
    return roots, states
