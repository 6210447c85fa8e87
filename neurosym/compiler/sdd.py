"""Vtree and SDD files, as PySDD writes them."""

import random
from collections.abc import Iterator
from typing import Any

from neurosym.circuit import FALSE, Builder, Circuit, Limits, Vtree
from neurosym.circuit.limits import MAX_VARIABLES
from neurosym.errors import FormatError
from neurosym.files import PathLike, read_text

_PRIME = 2**61 - 1


def records(path: PathLike, header: str) -> Iterator[tuple[int, str, list[str]]]:
    """Line number, kind and fields of each line, without comments and the header."""
    for number, line in enumerate(read_text(path, "replace").split("\n"), 1):
        kind, *fields = line.split() or ["c"]
        if kind[0] not in "cC" and kind.lower() != header:
            yield number, kind.upper(), fields


def read_vtree(path: PathLike) -> tuple[Vtree, dict[int, int]]:
    """The vtree, and the node that each of the file's ids stands for."""
    lines = list(records(path, "vtree"))
    vtree, nodes, unused = Vtree(sum(kind == "L" for _, kind, _ in lines)), dict[int, int](), set[int]()
    if not 0 < vtree.num_variables <= MAX_VARIABLES:
        raise FormatError.at(path, 1, f"a vtree has between 1 and {MAX_VARIABLES:,} 'L id variable' lines")
    missing = set(range(vtree.num_variables))
    for number, kind, fields in lines:
        try:
            record: Any = kind, *map(int, fields)
            match record:
                case "L", name, variable if name not in nodes:
                    missing.remove(variable - 1)
                    nodes[name] = variable - 1
                case "I", name, left, right if name not in nodes:
                    unused.remove(nodes[left])
                    unused.remove(nodes[right])
                    nodes[name] = vtree.join(nodes[left], nodes[right])
                case _:
                    raise ValueError
        except ValueError:
            raise FormatError.at(path, number, "expected 'L id variable' or 'I id left right'") from None
        except KeyError:
            raise FormatError.at(path, number, "a variable or child is unknown, or used twice") from None
        unused.add(nodes[name])
    if len(unused) > 1:
        raise FormatError.at(path, lines[-1][0], "the file ends before the nodes join into one tree")
    return vtree, nodes


def format_vtree(vtree: Vtree) -> str:
    leaves = [f"L {variable} {variable + 1}\n" for variable in range(vtree.num_variables)]
    inner = [f"I {node} {a} {b}\n" for node, (a, b) in enumerate(vtree.splits, vtree.num_variables)]
    return "".join([f"vtree {vtree.root + 1}\n", *leaves, *inner])


class Smoother:
    """Extends nodes to larger scopes along a vtree. Variables past the builder's are left out."""

    def __init__(self, builder: Builder, vtree: Vtree) -> None:
        self.builder, self.vtree, self.parents = builder, vtree, vtree.parents()
        kept = builder.num_variables
        self.anything = [builder.free(v) if v < kept else builder.one for v in range(vtree.num_variables)]
        for left, right in vtree.splits:
            self.anything.append(builder.both(self.anything[left], self.anything[right]))
        self._known: dict[tuple[int, int], int] = {}

    def extend(self, node: int, scope: int, target: int) -> int:
        """`node`, over the vtree node `scope`, with the other variables of `target` left free."""
        while scope != target:
            parent = self.parents[scope]
            if parent < 0:
                raise ValueError("a child lies outside its side of the vtree")
            if (node, parent) not in self._known:
                left, right = self.vtree.children(parent)
                pair = (node, self.anything[right]) if scope == left else (self.anything[left], node)
                self._known[node, parent] = self.builder.both(*pair)
            node, scope = self._known[node, parent], parent
        return node


def read_sdd(sdd_path: PathLike, vtree_path: PathLike, limits: Limits, kept: int | None = None) -> Circuit:
    """The smooth circuit of an SDD that mentions only its first `kept` variables."""
    vtree, places = read_vtree(vtree_path)
    builder = Builder(kept or vtree.num_variables, limits)
    smoother = Smoother(builder, vtree)
    # A node's probability at a random point of a prime field: primes partition only if theirs add up to 1.
    point = random.Random(0).choices(range(2**53), k=vtree.num_variables)
    nodes: dict[int, tuple[int, int, int]] = {}  # circuit node, vtree node (-1 for constants), probability
    name: Any = None
    declared = 0

    def over(name: int, target: int) -> int:
        node, scope, _ = nodes[name]
        if scope < 0:
            return FALSE if node == FALSE else smoother.anything[target]
        return smoother.extend(node, scope, target)

    for number, kind, fields in records(sdd_path, ""):
        try:
            record: Any = kind, *map(int, fields)
            match record:
                case "SDD", count:
                    declared = count
                case "T" | "F", name:
                    nodes[name] = (builder.one, -1, 1) if kind == "T" else (FALSE, -1, 0)
                case "L", name, _, literal if 0 < abs(literal) <= builder.num_variables:
                    variable, chance = abs(literal) - 1, point[abs(literal) - 1]
                    nodes[name] = (
                        builder.leaf(variable, literal > 0),
                        variable,
                        chance if literal > 0 else 1 - chance,
                    )
                case "D", name, place, count, *pairs if len(pairs) == 2 * count and places[place] >= len(
                    point
                ):
                    left, right = vtree.children(places[place])
                    elements = list(zip(pairs[::2], pairs[1::2], strict=True))
                    if sum([nodes[prime][2] for prime, _ in elements]) % _PRIME != 1:
                        raise ValueError(
                            "the primes of a decision must exclude each other and cover all cases"
                        )
                    node = builder.node(
                        (over(p, left), over(s, right)) for p, s in elements if nodes[s][0] != FALSE
                    )
                    nodes[name] = (
                        node,
                        places[place],
                        sum(nodes[p][2] * nodes[s][2] for p, s in elements) % _PRIME,
                    )
                case _:
                    raise ValueError(f"not an SDD node over the vtree in {vtree_path}")
        except ValueError as error:
            raise FormatError.at(sdd_path, number, str(error)) from None
        except KeyError as error:
            raise FormatError.at(sdd_path, number, f"node or vtree node {error} is not defined") from None
    if name is None or len(nodes) != declared:
        raise FormatError.at(
            sdd_path, 1, f"the 'sdd' header declares {declared} nodes, but {len(nodes)} follow"
        )
    return builder.build(over(name, vtree.root))
