"""Sums of any number of edges as sums of two, in as few rounds as their factors allow."""

from typing import NamedTuple

import numpy as np

from neurosym.circuit.circuit import Indices
from neurosym.circuit.jit import jit


class Pairs(NamedTuple):
    """Nodes of two edges, numbered after the factors and the constants 1 and 0."""

    edges: Indices  # (nodes, 2, factors of an edge)
    rounds: Indices  # how many nodes in a row do not depend on one another
    numbers: Indices  # the new number of each old node


def pairs_of(edges: Indices, starts: Indices, one: int, keep_copies: bool = True) -> Pairs:
    """From inner nodes that follow `one`, each after its children. One without edges becomes the constant 0.

    Unless `keep_copies`, a node that only repeats another becomes that one. There is always some pair.
    """
    first_pair = one + 2
    numbers = np.arange(one + len(starts), dtype=np.int32)
    pairs = np.empty((len(edges), 2, edges.shape[1]), np.int32)
    depths = np.zeros(first_pair + len(edges), np.int32)
    edges, starts = np.ascontiguousarray(edges, np.int32), np.ascontiguousarray(starts, np.int32)
    count = _pair_up(edges, starts, one, keep_copies, numbers, pairs, depths)

    depths = depths[first_pair : first_pair + count]
    order = np.argsort(depths, kind="stable")
    moved = np.arange(first_pair + count, dtype=np.int32)
    moved[first_pair + order] = np.arange(first_pair, first_pair + count)
    return Pairs(moved[pairs[order]], np.bincount(depths)[1:].astype(np.int32), moved[numbers])


@jit
def _pair_up(
    edges: Indices,
    starts: Indices,
    one: int,
    keep_copies: bool,
    numbers: Indices,
    pairs: Indices,
    depths: Indices,
) -> int:
    """Always add the two terms that are ready first, as Huffman's code does. Returns the number of pairs."""
    zero, first_pair, width = one + 1, one + 2, edges.shape[1]
    keys, count = np.empty(len(edges), np.int64), 0
    for inner in range(len(starts) - 1):
        node, edge, end = one + 1 + inner, starts[inner], starts[inner + 1]
        numbers[node] = zero if edge == end else _copied(edges[edge], numbers, one)
        if edge == end or (edge + 1 == end and numbers[node] >= 0 and count and not keep_copies):
            continue
        for own in range(edge, end):
            ready = 0
            for side in range(width):
                ready = max(ready, depths[numbers[edges[own, side]]])
            keys[own] = (np.int64(ready) << 32) + own
        if end - edge > 2:
            keys[edge:end].sort()

        partial = count  # Partial sums are made in the order of their depths, so they form a second queue.
        for _ in range(max(end - edge - 1, 1)):
            depth = 0
            for term in range(2):
                pairs[count, term] = one
                if edge < end and (partial == count or keys[edge] >> 32 <= depths[first_pair + partial]):
                    for side in range(width):
                        pairs[count, term, side] = numbers[edges[keys[edge] & 0xFFFFFFFF, side]]
                    depth, edge = max(depth, keys[edge] >> 32), edge + 1
                elif partial < count:
                    pairs[count, term, 0] = first_pair + partial
                    depth, partial = max(depth, depths[first_pair + partial]), partial + 1
                else:
                    pairs[count, term, width - 1] = zero
            depths[first_pair + count] = depth + 1
            count += 1
        numbers[node] = first_pair + count - 1
    return count


@jit
def _copied(factors: Indices, numbers: Indices, one: int) -> int:
    """The node that a product equals since its other factors are 1, or else -1."""
    only = one
    for factor in factors:
        if numbers[factor] != one:
            if only != one:
                return -1
            only = numbers[factor]
    return only
