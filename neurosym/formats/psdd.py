"""The `.psdd` files of LearnPSDD, and what they share with the files of logistic circuits."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from neurosym.circuit import NO_WEIGHT, Builder, Circuit, Vtree
from neurosym.circuit.structure import properties
from neurosym.errors import FormatError, IntractableError
from neurosym.files import PathLike, write_file
from neurosym.formats.vtrees import format_vtree, read_vtree, records

W = TypeVar("W")
_ROUNDING = 1e-3  # how far from 1 a node's written probabilities may add up
_NO_SCOPE = -1


class Element(NamedTuple, Generic[W]):
    """A weighted pair of nodes. A single node has the constant 1 as its sub."""

    weight: W
    prime: int
    sub: int


class NodeReader(Generic[W]):
    """Builds a file's nodes, and checks them against its vtree."""

    def __init__(self, path: PathLike, vtree_path: PathLike) -> None:
        vtree = read_vtree(vtree_path)[0]
        self.path, self.builder, self.nodes = path, Builder(vtree.num_variables), dict[str, int]()
        # A node's scope is the vtree node over its variables.
        self._splits = {frozenset(pair): node for node, pair in enumerate(vtree.splits, vtree.num_variables)}
        self._scopes = [*(leaf // 2 for leaf in range(self.builder.one)), _NO_SCOPE]
        self._all_variables = vtree.root
        # The builder gets all edges in one call, since a call costs more than reading a line.
        self._parents, self._primes, self._subs = list[int](), list[int](), list[int]()
        self._weights = list[W]()

    def define(self, name: str, node: int) -> None:
        if name in self.nodes:
            raise ValueError(f"node {name} is defined twice")
        self.nodes[name] = node

    @contextmanager
    def line(self, number: int) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise FormatError.at(self.path, number, f"node {error} is not defined") from None
        except (ValueError, IndexError, OverflowError) as error:
            raise FormatError.at(self.path, number, f"malformed line ({error})") from None

    def literal(self, literal: int) -> int:
        if not 0 < abs(literal) <= self.builder.num_variables:
            raise ValueError(f"variable {abs(literal)} is not in the vtree")
        return self.builder.leaf(abs(literal) - 1, literal > 0)

    def terminal(self, literals: Sequence[tuple[W, int]]) -> int:
        elements = [(weight, self.literal(x), self.builder.one) for weight, x in literals]
        _, first_leaf, _ = elements[0]
        return self._sum(elements, self._scopes[first_leaf])

    def decision(self, elements: Sequence[tuple[W, str, str]]) -> int:
        """Published files number their vtrees in more than one way, so only the variables are compared."""
        found = [(weight, self.nodes[prime], self.nodes[sub]) for weight, prime, sub in elements]
        sides = {frozenset([self._scopes[prime], self._scopes[sub]]) for _, prime, sub in found}
        if len(sides) != 1 or not sides <= self._splits.keys():
            raise ValueError("its elements do not follow the vtree")
        return self._sum(found, self._splits[sides.pop()])

    def _sum(self, elements: list[tuple[W, int, int]], scope: int) -> int:
        node = len(self._scopes)
        self._scopes.append(scope)
        for weight, prime, sub in elements:
            self._parents.append(node)
            self._primes.append(prime)
            self._subs.append(sub)
            self._weights.append(weight)
        return node

    def finish(self, root: int | None, neutral: W) -> tuple[Circuit, list[W]]:
        """The circuit, and each edge's weight."""
        if root is None or self._scopes[root] != self._all_variables:
            count = self.builder.num_variables
            raise FormatError(f"{self.path}: the last node does not cover all {count} variables")
        if self._parents:  # A file may be one literal.
            self.builder.edges(self._parents, self._primes, self._subs, range(len(self._weights)))
        circuit = self.builder.build(root, deterministic=False)
        columns = circuit.columns.tolist()
        weights = [neutral if column == NO_WEIGHT else self._weights[column] for column in columns]
        return circuit.replace(columns=None, num_weights=0), weights


def read_psdd(path: PathLike, vtree_path: PathLike) -> tuple[Circuit, list[float]]:
    """The circuit, and each edge's probability."""
    reader, node = NodeReader[float](path, vtree_path), None
    for number, kind, fields in records(path, "psdd"):
        with reader.line(number):
            if kind == "L":
                node, weights = reader.literal(int(fields[-1])), [1.0]
            elif kind == "T":  # It has the log-probability of true, or those of false and true.
                variable, on = int(fields[2]), math.exp(float(fields[-1]))
                weights = [math.exp(float(fields[3])) if len(fields) == 5 else max(1 - on, 0), on]
                node = reader.terminal(list(zip(weights, [-variable, variable], strict=True)))
            elif kind == "D" and len(fields) == 3 + 3 * int(fields[2]):
                weights = [math.exp(float(word)) for word in fields[5::3]]
                node = reader.decision(list(zip(weights, fields[3::3], fields[4::3], strict=True)))
            else:
                raise ValueError("expected an L, T or D line, with as many elements as it declares")
            if not abs(sum(weights) - 1) < _ROUNDING:
                raise ValueError("its probabilities do not add up to 1")
            reader.define(fields[0], node)
    return reader.finish(node, 1.0)


def placed_nodes(
    circuit: Circuit, weights: Sequence[W], vtree_path: PathLike
) -> Iterator[tuple[int, int, list[Element[W]]]]:
    """Write the circuit's vtree. Yields each inner node, its vtree node, and its edges, primes first."""
    if not (circuit.boolean and properties(circuit)["structured"]):
        raise IntractableError("this format needs a structured circuit over Boolean variables")
    vtree = Vtree.of(circuit)
    write_file(vtree_path, format_vtree(vtree))
    parents, places = vtree.parents(), [*circuit.leaf_variables.tolist(), -1]
    edge_weights = iter(weights)
    for node in range(circuit.one + 1, circuit.num_nodes):
        elements = []
        for a, b in circuit.pairs(node):
            is_single = circuit.one in (a, b)
            place = max(places[a], places[b]) if is_single else parents[places[a]]
            a_is_prime = b == circuit.one if is_single else places[a] == vtree.children(place)[0]
            elements.append(Element(next(edge_weights), *((a, b) if a_is_prime else (b, a))))
        places.append(place)
        yield node, place, elements


def write_psdd(circuit: Circuit, weights: Sequence[float], path: PathLike, vtree_path: PathLike) -> None:
    """From each edge's probability."""

    def literal_line(number: int, leaf: int) -> str:
        variable, is_on = divmod(leaf, 2)
        return f"L {number} {variable} {variable + 1 if is_on else -variable - 1}"

    # A node's line has the node's number, less one for the constant.
    lines = [literal_line(leaf, leaf) for leaf in range(circuit.one)]
    merged: dict[int, list[Element[float]]] = {}  # A decision lists pairs, so sums of sums are merged.
    for node, place, elements in placed_nodes(circuit, weights, vtree_path):
        merged[node] = terms = [
            inner._replace(weight=weight * inner.weight)
            for weight, a, b in elements
            for inner in (merged[a] if b == circuit.one and a in merged else [Element(1.0, a, b)])
        ]
        if place >= circuit.num_variables:
            words = (f"{a - (a in merged)} {b - (b in merged)} {math.log(w)!r}" for w, a, b in terms)
            lines.append(f"D {len(lines)} {place} {len(terms)} {' '.join(words)}")
        elif len(terms) == 1:
            lines.append(literal_line(len(lines), terms[0].prime))
        else:
            on = next(weight for weight, leaf, _ in terms if leaf % 2)
            lines.append(f"T {len(lines)} {place} {place + 1} {math.log(on)!r}")
    write_file(path, "\n".join([f"psdd {len(lines)}", *lines, ""]))
