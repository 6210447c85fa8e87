"""A sum of values over boxes of a model's states: its mean under the model, and its circuit."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from neurosym import engine
from neurosym.circuit import Builder, Circuit
from neurosym.circuit.circuit import Mask, first_leaves
from neurosym.circuit.structure import is_structured
from neurosym.logic.constraint import NamedCircuit, vtree_of
from neurosym.pc.learn.statistics import Array
from neurosym.pc.reason.algebra import Function
from neurosym.pc.reason.boxes import Term
from neurosym.pc.reason.pipelines import Feature

#: A variable, and the states that it may not have.
Condition = tuple[int, frozenset[int]]
_NUMBERS_AT_ONCE = 1 << 20
# What a product with the model costs, as measured in passes over the model for each box:
_PRODUCT_BUILDING = 75
_PRODUCT_SHARE = 0.15  # for each row and output
_LARGEST_PRODUCT = 10_000_000  # edges
_SAMPLED_ROWS = 16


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

    def repays_product(self, mass: Function, evidence: Tensor) -> bool:
        """Whether so many rows leave so many boxes open that a product with `circuit` beats `means`."""
        rows, (boxes, outputs) = len(evidence), self.values.shape
        if rows < _PRODUCT_BUILDING or _PRODUCT_SHARE * boxes * mass.circuit.size > _LARGEST_PRODUCT:
            return False
        open_share = self._settled(mass, evidence[:: -(-rows // _SAMPLED_ROWS)])[1].mean()
        is_cheaper = _PRODUCT_BUILDING + _PRODUCT_SHARE * outputs * rows < open_share * rows
        return is_cheaper and is_structured(mass.circuit)

    def means(self, mass: Function, evidence: Tensor) -> Tensor:
        """`(rows, outputs)`, under `mass` given each row. A box left open takes a pass over `mass`."""
        pieces = evidence.split(max(_NUMBERS_AT_ONCE // len(self.values), 1))
        return torch.from_numpy(np.concatenate([self._chances(mass, own).T @ self.values for own in pieces]))

    def _settled(self, mass: Function, evidence: Tensor) -> tuple[Array, Mask]:
        """Each box's log-probability by the marginals, `(boxes, rows)`, and where that leaves it open.

        Marginals are enough if a box is impossible, or has at most one unknown variable.
        """
        marginals = engine.flows(mass.circuit, mass.factors(0, evidence)).leaves.numpy()
        with np.errstate(divide="ignore"):
            logs = self._asks @ np.log(self._allows @ marginals.T)
        return logs, (self._asks @ self._is_unknown(evidence) > 1) & (logs > -np.inf)

    def _is_unknown(self, evidence: Tensor) -> Mask:
        """For each condition's variable, `(conditions, rows)`."""
        return evidence.isnan().numpy().T[self._variables]

    def _chances(self, mass: Function, evidence: Tensor) -> Array:
        """The probability of each box given each row, `(boxes, rows)`."""
        (logs, is_open), is_unknown = self._settled(mass, evidence), self._is_unknown(evidence)
        boxes, rows = np.nonzero(is_open)
        # Boxes that ask the same of a row's unknown variables share a pass. Sums of random bits tell which.
        marks = np.random.PCG64(0).random_raw(is_unknown.shape) * is_unknown
        hashes = (self._asks.astype(np.uint64) @ marks)[boxes, rows]
        _, firsts, copies = np.unique(hashes, return_index=True, return_inverse=True)
        log_values = self._log_values(mass, evidence, boxes[firsts], rows[firsts])
        logs[boxes, rows] = log_values[copies] - mass.term_logs(evidence)[0].numpy()[rows]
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
