"""A circuit and the derivatives of its root, as the one stream of integers that the plain kernels read."""

from typing import NamedTuple

import numpy as np

from neurosym.circuit import Circuit
from neurosym.circuit.chain import Link
from neurosym.circuit.circuit import Indices, Wide
from neurosym.circuit.jit import jit
from neurosym.engine.backend import LEAVES
from neurosym.engine.derivatives import with_derivatives
from neurosym.engine.schedule import arranged, depths_of, schedule_of, slots_of


class PlainProgram(NamedTuple):
    code: Wide  # as `plain_tiles.py` describes it
    num_leaves: int
    num_slots: int
    num_edges: int


def plain_program_of(circuit: Circuit, has_gradient: bool, skip_free: bool) -> PlainProgram:
    key = ("plain", has_gradient, skip_free)
    if key not in circuit.prepared:
        circuit.prepared[key] = _assembled(circuit, range(circuit.one if has_gradient else 0), skip_free)
    return circuit.prepared[key]


def step_programs_of(link: Link) -> tuple[PlainProgram, PlainProgram]:
    """Two of `Link.moves_circuit`, for the ways forward and back.

    The first has the derivatives by the state after, which are the masses that lead to each state. The second
    has those by the label, and by the state before: the masses that lead on from each.
    """
    if "plain" not in link.prepared:
        step = link.moves_circuit()
        first_after = step.one - len(link.table)
        wanted = range(first_after, step.one), range(first_after)
        link.prepared["plain"] = tuple(_assembled(step, leaves, skip_free=False) for leaves in wanted)
    return link.prepared["plain"]


def _assembled(circuit: Circuit, wanted: range, skip_free: bool) -> PlainProgram:
    """With the derivatives by the `wanted` leaves."""
    schedule = schedule_of(circuit, skip_free)
    one, edges, starts = schedule.one, schedule.edges[:, :2], schedule.starts
    results = np.array([schedule.num_nodes - 1])
    if wanted:
        edges, starts = with_derivatives(schedule, edges, LEAVES)
        last = one + len(starts) - 1  # the derivative by the first leaf
        results = np.append(results, last - np.array(wanted))

    # A last node reads all the results, so that their slots are not used again.
    edges = np.concatenate([edges, np.column_stack([results, results])], dtype=np.int32)
    starts = np.append(starts, len(edges)).astype(np.int32)
    heights = _heights(starts, edges, one)
    heights[depths_of(starts, edges, one) < 0] = -1
    heights[-1] = heights.max() + 1
    whole = arranged(circuit, starts, edges, heights)
    slots, num_slots = slots_of(whole.starts, whole.edges, one)

    factors, of_results = np.split(slots[whole.edges], [whole.starts[-2]])
    words = factors.view(np.int64).ravel()
    nodes = np.insert(words, whole.starts[:-2], slots[one + 1 : -1])
    runs = whole.runs[:-1]
    header = [one, num_slots, len(runs), len(results)]
    code = np.concatenate([header, of_results[:, 0], runs.ravel(), nodes], dtype=np.int64)
    return PlainProgram(code, one, num_slots, len(factors))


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
