"""The CPU backend: it keeps workspaces and hands tiles of rows to threads."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.engine.backend import Factors, Flows, Want
from neurosym.engine.cpu.kernels import (
    Matrix,
    flow_kernel,
    mean_log_kernel,
    state_kernel,
    tangent_kernel,
    workspace_vectors,
)
from neurosym.engine.cpu.programs import Program, program_of
from neurosym.engine.cpu.threads import Threaded, split_rows

VECTOR_BYTES = 64
_WORKSPACE_BYTES = 1 << 30  # for each thread; past it, rows go one at a time
_ALIGNED_FROM = 4096  # entries
_SINGLE_ROW_EDGES = 20_000  # below it, one row is no faster alone than in a tile
DTYPES: dict[torch.dtype, type[np.floating]] = {torch.float32: np.float32, torch.float64: np.float64}
_ITEM_BYTES = {dtype: np.dtype(dtype).itemsize for dtype in DTYPES.values()}
#: What a kernel is given for a matrix that is `None`.
ABSENT = {dtype: np.empty((1, 0), dtype) for dtype in DTYPES.values()}


class _Workspace(threading.local):
    """Memory that a calling thread keeps between calls, since fresh pages cost more than the passes do."""

    memory: Matrix = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: type[np.floating]) -> Matrix:
        """It starts at a whole vector."""
        size = math.prod(shape) * _ITEM_BYTES[dtype]
        if len(self.memory) < size:
            block = np.empty(size + VECTOR_BYTES, np.uint8)
            self.memory = block[-block.ctypes.data % VECTOR_BYTES :]
        return np.ndarray(shape, dtype, self.memory)


workspace = _Workspace()


def _launch(kernel: Threaded, program: Program, factors: Factors, tapes: int, *arguments: object) -> Tensor:
    """Run a kernel that needs this many tapes, and return the root's log-value."""
    template, edges = factors.template(), program.num_edges
    rows, dtype = template.shape[0], DTYPES[template.dtype]
    inputs = tuple([ABSENT[dtype] if matrix is None else as_array(matrix) for matrix in factors.matrices])
    log_value = np.empty(rows, dtype)
    vectors = workspace_vectors(
        program.num_slots, program.num_factors, tapes * program.num_shares + program.widest
    )
    alone = (rows == 1 and edges > _SINGLE_ROW_EDGES) or vectors * VECTOR_BYTES > _WORKSPACE_BYTES
    lanes = (0,) * (1 if alone else VECTOR_BYTES // log_value.itemsize)

    split = split_rows(rows, edges + 2 * program.num_factors, len(lanes))
    memory = workspace.take((split.parts, vectors * len(lanes)), dtype)
    kernel(split, program.code, memory, lanes, inputs, log_value, *arguments)
    return torch.from_numpy(log_value)


def as_array(tensor: Tensor) -> Matrix:
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()


def _empty(rows: int, columns: int, like: Tensor) -> Matrix:
    """NumPy allocates several times faster, but only torch aligns memory for whole vectors."""
    if rows * columns < _ALIGNED_FROM:
        return np.empty((rows, columns), DTYPES[like.dtype])
    return like.new_empty((rows, columns)).numpy()


def flows(circuit: AnyCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
    program = program_of(circuit, want.skips_free(factors.form))
    leaf_width, weight_width = want.widths(circuit, factors.form)
    template = factors.template()
    rows, dtype = template.shape[0], DTYPES[template.dtype]
    leaves = _empty(rows, leaf_width, template)
    if scale is None:
        weights, seeds = _empty(rows, weight_width, template), ABSENT[dtype]
    else:  # Each thread adds up into a row of its own, and the lanes past the last row add nothing.
        weights = np.zeros((torch.get_num_threads(), weight_width), dtype)
        seeds = np.append(as_array(scale), np.zeros(VECTOR_BYTES, dtype))[:, None]
    tapes = 1 if leaf_width or weight_width else 0
    log_value = _launch(flow_kernel, program, factors, tapes, seeds, leaves, weights)
    of_weights = torch.from_numpy(weights if scale is None else weights.sum(0, keepdims=True))
    return Flows(log_value, torch.from_numpy(leaves), of_weights)


def mean_log(circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
    program, template = program_of(circuit), factors.template()
    result = template.new_empty(template.shape[0])
    return _launch(mean_log_kernel, program, factors, 1, result.numpy().reshape(-1, 1)), result


def tangents(circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
    program, result = program_of(circuit), direction.new_empty(direction.shape)
    _launch(
        tangent_kernel, program, factors, 2, as_array(direction), as_array(scale[:, None]), result.numpy()
    )
    return result


def states(circuit: AnyCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
    program, template = program_of(circuit), factors.template()
    rows, variables = template.shape[0], circuit.num_variables
    if draws is None:
        best = template.new_empty((1, rows, variables))
        return _launch(state_kernel, program, factors, 1, best.numpy(), False, 0), best
    # Copies of a few rows fill the lanes and threads that would otherwise idle through every draw.
    copies = max(1, min(draws, VECTOR_BYTES // 4 * torch.get_num_threads() // max(rows, 1)))
    if copies > 1:
        factors = factors.repeat(copies)
    drawn = template.new_empty((-(-draws // copies), copies * rows, variables))
    log_value = _launch(state_kernel, program, factors, 1, drawn.numpy(), True, int(torch.randint(2**62, ())))
    return log_value[:rows], drawn.view(len(drawn) * copies, rows, variables)[:draws]
