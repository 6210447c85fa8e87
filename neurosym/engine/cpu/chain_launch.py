"""Preparing a chain's step for its CPU kernels, and handing rows to threads."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit import FALSE
from neurosym.circuit.chain import ChainCircuit, Link
from neurosym.circuit.circuit import Indices, Mask
from neurosym.engine.backend import VALUE, Factors, Flows, Want
from neurosym.engine.cpu import chain_kernels
from neurosym.engine.cpu.chain_kernels import DOUBTFUL, WIDEST_SPREAD, Step
from neurosym.engine.cpu.kernels import Matrix
from neurosym.engine.cpu.launch import ABSENT, DTYPES, VECTOR_BYTES, as_array, workspace
from neurosym.engine.cpu.threads import Threaded, split_rows

_WORK_PER_NODE = 16  # What a node's scalar work costs, in the units of `split_rows`.
_ROUNDING = {np.float32: 4e-6, np.float64: 1e-12}  # of a log-value


def _tables(link: Link, lanes: int) -> tuple[Indices | Mask, ...]:
    """The fields of a `Step` that do not depend on the weights."""
    if ("cpu", lanes) not in link.prepared:
        count = link.num_nodes
        start_last = np.roll(np.arange(count), -1)
        next_nodes = np.where(link.successors == FALSE, FALSE, link.successors - 1)[start_last]
        nodes, labels = np.nonzero(next_nodes != FALSE)
        successors = next_nodes[nodes, labels]
        columns = np.full((count, count), -1, np.int32)
        columns[nodes, successors] = link.columns[start_last[nodes], labels]
        has_edge = np.zeros((2, -(-count // lanes), count), bool)
        has_edge[0, successors // lanes, nodes] = has_edge[1, nodes // lanes, successors] = True
        rows = np.argsort(~has_edge, kind="stable").astype(np.int32)
        row_counts = has_edge.sum(-1, dtype=np.int32)
        link.prepared["cpu", lanes] = (
            link.labels[start_last],
            link.may_end[start_last],
            columns,
            link.end_columns[start_last],
            next_nodes,
            rows,
            row_counts,
        )
    return link.prepared["cpu", lanes]


def _launch(kernel: Threaded, circuit: ChainCircuit, factors: Factors, *arguments: Matrix) -> Tensor | None:
    """The root's log-value; `None` if the weights or some row need the general engine."""
    assert factors.leaves is not None
    dtype, in_logs = DTYPES[factors.leaves.dtype], kernel is chain_kernels.best_rows
    logs = np.zeros(circuit.num_weights, dtype) if factors.weights is None else as_array(factors.weights)[0]
    least, shift = chain_kernels.span(logs)
    if shift == math.inf:
        return None
    run = partial(_run, circuit, factors, logs, shift)
    if in_logs or shift - least <= WIDEST_SPREAD:
        log_value = run(logs if in_logs else np.exp(logs - shift), kernel, arguments)
    else:  # Tiny weights, such as -1e4 for "forbidden", count as zero if raising them changes nothing.
        raised = np.exp(np.maximum(logs - shift, -WIDEST_SPREAD)) * (logs > -math.inf)
        log_value = run(raised * (logs - shift >= -WIDEST_SPREAD), kernel, arguments)
        at_most = run(raised, chain_kernels.flow_rows, _flow_arguments(circuit, factors, VALUE, None))
        if (at_most > log_value + _ROUNDING[dtype]).any():
            return None
    return None if DOUBTFUL in log_value.tolist() else torch.from_numpy(log_value.astype(dtype))


def _run(
    circuit: ChainCircuit,
    factors: Factors,
    logs: Matrix,
    shift: float,
    weights: Matrix,
    kernel: Threaded,
    arguments: tuple[Matrix, ...],
) -> Matrix:
    """The log-value in float64. `weights` are what the kernel multiplies by, or adds for a best path."""
    assert factors.leaves is not None
    link, rows, dtype = circuit.link, factors.template().shape[0], logs.dtype.type
    leaves = as_array(factors.leaves).reshape(-1, circuit.num_variables, link.num_labels + 1)
    evidence = ABSENT[dtype] if factors.evidence is None else as_array(factors.evidence)
    nodes, lanes = link.num_nodes, VECTOR_BYTES // leaves.itemsize
    width = -(-nodes // lanes) * lanes
    split = split_rows(rows, circuit.num_variables * nodes * (_WORK_PER_NODE + nodes // 4))
    step_rows, own_rows = 2 * nodes + 1, chain_kernels.scratch_rows(nodes, circuit.num_variables)
    memory = workspace.take((step_rows + split.parts * own_rows, width), dtype)
    moves, ends = memory[: 2 * nodes].reshape(2, nodes, width), memory[2 * nodes]
    scratches = memory[step_rows:].reshape(split.parts, own_rows, width)
    step = Step._make((*_tables(link, lanes), logs, moves, ends, shift, (0,) * lanes))
    chain_kernels.fill(step, weights, kernel is chain_kernels.best_rows)
    log_value = np.empty(rows)
    kernel(split, step, scratches, leaves, evidence, log_value, *arguments)
    return log_value


def _flow_arguments(
    circuit: ChainCircuit, factors: Factors, want: Want, scale: Tensor | None
) -> tuple[Matrix, Matrix, Matrix]:
    """The scales, and zeros for the flows of the leaves and of the weights."""
    template = factors.template()
    rows, dtype = template.shape[0], DTYPES[template.dtype]
    leaves = np.zeros((rows, circuit.num_variables * want.leaves, circuit.link.num_labels + 1), dtype)
    weight_rows = rows if scale is None else torch.get_num_threads()
    weights = np.zeros((weight_rows, circuit.num_weights * want.weights), dtype)
    return np.empty(0, dtype) if scale is None else as_array(scale), leaves, weights


def flows(circuit: ChainCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows | None:
    scales, leaves, weights = _flow_arguments(circuit, factors, want, scale)
    log_value = _launch(chain_kernels.flow_rows, circuit, factors, scales, leaves, weights)
    if log_value is None:
        return None
    of_leaves = torch.from_numpy(leaves.reshape(len(leaves), circuit.one * want.leaves))
    return Flows(
        log_value, of_leaves, torch.from_numpy(weights if scale is None else weights.sum(0, keepdims=True))
    )


def states(circuit: ChainCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor] | None:
    template = factors.template()
    shape = (1 if draws is None else draws, template.shape[0], circuit.num_variables)
    found = np.empty(shape, DTYPES[template.dtype])
    kernel = chain_kernels.best_rows if draws is None else chain_kernels.drawn_rows
    if draws is not None:
        torch.from_numpy(found).uniform_()
    log_value = _launch(kernel, circuit, factors, found)
    return None if log_value is None else (log_value, torch.from_numpy(found))
