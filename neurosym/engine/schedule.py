"""The order of work that every backend follows: a circuit folded and sorted into levels."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neurosym.circuit import AnyCircuit, Circuit
from neurosym.circuit.chain import ChainCircuit
from neurosym.circuit.circuit import Indices, Mask, first_leaves
from neurosym.circuit.jit import jit
from neurosym.circuit.structure import Hashes
from neurosym.engine.unrolling import period_of


@dataclass(eq=False)
class Schedule:
    """Nodes are numbered: leaves, weights, the constant `one`, then inner nodes by level and arity.

    An edge is the product of three nodes: two children, and a weight or `one`. The root is last. The first
    inner node may have no edges: it is then zero, and in no level.
    """

    cardinalities: Indices  # (variables,)
    num_weights: int
    edges: Indices  # (edges, 3)
    starts: Indices  # (inner nodes + 1,) each node's first edge
    levels: Indices  # (levels + 1,) each level's first inner node
    runs: Indices  # (runs, 2) arity and length of each stretch of like nodes within a level
    prepared: dict[Hashable, Any] = field(default_factory=dict)  # what backends derive from it

    def __post_init__(self) -> None:
        self.num_leaves = int(self.cardinalities.sum())
        self.one = self.num_leaves + self.num_weights
        self.num_nodes = self.one + len(self.starts)


def schedule_of(circuit: AnyCircuit, skip_free: bool = False) -> Schedule:
    """The cached schedule. `skip_free` drops each sum of all of a variable's leaves, taking it to be 1."""
    if isinstance(circuit, ChainCircuit):
        return circuit.latest("schedule", _unrolled)
    key = ("schedule", skip_free)
    if key not in circuit.prepared:
        circuit.prepared[key] = _build(circuit.expanded(), skip_free)
    return circuit.prepared[key]


def _unrolled(chain: ChainCircuit) -> Schedule:
    """Copies of the step, with their indices shifted."""
    chain.check_size()
    period, length, one = period_of(chain.link), chain.num_variables, chain.one + chain.num_weights
    nodes, zero = len(period.arities), one + 1
    levels = 1 + nodes * np.arange(length + 2, dtype=np.int32)
    first_nodes = zero + levels[:-1]
    steps = period.edges(first_leaves(chain.cardinalities)[::-1], first_nodes[:-1], chain.one, one)
    to_root = [[first_nodes[-1] + period.start, one, one]]
    ends = period.end_edges(chain.one, one, zero)
    edges = np.concatenate([ends, steps.reshape(-1, 3), to_root], dtype=np.int32)
    arities = np.concatenate([[0], np.ones(nodes, int), np.tile(period.arities, length), [1]])
    starts = np.append(0, arities).cumsum(dtype=np.int32)
    runs = np.concatenate([[[0, 1], [1, nodes]], np.tile(period.runs, (length, 1)), [[1, 1]]], dtype=np.int32)
    levels = np.concatenate([levels, [len(arities)]], dtype=np.int32)
    return Schedule(chain.cardinalities, chain.num_weights, edges, starts, levels, runs)


def slots_of(starts: Indices, edges: Indices, one: int) -> tuple[Indices, int]:
    """Where each node's value lives, if a slot is reused once its last parent has run; and how many.

    A node that no other reads has the slot -1, unless it is the last.
    """
    slots = np.arange(one + len(starts), dtype=np.int32)
    slots[one + 1 :] = -1
    return slots, _assign_slots(starts, edges, one, slots, np.empty_like(slots))


@jit
def _assign_slots(starts: Indices, edges: Indices, one: int, slots: Indices, spare: Indices) -> int:
    """Walk down from the root: a node takes a slot at its last parent, and frees it when it is reached."""
    slots[-1], num_slots, num_spare = one + 1, one + 2, 0
    for node in range(len(slots) - 1, one, -1):
        if slots[node] >= 0:
            spare[num_spare] = slots[node]
            num_spare += 1
        for edge in range(starts[node - one - 1], starts[node - one]):
            for side in range(2):
                child = edges[edge, side]
                if slots[child] < 0 and num_spare:
                    num_spare -= 1
                    slots[child] = spare[num_spare]
                elif slots[child] < 0:
                    slots[child] = num_slots
                    num_slots += 1
    return num_slots


def _build(circuit: Circuit, skip_free: bool) -> Schedule:
    one = circuit.one + circuit.num_weights
    capacity = len(circuit.starts) + 3 * circuit.size  # Untouched pages cost nothing.
    starts: Indices = np.zeros(capacity + 1, np.int32)
    edges: Indices = np.empty((capacity, 3), np.int32)
    coefficients, cores = np.full((2, circuit.num_nodes), one, np.int32)
    coefficients[: circuit.one] = np.arange(circuit.one)
    arrays = (circuit.starts, circuit.left, circuit.right, circuit.columns)
    count = _fold(
        *arrays, _free_nodes(circuit), circuit.one, one, skip_free, coefficients, cores, starts, edges
    )

    depths = depths_of(starts[: count + 1], edges, one)
    return arranged(circuit, starts[: count + 1], edges, np.where(depths < 0, -1, depths.max() - depths))


