"""Operations from circuits to circuits (Vergari et al., 2021). Each checks the structure that it needs."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from neurosym import engine
from neurosym.circuit import Builder, Circuit, Limits
from neurosym.circuit.product import union
from neurosym.circuit.pruning import pruned
from neurosym.circuit.relabelling import rearranged
from neurosym.errors import IntractableError, UnsatisfiableError
from neurosym.frames import Values
from neurosym.logic.aligning import aligned_product
from neurosym.logic.constraint import Constraint, NamedCircuit, vtree_of
from neurosym.names import numbered
from neurosym.pc.model import ProbabilisticCircuit, per_edge
from neurosym.states import Discrete
from neurosym.variables import Variables

# Predictions multiply the same few circuits again and again.
_product = functools.lru_cache(8)(aligned_product)


class Predictor(Protocol):
    def functions(self, like: NamedCircuit | None) -> list["Function"]:
        """Its outputs, in a form that is compatible with the model `like` if it can choose."""


Operand: TypeAlias = ProbabilisticCircuit | Constraint | Predictor


@dataclass(frozen=True, eq=False)
class Function:
    """A real function of discrete variables: a signed sum of one circuit under several sets of weights.

    `+`, `-`, `*`, `/` and `**` give new functions, whose variables meet by name. `f(states)` evaluates one.
    """

    circuit: Circuit
    variables: Variables
    log_weights: Tensor  # (terms, weights), in float64
    coefficients: Tensor  # (terms,)
    summands: tuple[Circuit, Tensor] | None = None  # what `additive` was given, if it made this

    @classmethod
    def of(cls, circuit: Circuit, variables: Variables, log_weights: Tensor) -> "Function":
        """The circuit under one set of weights."""
        return cls(circuit, variables, log_weights.double()[None], torch.ones(1, dtype=torch.float64))

    def __call__(self, states: Values) -> Tensor:
        """The value at each of `(..., variables)`, or at states by name. Unknown ones are summed over."""
        names = self.variables.as_outputs() if self.variables.inputs else self.variables
        positions = names.labels(states, "the states", partial=True)
        return self.term_logs(positions).exp().movedim(0, -1) @ self.coefficients

    def functions(self, like: NamedCircuit | None) -> list["Function"]:
        """As a predictor, it is its own one output."""
        return [self]

    def over(self, variables: Variables) -> "Function":
        """The same function with the order and states of `variables`. It ignores their others."""
        if self.variables is variables:
            return self
        require_places(self.variables.names, variables)
        circuit = rearranged(self.circuit, self.variables.match(variables), variables.sizes)
        return Function(circuit, variables, self.log_weights, self.coefficients)

    def beside(self, other: Operand) -> tuple["Function", "Function"]:
        """Both over the variables of the one that has more."""
        second = function(other)
        if len(second.variables.names) > len(self.variables.names):
            return self.over(second.variables), second
        return self, second.over(self.variables)

    def term_logs(self, states: Tensor) -> Tensor:
        """Each term's log-value without its coefficient, `(terms, ...)`, at positions `(..., variables)`."""
        states = states.detach().cpu().double()
        rows = states.reshape(-1, states.shape[-1])
        terms = range(len(self.coefficients))
        logs = [engine.log_value(self.circuit, self.factors(term, rows)) for term in terms]
        return torch.stack(logs).view(len(logs), *states.shape[:-1])

    def factors(self, term: int, rows: Tensor) -> engine.Factors:
        """What the engine needs for one term, at positions `(rows, variables)` in float64."""
        return engine.Factors(None, self.log_weights[[term]] if self.circuit.num_weights else None, rows)

    def integral(self) -> float:
        """The sum over all states."""
        return float(self(torch.full((self.circuit.num_variables,), math.nan)))

    def log_integral(self) -> float:
        """The log of a positive sum, which may be far outside the range of floats."""
        logs = self.term_logs(torch.full((self.circuit.num_variables,), math.nan))
        shift = logs.max().nan_to_num(neginf=0)
        return float((self.coefficients @ (logs - shift).exp()).log() + shift)

    def normalized(self) -> ProbabilisticCircuit:
        """The model in proportion to this function."""
        logs = self._positive("normalising", deterministic=False)
        return ProbabilisticCircuit.normalizing(self.circuit, logs, self.variables.as_outputs())

    def __add__(self, other: Operand) -> "Function":
        a, b = self.beside(other)
        rows = torch.block_diag(a.log_weights, b.log_weights)
        chosen = torch.block_diag(*(torch.ones(len(f.coefficients), 1) for f in (a, b))).log()
        coefficients = torch.cat([a.coefficients, b.coefficients])
        return Function(
            union([a.circuit, b.circuit]), a.variables, torch.cat([rows, chosen], 1), coefficients
        )

    def __sub__(self, other: Operand) -> "Function":
        return self + function(other) * -1

    def __mul__(self, other: Operand | float) -> "Function":
        if isinstance(other, int | float):
            summands = self.summands and (self.summands[0], _scaled(self.summands[1], other))
            return Function(
                self.circuit, self.variables, self.log_weights, self.coefficients * other, summands
            )
        a, b = self.beside(other)
        try:
            circuit = _product(a.circuit, b.circuit)
        except UnsatisfiableError:
            return a * 0
        pairs = [
            a.log_weights.repeat_interleave(len(b.log_weights), 0),
            b.log_weights.repeat(len(a.log_weights), 1),
        ]
        coefficients = torch.outer(a.coefficients, b.coefficients).flatten()
        return Function(circuit, a.variables, torch.cat(pairs, 1), coefficients)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand | float) -> "Function":
        """The quotient where the deterministic divisor is not zero, and zero elsewhere."""
        return self * (1 / other if isinstance(other, int | float) else function(other) ** -1)

    def __pow__(self, exponent: float) -> "Function":
        """Any power of a deterministic circuit, on its support; or a whole power of a structured one."""
        simple = self.circuit.deterministic and len(self.coefficients) == 1 and self.coefficients[0] > 0
        if exponent >= 1 and exponent == int(exponent) and not simple:
            return functools.reduce(Function.__mul__, [self] * int(exponent))
        logs = self._positive("a power that is not a positive whole number")
        return Function(
            self.circuit, self.variables, _scaled(logs, exponent)[None], self.coefficients**exponent
        )

    def log(self) -> "Function":
        """The logarithm on the support of a deterministic circuit, and zero elsewhere."""
        logs = per_edge(self.circuit, self._positive("the logarithm"))
        logs[self.circuit.root_edges] += self.coefficients[0].log()
        return additive(self.circuit, logs, self.variables)

    def exp(self) -> "Function":
        """The exponential of a `linear` circuit, or of any other that adds up terms, on its support."""
        if self.summands is None:
            raise IntractableError("the exponential needs a linear circuit")
        circuit, terms = self.summands
        return Function.of(circuit.with_edge_weights(), self.variables, terms)

    def support(self) -> Circuit:
        """The circuit without the edges that carry nothing."""
        return self.normalized().circuit.expanded() if (self.log_weights == -math.inf).any() else self.circuit

    def _positive(self, what: str, deterministic: bool = True) -> Tensor:
        if deterministic and not self.circuit.deterministic:
            raise IntractableError(f"{what} needs a deterministic circuit")
        if len(self.coefficients) == 1 and self.coefficients[0] > 0:
            return self.log_weights[0]
        raise IntractableError(f"{what} needs a circuit with positive weights; `mixture` adds models")


