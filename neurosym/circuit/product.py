"""The product of two compatible circuits (Vergari et al., 2021), in time O(|a| |b|)."""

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


def product(a: Circuit, b: Circuit, names: Sequence[str] | None = None, max_size: int = MAX_SIZE) -> Circuit:
    """The circuit of `a(x) * b(x)`. Its weights are those of `a`, then those of `b`."""
    if a.num_variables != b.num_variables:
        raise IntractableError(
            f"the circuits are not compatible: {a.num_variables} and {b.num_variables} variables"
        )
    one, shift = a.one, len(a.starts) - 1
    # Both circuits go into one set of arrays, with the constant 1 always on the right.
    left, right = (np.append(x, y + shift * (y > one)) for x, y in ((a.left, b.left), (a.right, b.right)))
    left, right = np.where(left == one, right, left), np.where(left == one, left, right)
    starts = np.concatenate([np.zeros(one + 1, int), a.starts, b.starts[1:] + a.size])
    columns = np.append(a.columns, np.where(b.columns < 0, NO_WEIGHT, b.columns + a.num_weights))
    scopes = np.append(scope_hashes(a), scope_hashes(b)[one + 1 :])
    mixes = np.zeros(len(scopes) + len(left), bool)
    mixes[one + 1 : len(scopes)] = np.logical_or.reduceat(right == one, starts[one + 1 : -1])

    arrays = [array.astype(np.int64) for array in (starts, left, right, columns)]
    root, new_starts, edges = _multiply(*arrays, scopes, mixes, one, a.num_nodes - 1, max_size)
    if root == _INCOMPATIBLE:
        first, second = (_describe(starts, left, right, one, edge, names) for edge in edges[0, :2])
        raise IntractableError(
            f"the circuits are not compatible: one splits variables as {first}, the other as {second}"
        )
    if root == _TOO_LARGE:
        raise CompileLimitError(f"the product of the circuits has over max_size={max_size:,} edges")
    if root == FALSE:
        raise UnsatisfiableError("the product is zero: the circuits have no state in common")
    whole = Circuit(
        a.num_variables,
        new_starts,
        *edges.T,
        a.deterministic and b.deterministic,
        a.num_weights + b.num_weights,
    )
    return pruned(whole)


def _describe(starts: Any, left: Any, right: Any, one: int, edge: int, names: Sequence[str] | None) -> str:
    sides = []
    for top in (left[edge], right[edge]):
        nodes = [top]
        for node in nodes:
            nodes += [left[starts[node]], right[starts[node]]] if node > one else []
        words = [names[v] if names else str(v) for v in sorted(node // 2 for node in nodes if node < one)]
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
    for leaf in range(one):
        known[leaf * items + leaf], known[leaf * items + (leaf ^ 1)] = leaf, FALSE
    new_starts, edges, size = [0], np.empty((1024, 3), np.int32), 0
    pending, terms = [a_root * items + nodes - 1], [(0, 0, 0, 0)]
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
                p = known[x] if x in known else _UNKNOWN  # noqa: SIM401 (numba makes `get` optional)
                q = known[y] if y in known else _UNKNOWN  # noqa: SIM401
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
    return known[a_root * items + nodes - 1], np.array(new_starts), edges[:size]


def pruned(circuit: Circuit, kept_edges: Any = None) -> Circuit:
    """Only the edges that the root reaches through `kept_edges`, a mask that leaves each node an edge."""
    kept = np.ones(circuit.size, bool) if kept_edges is None else kept_edges.copy()
    used = np.arange(circuit.num_nodes) <= circuit.one
    parents = circuit.parents
    _mark_used(parents, circuit.left, circuit.right, kept, used)
    renumbered = np.cumsum(used, dtype=np.int32) - 1
    starts = np.cumsum(np.bincount(renumbered[parents[kept]] - circuit.one))
    left, right = renumbered[circuit.left[kept]], renumbered[circuit.right[kept]]
    return Circuit.from_arrays(
        {
            **circuit.to_arrays(),
            "starts": starts,
            "left": left,
            "right": right,
            "columns": circuit.columns[kept],
        }
    )


@jit
def _mark_used(parents: Indices, left: Indices, right: Indices, kept: Any, used: Any) -> None:
    used[-1] = True
    for edge in range(len(kept) - 1, -1, -1):
        kept[edge] &= used[parents[edge]]
        if kept[edge]:
            used[left[edge]] = used[right[edge]] = True
