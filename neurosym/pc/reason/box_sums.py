"""A sum of values over boxes of a model's states: its mean under the model, and its circuit."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from neurosym import engine
from neurosym.circuit import Builder, Circuit
from neurosym.circuit.circuit import first_leaves
from neurosym.logic.constraint import NamedCircuit, vtree_of
from neurosym.pc.learn.statistics import Array
from neurosym.pc.reason.algebra import Function
from neurosym.pc.reason.boxes import Term
from neurosym.pc.reason.pipelines import Feature

#: A variable, and the states that it may not have.
Condition = tuple[int, frozenset[int]]
_NUMBERS_AT_ONCE = 1 << 20


class BoxSum:
    """Each box is a set of conditions on different variables, and adds its `values` `(boxes, outputs)`."""

    def __init__(self, terms: Sequence[Term], features: Sequence[Feature], like: NamedCircuit) -> None:
        self._like, sizes = like, like.circuit.cardinalities
        merged = _merged(terms, features, sizes.tolist())
        self.values = np.array(list(merged.values()))
        numbers = dict[Condition, int]()
        self._boxes = [[numbers.setdefault(each, len(numbers)) for each in box] for box in merged]
        self._conditions = list(numbers)
        self._variables = [variable for variable, _ in numbers]
        firsts = first_leaves(sizes).tolist()
        barred = [[firsts[v] + state for state in states] for v, states in numbers]
        allowed = [[firsts[v] + s for s in range(sizes[v]) if s not in states] for v, states in numbers]
        self._asks = _incidence(self._boxes, len(numbers))  # (boxes, conditions)
        self._bars, self._allows = (_incidence(leaves, like.circuit.one) for leaves in (barred, allowed))

    def means(self, mass: Function, evidence: Tensor) -> Tensor:
        """`(rows, outputs)`, under `mass` given each row."""
        pieces = evidence.split(max(_NUMBERS_AT_ONCE // len(self.values), 1))
        return torch.from_numpy(np.concatenate([self._chances(mass, own).T @ self.values for own in pieces]))

    def _chances(self, mass: Function, evidence: Tensor) -> Array:
        """The probability of each box given each row, `(boxes, rows)`.

        Known values settle most boxes, and marginals those with one unknown variable. Each of the others
        takes a pass over the model, which is less work than a product of the two circuits.
        """
        log_totals, marginals, _ = engine.flows(mass.circuit, mass.factors(0, evidence))
        with np.errstate(divide="ignore"):
            logs = self._asks @ np.log(self._allows @ marginals.numpy().T)
        is_unknown = evidence.isnan().numpy().T[self._variables]
        boxes, rows = np.nonzero((self._asks @ is_unknown > 1) & (logs > -np.inf))
        # Boxes that ask the same of a row's unknown variables share a pass. Sums of random bits tell which.
        marks = np.random.PCG64(0).random_raw(is_unknown.shape) * is_unknown
        hashes = (self._asks.astype(np.uint64) @ marks)[boxes, rows]
        _, firsts, copies = np.unique(hashes, return_index=True, return_inverse=True)
        log_values = self._log_values(mass, evidence, boxes[firsts], rows[firsts])
        logs[boxes, rows] = log_values[copies] - log_totals.numpy()[rows]
        return np.exp(logs)

    def _log_values(self, mass: Function, evidence: Tensor, boxes: Array, rows: Array) -> Array:
        """The log of the mass in each of these boxes that agrees with its row of the evidence."""
        logs, step = np.empty(len(boxes)), max(_NUMBERS_AT_ONCE // mass.circuit.one, 1)
        for piece in (slice(first, first + step) for first in range(0, len(boxes), step)):
            leaves = (self._asks[boxes[piece]] @ self._bars * -np.inf).toarray()
            factors = mass.factors(0, evidence[rows[piece]])._replace(leaves=torch.from_numpy(leaves))
            logs[piece] = engine.log_value(mass.circuit, factors).numpy()
        return logs

    @cached_property
    def circuit(self) -> Circuit:
        """The boxes laid along the model's vtree. Weight `b` is that of box `b`."""
        builder, vtree = Builder(self._like.circuit.cardinalities), vtree_of(self._like)
        parents, anything = vtree.parents(), [builder.free(v) for v in range(builder.num_variables)]
        for left, right in vtree.splits:
            anything.append(builder.both(anything[left], anything[right]))
        tests = [
            builder.among(v, (state for state in range(builder.cardinalities[v]) if state not in barred))
            for v, barred in self._conditions
        ]
        roots = []
        for box in self._boxes:
            nodes = {self._variables[condition]: tests[condition] for condition in box}
            while nodes and vtree.root not in nodes:
                above = min(parents[place] for place in nodes)
                children = [nodes.pop(child, anything[child]) for child in vtree.children(above)]
                nodes[above] = builder.both(*children)
            roots.append(nodes.get(vtree.root, anything[-1]))
        return builder.build(
            int(builder.sums(roots, builder.one, np.arange(len(roots)))), deterministic=False
        )


def _merged(
    terms: Sequence[Term], features: Sequence[Feature], sizes: list[int]
) -> dict[frozenset[Condition], Array]:
    """The terms that some state is in, with those over the same states added up."""

    @cache
    def outside(feature: int, low: float, high: float) -> Condition:
        variable, values = features[feature]
        return variable, frozenset(np.flatnonzero((values <= low) | (high < values)).tolist())

    merged = dict[frozenset[Condition], Array]()
    for box, values in terms:
        barred = dict[int, frozenset[int]]()
        for feature, (low, high) in box.items():
            variable, states = outside(feature, low, high)
            if states:
                barred[variable] = barred[variable] | states if variable in barred else states
        if all(len(states) < sizes[variable] for variable, states in barred.items()):
            key = frozenset(barred.items())
            merged[key] = merged[key] + values if key in merged else values
    return merged


def _incidence(rows: list[list[int]], width: int) -> sparse.csr_array:
    """The matrix with ones in these columns of each row."""
    columns = np.array([column for row in rows for column in row], int)
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(rows), width))