def arranged(circuit: AnyCircuit, starts: Indices, edges: Indices, heights: Indices) -> Schedule:
    """Inner nodes sorted by height and arity. Each is higher than its children; those at -1 are left out."""
    one, count, arities = circuit.one + circuit.num_weights, len(heights), np.diff(starts)
    order = np.flatnonzero(heights >= 0)
    order = order[np.lexsort((arities[order], heights[order]))]
    arities, heights = arities[order], heights[order]

    renumbered = np.arange(one + 1 + count, dtype=np.int32)
    renumbered[one + 1 + order] = np.arange(one + 1, one + 1 + len(order))
    new_starts = np.concatenate([[0], np.cumsum(arities)]).astype(np.int32)
    old_edges = np.repeat(starts[order] - new_starts[:-1], arities) + np.arange(new_starts[-1])
    new_level = np.diff(heights, prepend=-1) != 0
    run_starts = np.flatnonzero(new_level | (np.diff(arities, prepend=0) != 0))
    runs = np.stack([arities[run_starts], np.diff(run_starts, append=len(order))], axis=1)
    levels = np.append(np.flatnonzero(new_level), len(order)).astype(np.int32)
    new_edges = renumbered[edges[old_edges]]
    return Schedule(
        circuit.cardinalities, circuit.num_weights, new_edges, new_starts, levels, runs.astype(np.int32)
    )


def _free_nodes(circuit: Circuit) -> Mask:
    """Which nodes are the plain sum of all of one variable's leaves."""
    # A sum of leaves' random marks equals their variable's total only if it has each of them once.
    marks = np.zeros(circuit.num_nodes, np.uint64)
    marks[: circuit.one] = np.random.PCG64(0).random_raw(circuit.one)
    totals = np.add.reduceat(marks[: circuit.one], first_leaves(circuit.cardinalities))
    _add_up_plain_sums(circuit.starts, circuit.left, circuit.right, circuit.columns, circuit.one, marks)
    free = marks != 0
    free[free] = np.isin(marks[free], totals)
    return free


@jit
def _add_up_plain_sums(
    starts: Indices, left: Indices, right: Indices, columns: Indices, one: int, marks: Hashes
) -> None:
    """A node with a product or a weight anywhere below it keeps the mark 0."""
    for inner in range(len(starts) - 1):
        total = np.uint64(0)
        for edge in range(starts[inner], starts[inner + 1]):
            mark = marks[left[edge]] + marks[right[edge]]
            if columns[edge] >= 0 or (left[edge] != one and right[edge] != one) or not mark:
                total = np.uint64(0)
                break
            total += mark
        marks[one + 1 + inner] = total


@jit
def _fold(
    old_starts: Indices,
    left: Indices,
    right: Indices,
    columns: Indices,
    free_nodes: Mask,
    num_leaves: int,
    one: int,
    skip_free: bool,
    coefficients: Indices,
    cores: Indices,
    starts: Indices,
    edges: Indices,
) -> int:
    """Write an equal circuit into `starts` and `edges`, and return its number of nodes.

    Each old node becomes `coefficient * core`, where a coefficient is a product of leaves. Few distinct
    ones exist, so chains of forced or free variables shrink to one shared factor.
    """
    products = {-1: -1}
    factors = np.empty((len(left), 2), np.int32)
    count = 0
    for index in range(len(old_starts) - 1):
        node, first, end = num_leaves + 1 + index, old_starts[index], old_starts[index + 1]
        is_root = index == len(old_starts) - 2
        for edge in range(first, end):
            a, b = left[edge], right[edge]
            p, q, r, s = coefficients[a], cores[a], coefficients[b], cores[b]
            if q == one or s == one:
                q, r = r, q
            if r != one or s != one or end - first == 1:
                p, count = _multiply(p, q, one, products, starts, edges, count)
                q, count = _multiply(r, s, one, products, starts, edges, count)
            factors[edge, 0], factors[edge, 1] = p, q

        plain = columns[first] < 0 and columns[end - 1] < 0 and not is_root
        if plain and end - first == 1 and (cores[left[first]] == one or cores[right[first]] == one):
            coefficients[node], cores[node] = factors[first, 0], factors[first, 1]
            continue
        free = free_nodes[node] and not is_root
        if free and skip_free:
            continue
        at = starts[count]
        for edge in range(first, end):
            edges[at, 0], edges[at, 1] = factors[edge, 0], factors[edge, 1]
            edges[at, 2] = one if columns[edge] < 0 else num_leaves + columns[edge]
            at += 1
        count += 1
        starts[count] = at
        if free:
            coefficients[node] = one + count
        else:
            cores[node] = one + count
    return count


@jit
def _multiply(
    a: int, b: int, one: int, products: dict[int, int], starts: Indices, edges: Indices, count: int
) -> tuple[np.int32, int]:
    """The shared node `a * b`, and the new number of nodes."""
    if a == one or b == one:
        return np.int32(a + b - one), count
    key = (min(a, b) << 32) + max(a, b)
    if key not in products:
        at = starts[count]
        edges[at, 0], edges[at, 1], edges[at, 2] = a, b, one
        count += 1
        starts[count] = at + 1
        products[key] = one + count
    return np.int32(products[key]), count


@jit
def depths_of(starts: Indices, edges: Indices, one: int) -> Indices:
    """Each inner node's longest distance from the root; -1 if it is unused."""
    depths = np.full(one + len(starts), -1, np.int32)
    depths[-1] = 0
    for node in range(len(depths) - 1, one, -1):
        if depths[node] >= 0:
            for edge in range(starts[node - one - 1], starts[node - one]):
                for side in range(2):
                    depths[edges[edge, side]] = max(depths[edges[edge, side]], depths[node] + 1)
    return depths[one + 1 :]
