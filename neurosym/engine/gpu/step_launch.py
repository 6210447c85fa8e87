"""A chain's passes on a GPU: memory for its kernels, and their launches."""

import math
from collections.abc import Iterator

import triton
from torch import Tensor

from neurosym.circuit.chain import ChainCircuit
from neurosym.engine.backend import Factors, Flows, Want, on_device
from neurosym.engine.gpu import step_kernels
from neurosym.engine.gpu.launching import by_rows, launch, scratch
from neurosym.engine.gpu.step_tables import Tile, tables_of

WORKSPACE_ELEMENTS = 1 << 27
_EDGES_READ_AT_ONCE = 512


class _Walk:
    """The passes over some rows, which begin by filling `log_value`, `(rows,)`."""

    def __init__(
        self, circuit: ChainCircuit, factors: Factors, log_value: Tensor, direction: Tensor | None = None
    ) -> None:
        """With a `direction`, `(rows, leaves + weights)`, flows come with their derivative along it."""
        self.circuit, self.log_value, self.has_tangents = circuit, log_value, direction is not None
        tables = self.tables = tables_of(circuit.link)
        rows, positions = self.rows, self.positions = log_value.shape[0], circuit.num_variables + 1
        has_own_moves = self.has_tangents or (factors.weights is not None and factors.weights.shape[0] > 1)
        places, num_edges = rows * positions, tables.num_edges
        sizes = [
            places * tables.num_states,  # leaves
            rows * num_edges if has_own_moves else num_edges,  # moves
            2 * (places + rows) * tables.num_nodes,  # values, in both directions
            places,  # shifts
            3 * places,  # sums
        ]
        twins = sum(sizes)
        sizes.append(twins if self.has_tangents else 0)
        memory = scratch(sum(sizes), log_value.dtype, log_value)
        leaves, moves, values, self.shifts, self.sums, of_twins = memory.split(sizes)
        self.weights = self._strided(factors.weights)
        self._read_leaves(factors, leaves)
        self._read_weights(self.weights, moves)
        if direction is not None:
            of_leaves, of_moves, *_ = of_twins.zero_().split(sizes[:-1])
            given = direction[:, : circuit.one].unflatten(1, (positions - 1, -1))
            of_leaves.view(rows, positions, -1)[:, :-1, :-1] = given
            self._read_weights(self._strided(direction[:, circuit.one :]), of_moves)

        edges, starts = (on_device(tables, name, log_value.device) for name in ("edges", "starts"))
        #: The last arguments of every kernel that follows.
        self.chain = (
            *(values, twins, leaves, moves, num_edges if has_own_moves else 0),
            *(edges, starts, num_edges, tables.num_nodes, tables.num_states, rows, positions),
        )

    def _strided(self, matrix: Tensor | None) -> tuple[Tensor, int]:
        return (self.log_value, step_kernels.ABSENT.value) if matrix is None else by_rows(matrix)

    def _read_leaves(self, factors: Factors, leaves: Tensor) -> None:
        tile, shape = self.tables.read_tile, (self.rows, self.positions, self.tables.num_states)
        grid = (math.ceil(self.rows * self.positions / tile.groups),)
        given = (*self._strided(factors.leaves), *self._strided(factors.evidence))
        launch(step_kernels.read_leaves, grid, leaves, self.shifts, *given, *shape, **tile.constants)

    def _read_weights(self, weights: tuple[Tensor, int], moves: Tensor) -> None:
        columns = on_device(self.tables, "columns", moves.device)
        grid = (math.ceil(moves.shape[0] / _EDGES_READ_AT_ONCE),)
        sizes = (self.tables.num_edges, moves.shape[0])
        launch(step_kernels.read_weights, grid, moves, *weights, columns, *sizes, BLOCK=_EDGES_READ_AT_ONCE)

    def _launch(
        self, kernel: triton.JITFunction, grid: tuple[int, ...], tile: Tile, *own: Tensor | int, **modes: bool
    ) -> None:
        launch(kernel, grid, *own, *self.chain, **modes, **tile.constants)

    def walk(self, directions: int = 1, maximise: bool = False) -> None:
        own = (self.log_value, self.shifts, *self.weights, self.circuit.num_weights)
        grid, modes = (self.rows, directions), {"MAXIMISE": maximise, "TANGENTS": self.has_tangents}
        self._launch(step_kernels.walk, grid, self.tables.walk_tile, *own, **modes)

    def fill_flows(self, of_leaves: Tensor | None, of_weights: Tensor | None, scale: Tensor | None) -> None:
        self.walk(directions=2)
        scales = self._strided(None) if scale is None else (scale, scale.stride(0))
        tile, grid = self.tables.leaf_tile, (self.rows * self.positions,)
        for_leaves = (*self._strided(of_leaves), *scales, self.sums, self.log_value)
        self._launch(step_kernels.leaf_flows, grid, tile, *for_leaves, TANGENTS=self.has_tangents)
        if of_weights is not None:
            tile, count = self.tables.weight_tile, self.circuit.num_weights
            grid = (self.rows * math.ceil(count / tile.groups),)
            for_weights = (*self._strided(of_weights), count, self.sums, self.log_value)
            self._launch(step_kernels.weight_flows, grid, tile, *for_weights, TANGENTS=self.has_tangents)

    def fill_states(self, chosen: Tensor, maximise: bool) -> None:
        """For samples, `chosen`, `(draws, rows, T)`, comes filled with uniform numbers."""
        self.walk(maximise=maximise)
        tile, draws = self.tables.path_tile, chosen.shape[0]
        grid = (math.ceil(draws * self.rows / tile.groups),)
        self._launch(step_kernels.follow, grid, tile, chosen, chosen.stride(0), draws, MAXIMISE=maximise)