def means_by_products(mass: Function, outputs: Iterable[Function], evidence: Tensor) -> Tensor:
    """The mean of each output under `mass`, `(rows, outputs)`, given positions `(rows, variables)`."""
    total, joints = mass.term_logs(evidence), (mass * output for output in outputs)
    return torch.stack(
        [joint.coefficients @ (joint.term_logs(evidence) - total).exp() for joint in joints], 1
    )


def require_places(names: list[str], variables: Variables) -> None:
    """Variables without names count by position, so there must be one for each."""
    if len(names) != len(variables.names) and names == numbered(len(names)):
        raise IntractableError(
            f"both sides need the same variables, but one has {len(names)} without names, "
            f"and the other {len(variables.names)}"
        )


def _scaled(logs: Tensor, factor: float) -> Tensor:
    """An edge that carries nothing stays so, whatever the factor's sign."""
    return (factor * logs).where(logs > -math.inf, logs)


def function(source: Operand) -> Function:
    """A model, a constraint (1 where it holds) or a predictor with one output, as a `Function`."""
    if not isinstance(source, Constraint | ProbabilisticCircuit):
        [only] = source.functions(None)
        return only
    if source.variables.output_columns.has_reals or source.variables.input_columns.has_reals:
        raise IntractableError("operations on circuits need discrete variables, which `pc.binned` can give")
    logs = torch.zeros(0) if isinstance(source, Constraint) else in_float64(source).log_weights().detach()
    return Function.of(source.circuit.expanded(), source.variables, logs)


