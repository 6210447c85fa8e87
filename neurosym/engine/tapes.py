"""A schedule as steps of one width, in which every node has two edges, so that one loop runs any circuit.

The way down is a second tape, in which each node gathers from its parents: ONNX Runtime scatters slowly.
"""

from typing import NamedTuple

import numpy as np

from neurosym.circuit import AnyCircuit
from neurosym.circuit.circuit import Indices
from neurosym.engine.constants import original_builtins
from neurosym.engine.gathering import Sums, sums_of
from neurosym.engine.pairing import Pairs, pairs_of
from neurosym.engine.schedule import schedule_of, slots_of

# What a step costs beside its nodes, counted in nodes, in ONNX Runtime with a few rows.
_STEP_COST = 64
_SLOTS_PER_NODE = 16  # Each step copies all slots.
_ONE, _SPARE = 0, 1  # slots: the first keeps its first value, and the second takes what no node reads


class Tape(NamedTuple):
    """An edge multiplies two slots and three factors. The constants 1 and 0 follow the given factors.

    A step reads all its slots before it writes any.
    """

    targets: Indices  # (steps, width)
    children: Indices  # (steps, 2 children, 2 edges, width)
    factors: Indices  # (3, steps, 2 edges, width)
    num_slots: int
    root: int


class Tapes(NamedTuple):
    """The factors of the way up are the leaves and weights. Those of the way down are what each edge of the
    way up gives its first child, and then its second.
    """

    up: Tape
    down: Tape
    reached: Indices  # (steps up, width): each node's place among the steps down
    to_leaves: Sums  # from the edges of the way up
    to_weights: Sums
    to_variables: Sums  # from the leaves


def tapes_of(circuit: AnyCircuit) -> Tapes:
    if "tapes" not in circuit.prepared:
        with original_builtins():
            circuit.prepared["tapes"] = _tapes(circuit)
    return circuit.prepared["tapes"]


def _tapes(circuit: AnyCircuit) -> Tapes:
    schedule = schedule_of(circuit)
    pairs = pairs_of(schedule.edges, schedule.starts, schedule.one)
    up, places = _packed(pairs, schedule.one)
    width, num_edges = up.targets.shape[1], 2 * up.targets.size
    edge_places = (places + places // width * width)[:, None] + [0, width]

    backwards, down_one = _reversed(pairs, schedule.one, edge_places, num_edges), 2 * num_edges
    down, down_places = _packed(backwards, down_one)
    reached = np.zeros(up.targets.size, np.int32)
    reached[places] = down_places[backwards.numbers[:down_one:-1] - down_one - 2]

    def to_factors(first: int, end: int) -> Sums:
        nodes, edges, sides = np.nonzero((first <= pairs.edges) & (pairs.edges < end))
        return sums_of(
            pairs.edges[nodes, edges, sides] - first, edge_places[nodes, edges], end - first, num_edges
        )

    to_leaves, to_weights = to_factors(0, circuit.one), to_factors(circuit.one, schedule.one)
    to_variables = sums_of(
        circuit.leaf_variables, np.arange(circuit.one, dtype=np.int32), circuit.num_variables, circuit.one
    )
    return Tapes(up, down, reached.reshape(up.targets.shape), to_leaves, to_weights, to_variables)


def _reversed(pairs: Pairs, old_one: int, edge_places: Indices, num_edges: int) -> Pairs:
    """The same nodes from the last, with an edge from each parent. The root has one from the constant 1."""
    count, one = len(pairs.edges), 2 * num_edges
    parents, edges, sides = np.nonzero(pairs.edges > old_one + 1)
    children = count - 1 - (pairs.edges[parents, edges, sides] - old_one - 2)
    turned = np.full((1 + len(parents), 3), one, np.int32)
    turned[1:, 0], turned[1:, 2] = one + count - parents, sides * num_edges + edge_places[parents, edges]
    turned[1:] = turned[1:][np.argsort(children, kind="stable")]
    starts = np.append(0, np.bincount(np.append(0, children)).cumsum())
    return pairs_of(turned, starts, one)


def _packed(pairs: Pairs, one: int) -> tuple[Tape, Indices]:
    """The tape, and each node's place in its steps."""
    edges, rounds, zero = pairs.edges, pairs.rounds, one + 1
    slots, num_slots = slots_of(2 * np.arange(len(edges) + 1, dtype=np.int32), edges.reshape(-1, 3), zero)
    slots, num_slots = np.maximum(slots - zero, 0) + _SPARE, num_slots - zero + _SPARE
    is_factor = edges <= zero
    children = np.where(is_factor, _ONE, slots[edges])[..., :2]

    width = _best_width(rounds, num_slots)
    padded = -(-rounds // width) * width
    padding_before = (padded - rounds).cumsum() - (padded - rounds)
    places = np.arange(len(edges)) + padding_before.repeat(rounds)

    def in_steps(values: Indices, padding: int) -> Indices:
        table = np.full((padded.sum(), *values.shape[1:]), padding, np.int32)
        table[places] = values
        return table.reshape(-1, width, *values.shape[1:])

    tape = Tape(
        in_steps(slots[zero + 1 :], _SPARE),
        in_steps(children, _ONE).transpose(0, 3, 2, 1),
        in_steps(np.where(is_factor, edges, one), zero).transpose(3, 0, 2, 1),
        num_slots,
        int(slots[-1]),
    )
    return tape, places


def _best_width(rounds: Indices, num_slots: int) -> int:
    widths = np.unique(np.geomspace(1, rounds.max(), 64).round().astype(int))
    steps = (-(-rounds // widths[:, None])).sum(1)
    return int(widths[(steps * (widths + _STEP_COST + num_slots / _SLOTS_PER_NODE)).argmin()])
