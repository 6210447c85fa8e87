"""A circuit and the derivatives of its root, as the one stream of integers that the plain kernel reads."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurosym.circuit import Circuit
from neurosym.circuit.circuit import Indices
from neurosym.circuit.jit import jit
from neurosym.engine.backend import LEAVES
from neurosym.engine.derivatives import with_derivatives
from neurosym.engine.schedule import arranged, schedule_of, slots_of


class PlainProgram(NamedTuple):
    code: NDArray[np.int64]  # as `plain_kernel.py` describes it
    num_slots: int
    num_edges: int


def plain_program_of(circuit: Circuit, has_gradient: bool) -> PlainProgram:
    if ("plain", has_gradient) not in circuit.prepared:
        circuit.prepared["plain", has_gradient] = _assembled(circuit, has_gradient)
    return circuit.prepared["plain", has_gradient]


def _assembled(circuit: Circuit, has_gradient: bool) -> PlainProgram:
    schedule = schedule_of(circuit, skip_free=True)
    one, edges, starts = schedule.one, schedule.edges[:, :2], schedule.starts
    results = np.array([schedule.num_nodes - 1])
    if has_gradient:
        edges, starts = with_derivatives(schedule, edges, LEAVES)
        last = one + len(starts) - 1  # the derivative by the first leaf
        results = np.append(results, last - np.arange(circuit.one))

    # A last node reads all the results, so that their slots are not used again.
    edges = np.concatenate([edges, np.column_stack([results, results])], dtype=np.int32)
    starts = np.append(starts, len(edges)).astype(np.int32)
    heights = _heights(starts, edges, one)
    heights[-1] = heights.max() + 1
    whole = arranged(circuit, starts, edges, heights)
    slots, num_slots = slots_of(whole.starts, whole.edges, one)

    factors, of_results = np.split(slots[whole.edges], [whole.starts[-2]])
    targets = slots[one + 1 : -1]
    targets[targets < 0] = num_slots  # A spare slot takes the derivatives that no result needs.
    words = factors.view(np.int64).ravel()
    nodes = np.insert(words, whole.starts[:-2], targets)
    runs = whole.runs[:-1]
    header = [one, num_slots + 1, len(runs), len(results)]
    code = np.concatenate([header, of_results[:, 0], runs.ravel(), nodes], dtype=np.int64)
    return PlainProgram(code, num_slots + 1, len(factors))


@jit
def _heights(starts: Indices, edges: Indices, one: int) -> Indices:
    """How soon each inner node can run. One that only repeats another gets -1, and `edges` skip it."""
    originals = np.arange(one + len(starts), dtype=np.int32)
    heights = np.full(len(originals), -1, np.int32)
    for inner in range(len(starts) - 1):
        node, first, end = one + 1 + inner, starts[inner], starts[inner + 1]
        below = -1
        for edge in range(first, end):
            for side in range(2):
                edges[edge, side] = originals[edges[edge, side]]
                below = max(below, heights[edges[edge, side]])
        if end == first + 1 and (edges[first, 0] == one or edges[first, 1] == one):
            originals[node] = edges[first, 0] + edges[first, 1] - one
        else:
            heights[node] = below + 1
    return heights[one + 1 :]
