"""A quick proof of determinism, from the values that the nodes of a Boolean circuit force."""

from collections import defaultdict
from functools import reduce
from itertools import islice
from operator import and_

from neurosym.circuit.circuit import Circuit

#: The variables that must be on, and those that must be off, for a non-zero value. Each is a bit.
Forced = tuple[int, int]
_MOST_VARIABLES = 4096  # Past that, each node's bits would take over a kilobyte.


def edges_force_apart(circuit: Circuit) -> bool:
    """Whether each node's edges are the branches of a decision tree. If not, they may still be disjoint."""
    if not circuit.boolean or circuit.num_variables > _MOST_VARIABLES:
        return False
    bits = [1 << variable for variable in range(circuit.num_variables)]
    ons = [*(mask for bit in bits for mask in (0, bit)), 0]  # by node: the leaves, then the constant
    offs = [*(mask for bit in bits for mask in (bit, 0)), 0]
    pairs = zip(circuit.left.data, circuit.right.data, strict=True)
    for arity in circuit.arities.data:
        edges = [(ons[a] | ons[b], offs[a] | offs[b]) for a, b in islice(pairs, arity)]
        if arity > 1 and not _are_branches(edges):
            return False
        on, off = edges[0]
        for other_on, other_off in edges[1:]:
            on, off = on & other_on, off & other_off
        ons.append(on)
        offs.append(off)
    return True


def _are_branches(edges: list[Forced]) -> bool:
    """Group the edges by the variables that all of them force, until each is alone."""
    pending = [edges]
    while pending:
        group = pending.pop()
        decided = reduce(and_, [on | off for on, off in group])
        branches: dict[int, list[Forced]] = defaultdict(list)
        for on, off in group:
            branches[on & decided].append((on, off))
        if len(branches) == 1:
            return False
        pending += [branch for branch in branches.values() if len(branch) > 1]
    return True
