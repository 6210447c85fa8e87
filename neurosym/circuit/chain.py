"""Circuits that repeat one step along a sequence, so that they need no list of edges for each length."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from neurosym.circuit.builder import FALSE, Builder
from neurosym.circuit.circuit import NO_WEIGHT, AnyCircuit, Circuit, Indices, Mask, cardinalities_of, new_key
from neurosym.circuit.limits import MAX_SIZE
from neurosym.circuit.pruning import pruned
from neurosym.errors import CompileLimitError

Derived = TypeVar("Derived")


class Link:
    """One step. A node is an automaton's state with the label that led to it; node 0 is the start.

    The weights are the transitions `(labels, labels)`, then a score for each first and each last label.
    """

    def __init__(self, table: Indices, accepting: Mask) -> None:
        """`table`, `(states, labels)`, has each next state or -1."""
        self.table, self.accepting, self.num_labels = table, accepting, table.shape[1]
        count, labels = self.num_labels, np.arange(table.shape[1])
        moves = np.where(table < 0, -1, table * count + labels)
        arrivals, numbers, ways = np.unique(moves, return_inverse=True, return_counts=True)
        # Nodes with few ways in come last, so that a dense step can skip whole blocks.
        order = np.argsort(-ways, kind="stable")
        order = order[arrivals[order] >= 0]
        places = np.zeros(len(arrivals), int)
        places[order] = np.arange(1, len(order) + 1)
        numbers = places[numbers.reshape(table.shape)]
        states, last_labels = np.divmod(arrivals[order], count)
        states = np.append(0, states)
        if len(states) * count > MAX_SIZE:
            raise CompileLimitError(
                f"a step of this automaton has {len(states):,} pairs of a state and the label before it, "
                f"with {count:,} labels after each: over {MAX_SIZE:,} in all. Simplify the rules"
            )
        #: Each node's label. The start has none, and counts as label 0.
        self.labels = np.append(0, last_labels).astype(np.int32)
        #: `(nodes, labels)`: the next node or `FALSE`, and the weight on the way to it.
        self.successors = np.where(table < 0, FALSE, numbers)[states].astype(np.int32)
        self.columns = (np.append(count, last_labels)[:, None] * count + labels).astype(np.int32)
        self.may_end = accepting[states]
        self.end_columns = np.append(NO_WEIGHT, count * (count + 1) + last_labels).astype(np.int32)
        #: The same two with a last column for a skipped position, which leads a node to itself.
        self.moves = np.column_stack([self.successors, np.arange(len(states), dtype=np.int32)])
        self.move_columns = np.pad(self.columns, [(0, 0), (0, 1)], constant_values=NO_WEIGHT)
        self.num_nodes, self.num_weights = len(states), count * (count + 2)
        self.num_edges = int((self.successors != FALSE).sum())
        self.prepared: dict[Hashable, Any] = {}
        self.key = new_key(self)

    def moves_circuit(self) -> Circuit:
        """A step without weights, over three variables: the label or a skip, and the states before and after.

        Labels that lead to one state from the same others share their sum, so tagging needs few edges.
        """
        count, skip = len(self.table), self.num_labels
        label, before, after = range(3)
        builder = Builder([skip + 1, count, count])
        ways_in = [[(builder.leaf(label, skip), builder.leaf(before, state))] for state in range(count)]
        for number, targets in enumerate(self.table.T.tolist()):
            sources: dict[int, list[int]] = {}
            for source, target in enumerate(targets):
                if target >= 0:
                    sources.setdefault(target, []).append(source)
            for target, own in sources.items():
                ways_in[target].append((builder.leaf(label, number), builder.among(before, own)))
        arrivals = [(builder.node(ways), builder.leaf(after, state)) for state, ways in enumerate(ways_in)]
        return builder.build(builder.node(arrivals))


class ChainCircuit(AnyCircuit):
    """A variable for each position, whose states are the labels and, last, that the position is skipped.

    Making one is only arithmetic on the length, which is symbolic while torch traces.
    """

    def __init__(self, link: Link, length: int) -> None:
        self.link, self.key, self.num_weights = link, link.key, link.num_weights
        self.one = length * (link.num_labels + 1)
        self.size = length * (link.num_edges + link.num_nodes)
        self.boolean, self.deterministic, self.prepared = link.num_labels == 1, True, {}

    @property
    def num_variables(self) -> int:  # type: ignore[override]
        """Not stored, as `torch.compile` fails on a backward pass that refers to the length itself."""
        return self.one // (self.link.num_labels + 1)

    @cached_property
    def cardinalities(self) -> Indices:  # type: ignore[override]
        return cardinalities_of(np.full(self.num_variables, self.link.num_labels + 1))

    def check_size(self, limit: int = MAX_SIZE) -> None:
        """For passes that keep a number for each edge at each position."""
        if self.size > limit:
            raise CompileLimitError(
                f"this query visits {self.size // self.num_variables:,} moves at each of "
                f"{self.num_variables:,} positions, and its limit is {limit:,} in all. Shorten the sequences"
            )

    def latest(self, name: str, derive: Callable[["ChainCircuit"], Derived]) -> Derived:
        """What is derived from a length is kept for the latest one only, as lengths are many."""
        length, derived = self.link.prepared.get(name, (None, None))
        if length != self.num_variables:
            derived = derive(self)
            self.link.prepared[name] = self.num_variables, derived
        return derived

    def expanded(self) -> Circuit:
        """Only a product with another circuit needs it."""
        self.check_size()
        link, builder = self.link, Builder(self.cardinalities)
        ends = np.where(link.may_end, builder.one, FALSE)
        rest = builder.sums(ends[:, None], builder.one, link.end_columns[:, None])
        for position in reversed(range(self.num_variables)):
            leaves = builder.first_leaves[position] + np.arange(link.num_labels + 1)
            nodes = slice(None if position else 1)
            rest = builder.sums(leaves, np.append(rest, FALSE)[link.moves[nodes]], link.move_columns[nodes])
        return pruned(builder.whole(num_weights=self.num_weights))

    def to_arrays(self) -> dict[str, Any]:
        return {"table": self.link.table, "accepting": self.link.accepting, "length": self.num_variables}

    @classmethod
    def from_arrays(cls, arrays: Any) -> "ChainCircuit":
        return cls(Link(arrays["table"], arrays["accepting"]), int(arrays["length"]))

    def __repr__(self) -> str:
        return f"ChainCircuit(labels={self.link.num_labels}, length={self.num_variables})"
