"""What the names in some rules stand for: declared variables, their states, and undeclared Booleans."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from neurosym.frames import positions_of
from neurosym.logic.language.syntax import Statement, quoting_advice
from neurosym.logic.language.terms import MIRRORED, RELATIONS, Apply, Reference, Term, applied, is_number
from neurosym.names import MAX_VARIABLES, arrays_in, element_name, listing, name_list, unknown_name
from neurosym.states import BOOLEAN, Cut, Discrete, Domain, Real, State, is_categorical, source_states
from neurosym.variables import MAX_TOTAL_STATES, Variables

#: A line and a column.
Position = tuple[int, int]
_STATES_SHOWN = 5


class Word(NamedTuple):
    """A bare name, until its neighbours tell whether it is a variable or a state."""

    text: str
    position: Position
    statement: Statement


class Scope:
    def __init__(self, outputs: Iterable[str] | None, inputs: Iterable[str], known: Variables | None) -> None:
        """With `known` variables, they are the only ones, and count only once a rule uses them."""
        self._outputs, self._inputs = None if outputs is None else name_list(outputs), name_list(inputs)
        self._listed = {*(self._outputs or ()), *self._inputs}
        self._is_closed = known is not None
        self.domains: dict[str, Domain] = dict(known.domains) if known else {}
        self.arrays = {name: array.elements for name, array in arrays_in(self.domains).items()}
        self._roles: dict[str, str] = {}
        self._first_uses: dict[str, Position] = {}
        self._cuts: dict[str, set[Cut]] = {}
        self._owners: dict[Discrete, str] = {}  # the first variable or array with these states
        self._total_states = 0
        self._booleans: dict[str, Statement] = {}  # undeclared names that are used as Booleans
        #: Undeclared names that may be meant as something else, and what to say if no other rule settles it.
        self._doubts: dict[str, tuple[Statement, str]] = {}

    def declare(self, word: Word, axes: Sequence[Sequence[State]], role: str, domain: Domain) -> None:
        if self._is_closed and not axes and word.text in self.domains and word.text not in self._roles:
            known = self.domains[word.text]
            if source_states(domain, known) is None:
                raise ValueError(f"{word.text} is declared as {domain}, but it is {known}")
            return
        if isinstance(domain, Real) and role != "input":
            raise ValueError(f"only an input can be real, and {word.text} is declared as {role}")
        count = math.prod(map(len, axes))
        self._total_states += count * domain.size
        if not 0 < count <= MAX_VARIABLES - len(self.domains) or self._total_states > MAX_TOTAL_STATES:
            raise ValueError(
                f"there may be 1 to {MAX_VARIABLES:,} variables, with {MAX_TOTAL_STATES:,} states in all"
            )
        names = [element_name(word.text, cell) for cell in itertools.product(*axes)] if axes else [word.text]
        if taken := [name for name in (word.text, *names) if name in self.domains or name in self.arrays]:
            raise ValueError(f"{taken[0]} is declared twice")
        if axes:
            self.arrays[word.text] = name_list(names)
        if isinstance(domain, Discrete):
            self._owners.setdefault(domain, names[0])
        for name in names:
            self.domains[name], self._roles[name], self._first_uses[name] = domain, role, word.position

    def element(self, word: Word, indices: Sequence[State]) -> Reference:
        name = element_name(word.text, indices)
        if name in self.domains:
            return self._use(name, word.position)
        if word.text not in self.arrays:
            example = element_name(word.text, ["0..9"] * len(indices))
            raise ValueError(f"{word.text} is not an array. Declare it, as in `output {example}: bool`")
        elements = self.arrays[word.text]
        raise ValueError(f"{name} is outside the array, which goes from {elements[0]} to {elements[-1]}")

    def elements(self, word: Word) -> list[Term | Word]:
        """The word itself, unless it names an array."""
        if word.text not in self.arrays:
            return [word]
        return [self._use(name, word.position) for name in self.arrays[word.text]]

    def resolved(self, term: Term | Word) -> Term:
        """With a word taken as a variable, which is a Boolean unless it is declared."""
        if not isinstance(term, Word):
            return term
        if term.text not in self.domains and term.text not in self._booleans:
            self._check_new_boolean(term)
            self._booleans[term.text] = term.statement
        return self._use(term.text, term.position)

    def _use(self, name: str, position: Position) -> Reference:
        if name not in self._roles:
            self._first_uses[name] = min(self._first_uses.get(name, position), position)
        return Reference(name)

    def _check_new_boolean(self, word: Word) -> None:
        name = word.text
        if name in self.arrays:
            raise ValueError(f"{name} is an array, and needs indices, as in {self.arrays[name][0]}")
        if hyphenated := word.statement.hyphenated.get(name):
            raise ValueError(quoting_advice(hyphenated))
        for domain, owner in self._owners.items():
            if domain.has(name) and name not in self._listed:
                raise ValueError(f"{name} is a state: write `{owner} = {name}`, or declare `output {name}`")
        if self._is_closed:
            raise ValueError(unknown_name(name, list(self.domains)))
        if self._outputs is not None and name not in self._listed:
            raise ValueError(unknown_name(name, [*self._outputs, *self._inputs]))

    def _domain(self, term: Term | Word) -> Domain | None:
        """That of a declared variable."""
        if isinstance(term, Word):
            return self.domains.get(term.text)
        return self.domains.get(term.name) if isinstance(term, Reference) else None

    def is_real(self, term: Term | Word) -> bool:
        return isinstance(self._domain(term), Real)

    def _is_undeclared(self, term: Term | Word) -> bool:
        return isinstance(term, Word) and term.text not in self.domains

    def beside(self, term: Term | Word, other: Term | Word) -> Term:
        """One side of a comparison. A word is a state if the other side has such a state, or is one."""
        own, theirs = self._domain(term), self._domain(other)
        if isinstance(term, Word) and own is None and isinstance(theirs, Real) and theirs.is_date:
            return float(positions_of(term.text, _name(other), theirs))
        if not isinstance(term, Word) or (own and is_categorical(own)):
            return self.resolved(term)
        if isinstance(theirs, Discrete) and is_categorical(theirs):
            if theirs.find(term.text) is not None:
                return term.text
            if own is None and theirs.integers is None:
                close = unknown_name(term.text, list(map(str, theirs.states)))
                raise ValueError(f"{_name(other)} has the states {theirs}: {close}")
        if own is None and isinstance(other, str):
            return term.text
        if own is None and theirs is not None:
            self._doubt(term, f"{term.text} is compared with {_name(other)}, but is not declared")
            return self._use(term.text, term.position)
        return self.resolved(term)

    def compared(self, relation: str, left: Term | Word, right: Term | Word) -> Term:
        if is_number(left) and not is_number(right):
            return self.compared(MIRRORED[relation], right, left)
        domain = self._domain(left)
        if isinstance(domain, Real) and domain.is_date and is_number(right):
            raise ValueError(f'{_name(left)} is a date. Compare it with one in quotes, such as "2024-01-31"')
        if isinstance(left, Word) and self._is_undeclared(left):
            if isinstance(right, Word) and self._is_undeclared(right):
                return self._two_undeclared(relation, left, right)
            if isinstance(right, int | float):
                _check_boolean_bound(relation, left.text, right)
        a, b = self.beside(left, right), self.beside(right, left)
        if is_number(a) and self.is_real(b):  # a date that stands first
            return self.compared(MIRRORED[relation], right, left)
        if isinstance(a, Reference) and self.is_real(a) and isinstance(b, int | float):
            return self._threshold(relation, a, float(b))
        are_constants = not isinstance(a, Reference | Apply) and not isinstance(b, Reference | Apply)
        return (
            RELATIONS[relation](a, b)
            if are_constants and relation in ("=", "!=")
            else applied(relation, [a, b])
        )

    def between(self, real: Term | Word, low: Term | Word, high: Term | Word) -> Term:
        return Apply("and", [self.compared(">=", real, low), self.compared("<=", real, high)])

    def among(self, term: Term | Word, values: Sequence[State]) -> Term:
        if isinstance(term, Word) and self._is_undeclared(term):
            states = ", ".join(map(str, values[:_STATES_SHOWN]))
            raise ValueError(
                f"{term.text} is not declared. Add a line such as `output {term.text}: {{{states}, ...}}`"
            )
        term = self.resolved(term)
        if self.is_real(term):
            return Apply("or", [self.compared("=", term, value) for value in values])
        return Apply("in", [term, *values]) if isinstance(term, Reference | Apply) else term in values

    def _two_undeclared(self, relation: str, left: Word, right: Word) -> Term:
        if relation in ("=", "!="):
            declaration = f"output {left.text}: {{{right.text}, ...}}"
        else:
            declaration = f"output {left.text}, {right.text}: 0..9"
        advice = (
            f"{left.text} and {right.text} are not declared. Add a line such as `{declaration}`, "
            f"or `output {left.text}, {right.text}: bool` if both are Booleans"
        )
        for word in (left, right):
            self._doubt(word, advice)
        return Apply(relation, [self._use(word.text, word.position) for word in (left, right)])

    def _doubt(self, word: Word, advice: str) -> None:
        if word.text not in self._listed:
            self._doubts.setdefault(word.text, (word.statement, advice))

    def unsettled(self) -> list[tuple[Statement, str]]:
        return [doubt for name, doubt in self._doubts.items() if name not in self._booleans]

    def _threshold(self, relation: str, real: Reference, bound: float) -> Term:
        def passes(strict: bool) -> Apply:
            self._cuts.setdefault(real.name, set()).add(Cut(bound, strict))
            return Apply("passes", [real, Cut(bound, strict)])

        if not math.isfinite(bound):
            raise ValueError(f"{real.name} is compared with a number that is too large")
        if relation in ("=", "!="):
            holds = Apply("and", [passes(strict=False), Apply("not", [passes(strict=True)])])
        else:
            holds = passes(strict=relation in (">", "<="))
        return holds if relation in ("=", ">", ">=") else Apply("not", [holds])

    def variables(self) -> tuple[Variables, dict[str, Domain]]:
        """The outputs and inputs, and the hidden variables. They follow first use, unless listed."""
        used = sorted(self._first_uses, key=self._first_uses.__getitem__)
        domains = {name: self.domains.get(name, BOOLEAN) for name in used}
        domains |= {name: Real(tuple(sorted(cuts))) for name, cuts in self._cuts.items()}
        hidden = {name: domains[name] for name in used if self._roles.get(name) == "hidden"}
        inputs = self._expanded(self._inputs)
        if self._outputs is None and (unused := [name for name in inputs if name not in domains]):
            raise ValueError(f"no rule uses the input: {unknown_name(unused[0], used)}")
        inputs = list(dict.fromkeys([*inputs, *(name for name in used if self._roles.get(name) == "input")]))
        taken = {*inputs, *hidden}
        outputs = [name for name in used if name not in taken]
        if self._outputs is not None:
            listed = self._expanded(self._outputs)
            if missing := sorted(set(outputs) - set(listed)):
                raise ValueError(f"`outputs` leaves out {listing(missing)}")
            outputs = listed
        if shown := [name for name in (*outputs, *inputs) if name in hidden]:
            raise ValueError(f"{shown[0]} is hidden, and cannot be an output or an input")
        if not outputs:
            raise ValueError("no rule names an output")
        return Variables(outputs, inputs, domains), hidden

    def _expanded(self, names: list[str]) -> list[str]:
        return [element for name in names for element in self.arrays.get(name, [name])]


def _name(term: Term | Word) -> str:
    assert isinstance(term, Word | Reference)
    return term[0]


def _check_boolean_bound(relation: str, name: str, bound: float) -> None:
    """A comparison that would say nothing about a Boolean is meant for a number."""
    holds = RELATIONS[relation]
    if bound not in (0, 1) or holds(0, bound) == holds(1, bound):
        raise ValueError(
            f"{name} is not declared, so it would be a Boolean. Add a line such as `input {name}: real` "
            f"or `output {name}: 0..{max(math.ceil(min(abs(bound), 1e6)), 9)}`"
        )
