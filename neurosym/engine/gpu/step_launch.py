"""A chain's passes on a GPU: memory for its kernels, and their launches."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from neurosym.circuit.chain import ChainCircuit
from neurosym.engine.backend import Factors, Flows, Want, on_device
from neurosym.engine.gpu import step_kernels
from neurosym.engine.gpu.launching import launch
from neurosym.engine.gpu.step_tables import tables_of

WORKSPACE_ELEMENTS = 1 << 27
_EDGES_READ_AT_ONCE = 512


class _Walked(NamedTuple):
    """What the walks over some rows leave, and the arguments with which every later kernel ends."""

    values: Tensor
    chain: tuple[Tensor | int, ...]


def _strided(matrix: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """A matrix as kernels take it, with the distance between its rows."""
    if matrix is None:
        return stand_in, step_kernels.ABSENT.value
    return matrix.contiguous(), matrix.shape[1] if matrix.shape[0] > 1 else 0


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _pieces(circuit: ChainCircuit, factors: Factors, want_weights: bool) -> Iterator[tuple[slice, Factors]]:
    tables = tables_of(circuit.link)
    per_row = (circuit.num_variables + 2) * (2 * tables.num_nodes + tables.num_states)
    if want_weights:
        per_row += circuit.num_weights
    if factors.weights is not None and factors.weights.shape[0] > 1:
        per_row += tables.num_edges
    return factors.pieces(max(WORKSPACE_ELEMENTS // per_row, 1))


def _walk(
    circuit: ChainCircuit, factors: Factors, log_value: Tensor, directions: int, maximise: bool
) -> _Walked:
    """It fills `log_value`, `(rows,)`."""
    tables, rows, positions = tables_of(circuit.link), log_value.shape[0], circuit.num_variables + 1
    nodes, states, num_edges = tables.num_nodes, tables.num_states, tables.num_edges
    edges, starts, columns = (
        on_device(tables, name, log_value.device) for name in ("edges", "starts", "columns")
    )
    given, weights, evidence = (_strided(matrix, log_value) for matrix in factors.matrices)

    leaves, shifts = log_value.new_empty(rows, positions, states), log_value.new_empty(rows, positions)
    grid, sizes = (_blocks(rows * positions, tables.read_tile.groups),), (rows, positions, states)
    launch(
        step_kernels.read_leaves,
        grid,
        leaves,
        shifts,
        *given,
        *evidence,
        *sizes,
        **tables.read_tile.constants,
    )

    moves = log_value.new_empty(1 if factors.weights is None else factors.weights.shape[0], num_edges)
    grid = (moves.shape[0] * _blocks(num_edges, _EDGES_READ_AT_ONCE),)
    launch(step_kernels.read_weights, grid, moves, *weights, columns, num_edges, BLOCK=_EDGES_READ_AT_ONCE)

    values = log_value.new_empty(directions, rows, positions + 1, nodes)
    chain = (leaves, *_strided(moves, moves), edges, starts, num_edges, nodes, states, rows, positions)
    own = (values, log_value, shifts, *weights, circuit.num_weights)
    launch(
        step_kernels.walk, (rows, directions), *own, *chain, MAXIMISE=maximise, **tables.walk_tile.constants
    )
    return _Walked(values, chain)


def flows(circuit: ChainCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
    tables, template, positions = tables_of(circuit.link), factors.template(), circuit.num_variables + 1
    leaf_width, weight_width = want.widths(circuit, factors.form)
    log_value, of_leaves = (
        template.new_empty(template.shape[0]),
        template.new_empty(template.shape[0], leaf_width),
    )
    of_weights = template.new_empty(template.shape[0] if scale is None else 1, weight_width)
    if template.shape[0] == 0:
        of_weights.zero_()
    for place, piece in _pieces(circuit, factors, want.weights):
        own_value = log_value[place]
        values, chain = _walk(circuit, piece, own_value, 2 if want.leaves or want.weights else 1, False)
        if not (want.leaves or want.weights):
            continue
        rows = own_value.shape[0]
        sums = template.new_empty(rows, positions, 2)
        scales = _strided(None, sums) if scale is None else (scale[place], scale.stride(0))
        shared = (sums, values, own_value, *scales, *chain)
        target = _strided(of_leaves[place] if want.leaves else None, sums)
        launch(step_kernels.leaf_flows, (rows * positions,), *target, *shared, **tables.leaf_tile.constants)
        if not want.weights:
            continue
        by_row = of_weights[place] if scale is None else template.new_empty(rows, weight_width)
        grid = (rows * _blocks(weight_width, tables.weight_tile.groups),)
        launch(step_kernels.weight_flows, grid, by_row, weight_width, *shared, **tables.weight_tile.constants)
        if scale is not None:
            total = by_row.sum(0, keepdim=True)
            of_weights = of_weights + total if place.start else total
    return Flows(log_value, of_leaves, of_weights)


def states(circuit: ChainCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
    tile, template, is_best = tables_of(circuit.link).path_tile, factors.template(), draws is None
    paths, log_value = 1 if draws is None else draws, template.new_empty(template.shape[0])
    chosen = template.new_empty(paths, template.shape[0], circuit.num_variables)
    if not is_best:
        chosen.uniform_()
    for place, piece in _pieces(circuit, factors, False):
        values, chain = _walk(circuit, piece, log_value[place], 1, is_best)
        own = chosen[:, place]
        grid, arguments = (
            (_blocks(paths * own.shape[1], tile.groups),),
            (own, chosen.stride(0), paths, values),
        )
        launch(step_kernels.follow, grid, *arguments, *chain, MAXIMISE=is_best, **tile.constants)
    return log_value, chosen
