"""The `.circuit` files of logistic and regression circuits."""

import json
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurosym.circuit import Circuit
from neurosym.errors import FormatError
from neurosym.files import PathLike, read_text, write_file
from neurosym.formats.psdd import NodeReader, placed_nodes
from neurosym.states import State

Numbers = NDArray[np.float64]
_Parameters = tuple[float, ...]  # of one edge. An array for each would take longer than parsing them.
_TITLES = ("logistic", "logisitic", "regression")  # The second is how the format's own writer spells it.


class LinearCircuit(NamedTuple):
    circuit: Circuit
    terms: Numbers  # (edges, outputs), with the bias on the root's edges
    is_regression: bool
    classes: list[State] | None  # Without them, as from other writers, each output has its own sigmoid.
    features: list[str] | None


def read_linear_circuit(path: PathLike, vtree_path: PathLike) -> LinearCircuit:
    """It is a regression circuit if the file, or a comment in it, has that title."""
    reader, node, bias, is_regression = NodeReader[_Parameters](path, vtree_path), None, None, False
    widths, listed = set[int](), dict[str, list[str]]()

    def parameters(words: list[str]) -> _Parameters:
        widths.add(len(words))
        values = tuple(map(float, words)) if len(widths) == 1 else ()
        if not values or not all(map(math.isfinite, values)):
            raise ValueError("every parameter needs one number for each output")
        return values

    for number, line in enumerate(read_text(path).split("\n"), 1):
        kind, *fields = line.replace("(", " ").replace(")", " ").split() or ["c"]
        is_regression |= line.lower().rsplit(maxsplit=2)[-2:] == ["regression", "circuit"]
        with reader.line(number):
            if line.startswith(("c classes [", "c features [")):
                listed[fields[0]] = json.loads(line.split(maxsplit=2)[2])
            elif kind in ("T", "F"):
                literal = int(fields[2]) * (1 if kind == "T" else -1)
                node = reader.terminal([(parameters(fields[3:]), literal)])
                reader.define(fields[0], node)
            elif kind == "D":
                elements = np.array(fields[3:], object).reshape(int(fields[2]), -1).tolist()
                node = reader.decision([(parameters(words), prime, sub) for prime, sub, *words in elements])
                reader.define(fields[0], node)
            elif kind == "B" and bias is None:
                bias = parameters(fields)
            elif kind[0] not in "cC" and kind.lower() not in _TITLES:
                raise ValueError("expected a T, F or D line, or one B line")
    circuit, weights = reader.finish(node, (0.0,) * max(widths, default=0))
    if bias is None:
        raise FormatError(f"{path}: the circuit must be followed by a B line")
    terms = np.array(weights)
    terms[circuit.root_edges] += bias
    classes: list[State] | None = [*listed["classes"]] if "classes" in listed else None
    return LinearCircuit(circuit, terms, is_regression, classes, listed.get("features"))


def write_linear_circuit(linear: LinearCircuit, path: PathLike, vtree_path: PathLike) -> None:
    """Class labels and the features' names go into comments."""
    circuit, lines = linear.circuit, list[str]()
    if circuit.num_variables < 2:
        raise ValueError("the format needs at least two variables")

    def numbers(values: Numbers) -> str:
        return " ".join(map(repr, values.tolist()))

    # The format has no sum without pairs, so a node over one variable is a line for each of its values.
    options: dict[int, list[int]] = {}
    for node, place, elements in placed_nodes(circuit, list(linear.terms), vtree_path):
        first = len(lines)
        if place < circuit.num_variables:
            for weight, leaf, _ in elements:
                lines.append(f"{'FT'[leaf % 2]} {len(lines)} {place} {place + 1} {numbers(weight)}")
        else:
            pairs = [
                f"({i} {j} {numbers(w)})" for w, a, b in elements for i in options[a] for j in options[b]
            ]
            lines.append(f"D {len(lines)} {place} {len(pairs)} {' '.join(pairs)}")
        options[node] = list(range(first, len(lines)))
    comments = ["c Regression Circuit"] if linear.is_regression else []
    comments += [f"c classes {json.dumps(linear.classes)}"] if linear.classes else []
    comments += [f"c features {json.dumps(linear.features)}"] if linear.features else []
    bias = numbers(np.zeros(linear.terms.shape[1]))
    write_file(path, "\n".join([*comments, "Logistic Circuit", *lines, f"B {bias}", ""]))
