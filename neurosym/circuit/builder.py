"""Building a circuit node by node."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from neurosym.circuit.circuit import Circuit, cardinalities_of, first_leaves
from neurosym.circuit.limits import Limits
from neurosym.errors import UnsatisfiableError

FALSE = -1
Edge = tuple[int, int]
T = TypeVar("T")


def balanced(items: Sequence[T], join: Callable[[T, T], T]) -> T:
    """Reduce in pairs, keeping the order, so that the result is shallow."""
    while len(items) > 1:
        pairs = [join(a, b) for a, b in zip(items[::2], items[1::2], strict=False)]
        items = [*pairs, *items[2 * len(pairs) :]]
    return items[0]


class Builder:
    """Hands out node numbers. Equal nodes are shared, and `FALSE` children are dropped.

    The caller keeps the circuit smooth and decomposable.
    """

    def __init__(self, variables: Any, limits: Limits | None = None) -> None:
        """`variables` is a number of Boolean variables, or each variable's number of states."""
        self._cardinalities = cardinalities_of(variables)
        self.num_variables, self.one = len(self._cardinalities), int(self._cardinalities.sum())
        self._first_leaves = first_leaves(self._cardinalities).tolist()
        self._limits = limits or Limits()
        self._nodes: list[tuple[Edge, ...]] = []
        self._known: dict[tuple[Edge, ...], int] = {}
        self._size = 0

    def leaf(self, variable: int, state: int) -> int:
        return self._first_leaves[variable] + state

    def free(self, variable: int, shared: bool = True) -> int:
        """Either value of a Boolean variable."""
        return self.either([self.leaf(variable, 0), self.leaf(variable, 1)], shared)

    def node(self, edges: Iterable[Edge], shared: bool = True) -> int:
        """The sum of the products of these pairs. A node that is to have its own weights is not `shared`."""
        kept = tuple([edge for edge in edges if FALSE not in edge])
        if not kept:
            return FALSE
        if len(kept) == 1 and self.one in kept[0]:
            return sum(kept[0]) - self.one
        fresh = self.one + 1 + len(self._nodes)
        node = self._known.setdefault(kept, fresh) if shared else fresh
        if node == fresh:
            self._nodes.append(kept)
            self._size += len(kept)
            self._limits.check(self._size)
        return node

    def either(self, nodes: Iterable[int], shared: bool = True) -> int:
        return self.node([(node, self.one) for node in nodes], shared)

    def both(self, a: int, b: int) -> int:
        return self.node([(a, b)])

    def product(self, nodes: Sequence[int]) -> int:
        return balanced(nodes, self.both) if nodes else self.one

    def build(self, root: int, deterministic: bool = True) -> Circuit:
        """The circuit of the nodes under `root`."""
        if root == FALSE:
            raise UnsatisfiableError("the constraint has no solution")
        first = self.one + 1
        if root < first:
            return Circuit(self._cardinalities, [0, 1], [root], [self.one])
        used = bytearray(b"\1" * first + bytes(root - first) + b"\1")
        kept = []
        for node in range(root, self.one, -1):
            if used[node]:
                kept.append(self._nodes[node - first])
                for a, b in kept[-1]:
                    used[a] = used[b] = 1
        kept.reverse()
        renumbered = np.cumsum(np.frombuffer(used, np.uint8), dtype=np.int32) - 1
        children = renumbered[np.fromiter(chain.from_iterable(chain.from_iterable(kept)), np.int32)]
        starts = np.cumsum([0, *map(len, kept)])
        return Circuit(self._cardinalities, starts, children[::2], children[1::2], None, deterministic)