def in_float64(model: ProbabilisticCircuit) -> ProbabilisticCircuit:
    """On the CPU. Softmaxes in float64 keep the total at 1 to its own precision."""
    logits = model.logits.detach().cpu().double()
    return ProbabilisticCircuit(model.circuit, model.groups, logits, model.variables, model.leaves)


def additive(circuit: Circuit, terms: Tensor, variables: Variables) -> Function:
    """The sum of the `terms` of the edges that a state takes in a deterministic circuit. `-inf` bars one."""
    allowed = (terms > -math.inf).double().log()
    finite, signs = terms.nan_to_num(neginf=0), torch.tensor([1.0, -1.0], dtype=torch.float64)
    rows = [torch.cat([allowed, (sign * finite).clamp(min=0).log()]) for sign in signs]
    return Function(_with_one_marked_edge(circuit), variables, torch.stack(rows), signs, (circuit, terms))


@functools.lru_cache(8)
def _with_one_marked_edge(circuit: Circuit) -> Circuit:
    """A sum over the choices of edges, and over one edge of each, which takes its second weight.

    Each node becomes a plain copy, and after it one in which the marked edge is its own or lies below.
    """
    first, edges = circuit.one + 1, np.arange(circuit.size)
    parent, a, b = (
        np.where(node < first, node, 2 * node.astype(np.int64) - first)
        for node in (circuit.parents, circuit.left, circuit.right)
    )
    plain = np.stack([parent, a, b, edges])
    marked_here = np.stack([parent + 1, a, b, circuit.size + edges])
    marked_left = np.stack([parent + 1, a + 1, b, edges])[:, a >= first]
    marked_right = np.stack([parent + 1, a, b + 1, edges])[:, b >= first]
    builder = Builder(circuit.cardinalities, Limits(max_size=4 * circuit.size))
    builder.edges(*np.concatenate([plain, marked_here, marked_left, marked_right], 1))
    return pruned(builder.whole(deterministic=False, num_weights=2 * circuit.size))


def linear(weights: ArrayLike | Mapping[str, float], bias: float = 0.0, *, like: NamedCircuit) -> Function:
    """`bias + sum(weights[v] * v)`, on the vtree of a model or constraint, so that they multiply.

    A list of weights multiplies the positions of states. Weights by name multiply the states themselves.
    """
    variables, terms = like.variables, dict[int, ArrayLike]()
    if isinstance(weights, Mapping):
        for number, (name, weight) in zip(variables.numbers_of(weights), weights.items(), strict=True):
            domain = variables.domains[name]
            if not isinstance(domain, Discrete) or domain.integers is None:
                raise ValueError(f"{name!r} has the states {domain}, which are not numbers")
            terms[number] = weight * domain.integers
    else:
        on_host = weights.numpy(force=True) if isinstance(weights, Tensor) else weights
        listed, sizes = np.asarray(on_host, float), like.circuit.cardinalities
        if listed.shape != sizes.shape:
            raise ValueError(f"expected a weight for each of {len(sizes)} variables, got {listed.shape}")
        terms.update(enumerate(weight * np.arange(size) for weight, size in zip(listed, sizes, strict=True)))
    return separable(terms, bias, like)


def separable(of_states: Mapping[int, ArrayLike], bias: float, like: NamedCircuit) -> Function:
    """`bias` plus a term for the state of each of some variables, on the vtree of `like`."""
    builder = Builder(like.circuit.cardinalities)
    leaf_terms = np.zeros(builder.one)
    for variable, own in of_states.items():
        leaf_terms[builder.first_leaves[variable] :][: builder.cardinalities[variable]] = own
    nodes = [
        builder.sums(first + np.arange(size), builder.one)
        for first, size in zip(builder.first_leaves, builder.cardinalities, strict=True)
    ]
    for left, right in vtree_of(like).splits:
        nodes.append(builder.sums([nodes[left]], [nodes[right]]))
    base = builder.whole()
    terms = torch.zeros(base.size, dtype=torch.float64)
    terms[: base.one] = torch.from_numpy(leaf_terms)
    terms[base.root_edges] += bias
    return additive(base, terms, like.variables)
