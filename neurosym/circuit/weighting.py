"""Circuits with weights: on a circuit's own choices, on replicas of them, or on a hidden tree."""

import numpy as np

from neurosym.circuit.builder import Builder
from neurosym.circuit.circuit import NO_WEIGHT, Circuit
from neurosym.circuit.limits import Limits
from neurosym.circuit.vtree import Vtree

#: Group size and number of groups, for each stretch of columns.
Groups = tuple[tuple[int, int], ...]


def with_local_weights(circuit: Circuit) -> tuple[Circuit, Groups]:
    """A weight for each edge of each node that has a choice. Columns go by arity, node and edge."""
    arities = circuit.arities
    of_edge = arities.repeat(arities)
    choices = np.argsort(of_edge, kind="stable")[(arities == 1).sum() :]
    columns = np.full(circuit.size, NO_WEIGHT)
    columns[choices] = np.arange(len(choices))
    sizes, counts = np.unique(arities[arities > 1], return_counts=True)
    weighted = circuit.replace(columns=columns, num_weights=0)
    return weighted, tuple(zip(sizes.tolist(), counts.tolist(), strict=True))


def replicate(circuit: Circuit, copies: int) -> Circuit:
    """Copies of every node, where each choice of an edge is also a choice among its children's copies."""
    first, arities = circuit.one + 1, circuit.arities
    owners = circuit.parents - first
    fans_out = (arities[owners] > 1) & (np.maximum(circuit.left, circuit.right) >= first)
    widths = np.where(fans_out, copies, 1)
    Limits().check(int(widths.sum()) * copies)
    # One entry for each (copy of the parent, edge, copy of the children), sorted by the new parent.
    edges = np.tile(np.arange(circuit.size).repeat(widths), copies)
    own = np.arange(copies).repeat(widths.sum())
    chosen = np.tile(np.arange(widths.sum()) - (widths.cumsum() - widths).repeat(widths), copies)
    below = np.where(fans_out[edges], chosen, own)
    parents = owners[edges].astype(np.int64) * copies + own
    order = np.argsort(parents, kind="stable")
    left, right = (
        np.where(child < first, child, first + (child - first) * copies + below)[order]
        for child in (circuit.left[edges], circuit.right[edges])
    )
    roots = first + (len(arities) - 1) * copies + np.arange(copies)
    starts = np.cumsum([0, *np.bincount(parents), copies])
    left, right = np.append(left, roots), np.append(right, np.full(copies, circuit.one))
    columns = np.append(circuit.columns[edges][order], np.full(copies, NO_WEIGHT))
    return circuit.replace(starts=starts, left=left, right=right, columns=columns, deterministic=False)


def latent_tree(vtree: Vtree, latents: int) -> Circuit:
    """A hidden variable at each inner node of the vtree, which depends on its parent's."""
    builder = Builder(vtree.num_variables)
    states = [[builder.free(v, shared=False) for _ in range(latents)] for v in range(vtree.num_variables)]
    for left, right in vtree.splits:
        pairs = list(zip(states[left], states[right], strict=True))
        states.append([builder.node(pairs, shared=False) for _ in range(latents)])
    return builder.build(states[-1][0], deterministic=latents == 1)
