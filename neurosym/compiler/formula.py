"""`Formula`: named rules over one kind of gate, a bounded weighted sum."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurosym.circuit import Circuit


class Gate(NamedTuple):
    """True when the positive weights of the true literals add up to between `low` and `high`."""

    literals: Sequence[int]
    weights: Sequence[int]
    low: int
    high: int

    @property
    def is_clause(self) -> bool:
        return self.low == 1 and self.high == sum(self.weights)


@dataclass
class Formula:
    """Literals are signed and count from 1: first the variables, then the gates in order.

    The last `num_auxiliary` variables are projected out. Each rule is a text and a literal that must hold.
    """

    num_variables: int
    num_auxiliary: int = 0
    gates: list[Gate] = field(default_factory=list)
    rules: list[tuple[str, int]] = field(default_factory=list)

    @property
    def num_visible(self) -> int:
        return self.num_variables - self.num_auxiliary

    def between(self, low: int, high: int, terms: Iterable[tuple[int, int]]) -> int:
        """The literal of `low <= sum(weight * literal) <= high`, for weights of any sign."""
        literals, weights, shift = [], [], 0
        for weight, literal in terms:
            if weight:
                literals.append(literal if weight > 0 else -literal)
                weights.append(abs(weight))
                shift += max(-weight, 0)
        self.gates.append(Gate(literals, weights, max(low + shift, 0), min(high + shift, sum(weights))))
        return self.num_variables + len(self.gates)

    def count(self, low: int, high: int, literals: Iterable[int]) -> int:
        return self.between(low, high, ((1, literal) for literal in literals))

    def any_of(self, literals: Sequence[int]) -> int:
        self.gates.append(Gate(list(literals), [1] * len(literals), 1, len(literals)))
        return self.num_variables + len(self.gates)

    def all_of(self, literals: Sequence[int]) -> int:
        return -self.any_of([-literal for literal in literals])

    def gate(self, literal: int) -> Gate:
        return self.gates[abs(literal) - self.num_variables - 1]

    def cone(self, literal: int) -> list[int]:
        """The variables and gates that a literal depends on, itself included, in increasing order."""
        seen, pending = {abs(literal)}, [abs(literal)]
        while pending:
            node = pending.pop()
            if node > self.num_variables:
                fresh = set(map(abs, self.gate(node).literals)) - seen
                seen |= fresh
                pending += fresh
        return sorted(seen)

    def scope(self, literal: int) -> list[int]:
        """The variables that a literal depends on, counted from 0."""
        return [node - 1 for node in self.cone(literal) if node <= self.num_variables]

    def include(
        self,
        other: "Formula",
        literals: Sequence[int] | Mapping[int, int],
        rules: Sequence[tuple[str, int]] | None = None,
    ) -> list[tuple[str, int]]:
        """Copy the gates of some or all rules of `other`, whose variable `v` is `literals[v]` here."""
        rules = other.rules if rules is None else rules
        known: dict[int, int] = {}

        def translate(literal: int) -> int:
            node = abs(literal)
            image = known[node] if node > other.num_variables else literals[node - 1]
            return image if literal > 0 else -image

        for node in sorted({node for _, rule in rules for node in other.cone(rule)}):
            if node > other.num_variables:
                gate = other.gate(node)
                self.gates.append(gate._replace(literals=[translate(x) for x in gate.literals]))
                known[node] = self.num_variables + len(self.gates)
        return [(text, translate(literal)) for text, literal in rules]

    @classmethod
    def of(cls, circuit: Circuit, text: str) -> "Formula":
        """One rule that holds where the circuit is not zero."""
        formula = cls(circuit.num_variables)
        literals = [sign * (v + 1) for v in range(circuit.num_variables) for sign in (-1, 1)]
        literals.append(formula.all_of([]))
        edges = zip(circuit.left.data, circuit.right.data, strict=True)
        for arity in circuit.arities.data:
            terms = [formula.all_of([literals[a], literals[b]]) for a, b in islice(edges, arity)]
            literals.append(formula.any_of(terms) if arity > 1 else terms[0])
        formula.rules.append((text, literals[-1]))
        return formula

    def clause(self, literal: int) -> Sequence[int] | None:
        """The literals of a rule that is a plain clause over variables."""
        if abs(literal) <= self.num_variables:
            return [literal]
        gate = self.gate(literal)
        plain = (
            literal > 0 and gate.is_clause and max(map(abs, gate.literals), default=0) <= self.num_variables
        )
        return gate.literals if plain else None

    def propagated(self) -> "Formula":
        """An equivalent formula in which no longer clause mentions a variable that unit clauses force."""
        clauses = [self.clause(literal) for _, literal in self.rules]
        open_literals = [set(clause or ()) for clause in clauses]
        watching: dict[int, list[set[int]]] = {}
        for literals in open_literals:
            for literal in literals:
                watching.setdefault(literal, []).append(literals)
        forced, pending = set[int](), [min(literals) for literals in open_literals if len(literals) == 1]
        while pending:
            if (literal := pending.pop()) not in forced:
                forced.add(literal)
                for literals in watching.get(-literal, ()):
                    literals.discard(-literal)
                    pending += literals if len(literals) == 1 else ()
        if not forced:
            return self
        result = Formula(
            self.num_variables, self.num_auxiliary, [*self.gates], [("", x) for x in sorted(forced)]
        )
        for rule, clause, literals in zip(self.rules, clauses, open_literals, strict=True):
            if not literals & forced:
                result.rules.append(rule if clause is None else (rule[0], result.any_of(sorted(literals))))
        return result

    def holds(self, assignments: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which rules hold, `(rows, rules)`, for assignments `(rows, variables)`."""
        values = np.empty((1 + self.num_variables + len(self.gates), len(assignments)), bool)
        values[1 : 1 + self.num_variables] = assignments.T

        def read(literals: Sequence[int]) -> Any:
            signed = np.array(literals, np.int64)
            return values[np.abs(signed)] ^ (signed < 0)[:, None]

        for node, gate in enumerate(self.gates, 1 + self.num_variables):
            total = np.array(gate.weights, np.int64) @ read(gate.literals)
            values[node] = (gate.low <= total) & (total <= gate.high)
        return read([literal for _, literal in self.rules]).T

    def to_json(self) -> list[Any]:
        return [self.num_variables, self.num_auxiliary, self.gates, self.rules]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Formula":
        variables, auxiliary, gates, rules = fields
        return cls(
            variables, auxiliary, [Gate(*gate) for gate in gates], [(text, rule) for text, rule in rules]
        )
