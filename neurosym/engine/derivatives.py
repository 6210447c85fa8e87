"""The derivatives of a schedule's root are sums of products too, so they can be more of its nodes."""

import numpy as np

from neurosym.circuit.circuit import Indices
from neurosym.engine.backend import Want
from neurosym.engine.schedule import Schedule


def with_derivatives(schedule: Schedule, edges: Indices, want: Want) -> tuple[Indices, Indices]:
    """The edges and starts of the nodes, followed by their derivatives from the root's to the first leaf's.

    By the product rule, an edge gives each of its factors a copy of itself, in which the derivative of its
    parent replaces that factor.
    """
    one, count = schedule.one, schedule.num_nodes
    is_wanted = np.repeat(
        [want.leaves, want.weights, False, True],
        [schedule.num_leaves, schedule.num_weights, 1, count - one - 1],
    )
    used, sides = np.nonzero(is_wanted[edges])
    from_root = count - 1 - edges[used, sides]
    parents = np.arange(one + 1, count, dtype=np.int32).repeat(np.diff(schedule.starts))
    turned = edges[used]
    turned[np.arange(len(used)), sides] = 2 * count - 1 - parents[used]

    of_root = np.full_like(edges[:1], one)
    arities = np.bincount(np.append(0, from_root), minlength=count)
    all_edges = np.concatenate([edges, of_root, turned[np.argsort(from_root, kind="stable")]])
    return all_edges, np.append(schedule.starts, len(edges) + arities.cumsum())