def _pieces(
    circuit: ChainCircuit, factors: Factors, more_per_row: int = 0
) -> Iterator[tuple[slice, Factors]]:
    tables = tables_of(circuit.link)
    per_row = (circuit.num_variables + 2) * (2 * tables.num_nodes + tables.num_states) + more_per_row
    if factors.weights is not None and factors.weights.shape[0] > 1:
        per_row += tables.num_edges
    return factors.pieces(max(WORKSPACE_ELEMENTS // per_row, 1))


def _unwritten(like: Tensor, *shape: int) -> Tensor:
    return scratch(shape, like.dtype, like)


def flows(circuit: ChainCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
    template = factors.template()
    rows, (leaf_width, weight_width) = template.shape[0], want.widths(circuit, factors.form)
    log_value, of_leaves = _unwritten(template, rows), _unwritten(template, rows, leaf_width)
    of_weights = (
        _unwritten(template, rows, weight_width) if scale is None else template.new_zeros(1, weight_width)
    )
    for place, piece in _pieces(circuit, factors, weight_width):
        walk = _Walk(circuit, piece, log_value[place])
        own_leaves = of_leaves[place] if want.leaves else None
        if not (want.leaves or want.weights):
            walk.walk()
        elif scale is None:
            walk.fill_flows(own_leaves, of_weights[place] if want.weights else None, None)
        else:
            by_row = _unwritten(template, walk.rows, weight_width)
            walk.fill_flows(own_leaves, by_row if want.weights else None, scale[place])
            of_weights += by_row.sum(0)
    return Flows(log_value, of_leaves, of_weights)


def tangents(circuit: ChainCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
    result, log_value = _unwritten(direction, *direction.shape), _unwritten(direction, direction.shape[0])
    for place, piece in _pieces(circuit, factors, tables_of(circuit.link).num_edges):
        walk = _Walk(circuit, piece, log_value[place], direction[place])
        walk.fill_flows(result[place, : circuit.one], result[place, circuit.one :], scale[place])
    return result


def states(circuit: ChainCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
    template = factors.template()
    log_value = _unwritten(template, template.shape[0])
    chosen = _unwritten(template, 1 if draws is None else draws, template.shape[0], circuit.num_variables)
    if draws is not None:
        chosen.uniform_()
    for place, piece in _pieces(circuit, factors):
        _Walk(circuit, piece, log_value[place]).fill_states(chosen[:, place], maximise=draws is None)
    return log_value, chosen
