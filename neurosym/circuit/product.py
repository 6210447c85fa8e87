"""Combining circuits: sums, and products of compatible ones in O(|a| |b|) (Vergari et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurosym.circuit.builder import FALSE
from neurosym.circuit.circuit import NO_WEIGHT, Circuit, Indices
from neurosym.circuit.jit import jit
from neurosym.circuit.limits import MAX_SIZE
from neurosym.circuit.structure import Hashes, scope_hashes
from neurosym.errors import CompileLimitError, IntractableError, UnsatisfiableError

_UNKNOWN, _INCOMPATIBLE, _TOO_LARGE = -2, -3, -4


def union(circuits: Sequence[Circuit], variables: Any = None, leaves: Sequence[Any] | None = None) -> Circuit:
    """A weighted sum. Its weights are each circuit's in turn, then one for each circuit.

    If the circuits' leaves differ, `leaves` maps each one's to those of `variables`.
    """
    variables = circuits[0].cardinalities if variables is None else variables
    one, parts, roots = int(variables.sum()), list[Any](), list[int]()
    nodes, weights = one + 1, 0
    for index, circuit in enumerate(circuits):
        own = np.arange(one) if leaves is None else leaves[index]
        numbers = np.concatenate([own, [one], nodes + np.arange(len(circuit.arities))])
        columns = np.where(circuit.columns < 0, NO_WEIGHT, circuit.columns + weights)
        parts.append((circuit.arities, numbers[circuit.left], numbers[circuit.right], columns))
        nodes, weights = nodes + len(circuit.arities), weights + circuit.num_weights
        roots.append(nodes - 1)
    parts.append(([len(roots)], roots, [one] * len(roots), weights + np.arange(len(roots))))
    arities, left, right, columns = map(np.concatenate, zip(*parts, strict=True))
    return Circuit(variables, np.append(0, arities.cumsum()), left, right, columns, deterministic=False)


def product(a: Circuit, b: Circuit, names: Sequence[str] | None = None, max_size: int = MAX_SIZE) -> Circuit:
    """The circuit of `a(x) * b(x)`. Its weights are those of `a`, then those of `b`."""
    if not np.array_equal(a.cardinalities, b.cardinalities):
        raise IntractableError(
            f"the circuits are not compatible: {a} and {b} differ in their variables or states"
        )
    both, one = union([a, b]), a.one
    # The constant 1 goes on the right.
    left = np.where(both.left == one, both.right, both.left)
    right = np.where(both.left == one, one, both.right)
    starts, columns = np.append(np.zeros(one + 1, int), both.starts), both.columns
    scopes = scope_hashes(both)
    mixes = np.zeros(len(scopes) + len(left), bool)
    mixes[one + 1 : len(scopes)] = np.logical_or.reduceat(right == one, starts[one + 1 : -1])

    wide = [array.astype(np.int64) for array in (starts, left, right, columns)]
    root, new_starts, edges = _multiply(
        wide[0], wide[1], wide[2], wide[3], scopes, mixes, one, a.num_nodes - 1, max_size
    )
    if root == _INCOMPATIBLE:
        first, second = (_describe(starts, left, right, a, edge, names) for edge in edges[0, :2])
        raise IntractableError(
            f"the circuits are not compatible: one splits variables as {first}, the other as {second}"
        )
    if root == _TOO_LARGE:
        raise CompileLimitError(f"the product of the circuits has over max_size={max_size:,} edges")
    if root == FALSE:
        raise UnsatisfiableError("the product is zero: the circuits have no state in common")
    deterministic, weights = a.deterministic and b.deterministic, a.num_weights + b.num_weights
    whole = Circuit(
        a.cardinalities, new_starts, edges[:, 0], edges[:, 1], edges[:, 2], deterministic, weights
    )
    return pruned(whole)


def _describe(
    starts: Any, left: Any, right: Any, circuit: Circuit, edge: int, names: Sequence[str] | None
) -> str:
    sides, one, variables = [], circuit.one, circuit.leaf_variables
    for top in (left[edge], right[edge]):
        nodes = [top]
        for node in nodes:
            nodes += [left[starts[node]], right[starts[node]]] if node > one else []
        words = [
            names[v] if names else str(v) for v in sorted(variables[node] for node in nodes if node < one)
        ]
        sides.append(
            "{" + ", ".join(words[:6]) + (f" and {len(words) - 6} more}}" if len(words) > 6 else "}")
        )
    return " | ".join(sides)


@jit
def _multiply(
    starts: Any,
    left: Any,
    right: Any,
    columns: Any,
    scopes: Hashes,
    mixes: Any,
    one: int,
    a_root: int,
    max_size: int,
) -> tuple[int, Any, Any]:
    """The root, starts and edges `(left, right, column)`; or a failure, and the edges at fault.

    It pairs items: nodes, or from `nodes` on, single edges without their weights. An item that `mixes` has
    an edge with one child, and is opened alone, so that only real splits are ever compared.
    """
    nodes, items = len(scopes), len(mixes)
    known = {one * items + one: one}
    new_starts, size = [0], 0
    edges: Any = np.empty((1024, 3), np.int32)
    root = a_root * items + nodes - 2  # The last node joins the two circuits.
    pending, terms = [root], [(0, 0, 0, 0)]
    while pending:
        key, depth = pending[-1], len(pending)
        if key in known:
            pending.pop()
            continue
        n, m = divmod(key, items)
        first_e, end_e = (starts[n], starts[n + 1]) if n < nodes else (n - nodes, n - nodes + 1)
        first_f, end_f = (starts[m], starts[m + 1]) if m < nodes else (m - nodes, m - nodes + 1)
        if mixes[n]:
            first_f, end_f = -1, 0
        elif mixes[m]:
            first_e, end_e = -1, 0
        terms.clear()
        for e in range(first_e, end_e):
            for f in range(first_f, end_f):
                if f < 0:
                    x, y = (left[e] if right[e] == one else nodes + e) * items + m, one * items + one
                elif e < 0:
                    x, y = n * items + (left[f] if right[f] == one else nodes + f), one * items + one
                elif scopes[left[e]] == scopes[left[f]]:
                    x, y = left[e] * items + left[f], right[e] * items + right[f]
                elif scopes[left[e]] == scopes[right[f]]:
                    x, y = left[e] * items + right[f], right[e] * items + left[f]
                else:
                    edges[0, 0], edges[0, 1] = e, f
                    return _INCOMPATIBLE, np.array(new_starts), edges
                p, q = _find(known, x, items, one), _find(known, y, items, one)
                if p == FALSE or q == FALSE:
                    continue
                if p == _UNKNOWN or q == _UNKNOWN:
                    pending.append(x if p == _UNKNOWN else y)
                else:
                    u = columns[e] if e >= 0 and n < nodes else NO_WEIGHT
                    terms.append((p, q, u, columns[f] if f >= 0 and m < nodes else NO_WEIGHT))
        if len(pending) > depth:
            continue
        if size + len(terms) > max_size:
            return _TOO_LARGE, np.array(new_starts), edges
        while size + 2 * len(terms) > len(edges):
            edges = np.concatenate((edges, np.empty_like(edges)))
        for index, (p, q, u, w) in enumerate(terms):
            if u >= 0 and w >= 0:  # An edge has one weight, so the second gets a node of its own.
                edges[size, 0], edges[size, 1], edges[size, 2] = p, one, w
                size += 1
                new_starts.append(size)
                terms[index] = (one + len(new_starts) - 1, q, u, NO_WEIGHT)
        for p, q, u, w in terms:
            edges[size, 0], edges[size, 1], edges[size, 2] = p, q, max(u, w)
            size += 1
        if terms:
            new_starts.append(size)
        known[key] = one + len(new_starts) - 1 if terms else FALSE
    return known[root], np.array(new_starts), edges[:size]


@jit
def _find(known: dict[int, int], key: int, items: int, one: int) -> int:
    n, m = divmod(key, items)
    if n <= one and m <= one:
        return n if n == m else FALSE
    if key in known:
        return known[key]
    return _UNKNOWN


def pruned(circuit: Circuit, kept_edges: Any = None) -> Circuit:
    """Only the edges that the root reaches through `kept_edges`, a mask that leaves each node an edge."""
    kept = np.ones(circuit.size, bool) if kept_edges is None else kept_edges.copy()
    used = np.arange(circuit.num_nodes) <= circuit.one
    parents = circuit.parents
    _mark_used(parents, circuit.left, circuit.right, kept, used)
    renumbered = np.cumsum(used, dtype=np.int32) - 1
    starts = np.cumsum(np.bincount(renumbered[parents[kept]] - circuit.one))
    left, right = renumbered[circuit.left[kept]], renumbered[circuit.right[kept]]
    return circuit.replace(starts=starts, left=left, right=right, columns=circuit.columns[kept])


@jit
def _mark_used(parents: Indices, left: Indices, right: Indices, kept: Any, used: Any) -> None:
    used[-1] = True
    for edge in range(len(kept) - 1, -1, -1):
        kept[edge] &= used[parents[edge]]
        if kept[edge]:
            used[left[edge]] = used[right[edge]] = True
