"""The second step: trees to ground terms. Quantifiers are expanded, indices worked out and names resolved.

Each step is a generator that yields the steps whose results it needs, so that no rule is too deep for it.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lark import Token

from neurosym.errors import FormatError
from neurosym.logic.language.scope import Scope, Word
from neurosym.logic.language.syntax import Statement, Tree, quoting_advice, unquoted
from neurosym.logic.language.terms import Budget, Term, applied, is_number, truth
from neurosym.states import BOOLEAN, MAX_STATES, Discrete, Domain, Real, State
from neurosym.variables import Variables

T = TypeVar("T")
Work: TypeAlias = Generator["Work[Any]", Any, T]
#: The value of each index in force.
Bindings = dict[str, State]
#: An index with what it runs over, or `None` with a condition.
_LoopStep = tuple[str | None, Tree]
_SPELLINGS = {"≤": "<=", "≥": ">=", "≠": "!=", "==": "="}
_COUNTS = {"exactly": "=", "at_most": "<=", "at_least": ">="}
_FUNCTIONS = (*_COUNTS, "all_different", "sum", "abs")


class GroundRule(NamedTuple):
    statement: Statement
    indices: str  # such as " (i = 3)", for one case of a `forall`
    term: Term


class Program(NamedTuple):
    source: str
    variables: Variables
    hidden: dict[str, Domain]
    rules: list[GroundRule]
    budget: Budget


def ground(
    statements: list[Statement],
    source: str,
    outputs: Iterable[str] | None,
    inputs: Iterable[str],
    known: Variables | None,
) -> Program:
    scope, budget, rules = Scope(outputs, inputs, known), Budget(), list[GroundRule]()
    for statement in sorted(statements, key=lambda statement: statement.tree.data != "declaration"):
        grounder = _Grounder(statement, scope, budget)
        try:
            rules += _run(grounder.statement_rules())
        except ValueError as error:
            raise statement.error(source, error, _shown(grounder.bindings)) from None
        except RecursionError:
            raise statement.error(source, "conditions on indices nest too deep") from None
    for statement, advice in scope.unsettled():
        raise statement.error(source, advice)
    try:
        return Program(source, *scope.variables(), rules, budget)
    except ValueError as error:
        raise FormatError(f"{source}: {error}") from None


def _run(work: Work[T]) -> T:
    pending, result = [work], None
    while True:
        try:
            pending.append(pending[-1].send(result))
            result = None
        except StopIteration as done:
            pending.pop()
            result = done.value
            if not pending:
                return done.value


def _shown(bindings: Bindings) -> str:
    return f" ({', '.join(f'{name} = {value}' for name, value in bindings.items())})" if bindings else ""


def _least_terms(tree: Tree) -> int:
    """A lower bound on a statement's expansion, from the ranges that are written as numbers."""
    terms: dict[int, int] = {}
    for node in tree.iter_subtrees():
        parts = _subtrees(node)
        terms[id(node)] = sum(terms[id(part)] for part in parts)
        if node.data in ("quantified", "generator"):
            loops = [part for part in parts if part.data == "indices"]
            body = parts[-1] if node.data == "quantified" else parts[0]
            cases = max(terms[id(body)], 1)
            for loop in reversed(loops):
                is_filtered = _subtrees(loop)[-1].data == "condition"
                cases = math.prod(map(_least_values, _collections(loop).values())) * (
                    1 if is_filtered else cases
                )
            terms[id(node)] = cases
    return terms[id(tree)]


def _least_values(collection: Tree) -> int:
    ends = _subtrees(collection)
    if collection.data == "range" and all(end.data == "number" for end in ends):
        first, last = (float(str(end.children[0])) for end in ends)
        return int(min(max(last - first + 1, 0), 1e18))
    return 1


def _subtrees(tree: Tree) -> list[Tree]:
    return [part for part in tree.children if not isinstance(part, Token)]


def _collections(indices: Tree) -> dict[str, Tree]:
    """What each index runs over. In `i, j in 0..3` they share it."""
    collections, waiting = dict[str, Tree](), list[str]()
    for index in _subtrees(indices):
        if index.data == "index":
            waiting.append(str(index.children[0]))
            if own := _subtrees(index):
                collections |= dict.fromkeys(waiting, own[0])
                waiting = []
    if waiting:
        raise ValueError(f"the index {waiting[0]} needs values, as in `{waiting[0]} in 0..9`")
    return collections


class _Grounder:
    """Grounds one statement. A method that is named after a kind of tree takes that tree's children."""

    def __init__(self, statement: Statement, scope: Scope, budget: Budget) -> None:
        self.statement, self.scope, self.budget = statement, scope, budget
        self.bindings: Bindings = {}

    def statement_rules(self) -> Work[list[GroundRule]]:
        tree = self.statement.tree
        if tree.data == "declaration":
            yield self._declare(str(tree.children[0]), _subtrees(tree))
            return []
        if any(word in self.statement.text.lower() for word in ("for", "exists")):
            self.budget.require(_least_terms(tree))
        # Each case of a leading `forall` is a rule of its own, so that it can be blamed and compiled alone.
        loops = []
        while tree.data == "quantified" and tree.children[0] == "forall":
            loop, tree = _subtrees(tree)
            loops.append(loop)
        rules = []
        for _ in self._cases(loops):
            term = yield self._operand(tree)
            if term is not True:
                rules.append(GroundRule(self.statement, _shown(self.bindings), term))
        return rules

    def _declare(self, role: str, parts: list[Tree]) -> Work[None]:
        domain: Domain = BOOLEAN
        if parts[-1].data == "domain":
            domain = yield self._domain(_subtrees(parts.pop())[0])
        for declared in parts:
            axes = []
            for axis in _subtrees(declared):
                if axis.data not in ("range", "set"):
                    raise ValueError("an array's indices are a range or a set, as in `digit[0..9]`")
                axes.append((yield self._values(axis)))
            self.scope.declare(self._word(declared.children[0]), axes, role, domain)

    def _domain(self, tree: Tree) -> Work[Domain]:
        if tree.data in ("range", "set"):
            states = yield self._values(tree)
            domain = Discrete(states)
            return BOOLEAN if domain.is_boolean else domain
        kind = str(tree.children[0]).lower() if tree.data == "name" else ""
        if kind not in ("bool", "real"):
            raise ValueError(
                "after the colon comes bool, real, a range such as 0..9, or a set such as {S, M}"
            )
        return BOOLEAN if kind == "bool" else Real()

    def _values(self, tree: Tree) -> Work[Sequence[State]]:
        """The constants of a range or a set. Any word among them is a state."""
        if tree.data == "range":
            ends = []
            for end in _subtrees(tree):
                ends.append((yield self._constant(end)))
            if not all(isinstance(end, int) for end in ends):
                raise ValueError(f"a range needs whole numbers at its ends, got {ends[0]}..{ends[1]}")
            return range(ends[0], ends[1] + 1)
        if tree.data != "set":
            return [(yield self._constant(tree))]
        values: list[State] = []
        for item in _subtrees(tree):
            own = yield self._values(item)
            if len(values) + len(own) > MAX_STATES:
                raise ValueError(f"a set has at most {MAX_STATES:,} members")
            values += own
        return values

    def _constant(self, tree: Tree) -> Work[State]:
        first = _subtrees(tree)[0] if tree.data == "sum" else None
        name = str(first.children[0]) if first and first.data == "name" else ""
        if name in self.statement.hyphenated and name not in self.bindings:
            raise ValueError(quoting_advice(self.statement.hyphenated[name]))
        term = yield self._term(tree)
        if isinstance(term, Word):
            return term.text
        if not isinstance(term, int | float | str):
            raise ValueError(
                "an index, a range or a set is made of numbers, states and indices, not variables"
            )
        return term

    def _cases(self, loops: Sequence[Tree]) -> Iterator[None]:
        """Sets `bindings` to each case in turn. The caller grounds the body before it asks for the next."""
        steps: list[_LoopStep] = []
        for loop in loops:
            steps += _collections(loop).items()
            steps += [(None, _subtrees(part)[0]) for part in _subtrees(loop) if part.data == "condition"]
        if len(steps) > 1 and not self.bindings:
            self._count_ahead(steps)
        return self._walk(steps)

    def _count_ahead(self, steps: list[_LoopStep]) -> None:
        """Refuse too many cases at once, even if a range depends on an index, by skipping the last loop."""
        last = max(place for place, (name, _) in enumerate(steps) if name)
        left = self.budget.left
        for _ in self._walk(steps[:last]):
            self.budget.spend(len(_run(self._values(steps[last][1]))))
        self.budget.left = left

    def _walk(self, steps: list[_LoopStep]) -> Iterator[None]:
        outer = self.bindings
        choices: list[Iterator[Bindings]] = [iter([outer])]
        while choices:
            bindings = next(choices[-1], None)
            if bindings is None:
                choices.pop()
                continue
            self.bindings = bindings
            if len(choices) > len(steps):
                yield
            else:
                choices.append(self._extensions(*steps[len(choices) - 1]))
        self.bindings = outer

    def _extensions(self, name: str | None, tree: Tree) -> Iterator[Bindings]:
        """The bindings with each value of one more index or, without a name, if they meet a condition."""
        bindings = self.bindings
        if name is None:
            condition = _run(self._term(tree))
            if not is_number(condition):
                raise ValueError("`where` tests indices. For variables, write `condition -> rule`")
            return iter([bindings] if truth(condition) else [])  # type: ignore[arg-type]
        values = _run(self._values(tree))
        self.budget.spend(len(values))
        return (bindings | {name: value} for value in values)

    def _word(self, token: Token | Tree) -> Word:
        assert isinstance(token, Token)
        return Word(unquoted(token), (token.line or 0, token.column or 0), self.statement)

    def _term(self, tree: Tree) -> Work[Term | Word]:
        if self.bindings:
            self.budget.spend(1)
        return getattr(self, tree.data)(*tree.children)

    def _operand(self, tree: Tree) -> Work[Term]:
        return self.scope.resolved((yield self._term(tree)))

    def _arguments(self, trees: Sequence[Tree]) -> Work[list[Term | Word]]:
        """With generators and whole arrays spread out."""
        terms: list[Term | Word] = []
        for tree in trees:
            body, *loops = _subtrees(tree) if tree.data == "generator" else [tree]
            for _ in self._cases(loops):
                term = yield self._term(body)
                terms += self.scope.elements(term) if isinstance(term, Word) else [term]
        self.budget.spend(len(terms) if self.bindings else 0)
        return terms

    def _connective(self, name: str, trees: Sequence[Tree], deciding: bool) -> Work[Term]:
        """Under an index, a constant that decides guards the rest, as in `i = 0 or x[i - 1]`."""
        operands = []
        for tree in trees:
            operands.append((yield self._operand(tree)))
            if self.bindings and operands[-1] is deciding:
                return deciding
        return applied(name, operands)

    def number(self, token: Token) -> Work[Term]:
        yield from ()
        return int(token) if token.isdecimal() else float(token)

    def name(self, token: Token) -> Work[Term | Word]:
        yield from ()
        if token.type == "NAME" and token in self.bindings:
            return self.bindings[token]
        if token.type == "NAME" and token.lower() in ("true", "false"):
            return token.lower() == "true"
        return self._word(token)

    def element(self, array: Token, *trees: Tree) -> Work[Term]:
        indices = []
        for tree in trees:
            indices.append((yield self._constant(tree)))
        return self.scope.element(self._word(array), indices)

    def negation(self, tree: Tree) -> Work[Term]:
        return applied("not", [(yield self._operand(tree))])

    def conjunction(self, *trees: Tree) -> Work[Term]:
        return self._connective("and", trees, deciding=False)

    def disjunction(self, *trees: Tree) -> Work[Term]:
        return self._connective("or", trees, deciding=True)

    def implies(self, condition: Tree, consequence: Tree) -> Work[Term]:
        return self.disjunction(Tree("negation", [condition]), consequence)

    def iff(self, left: Tree, right: Tree) -> Work[Term]:
        return applied("iff", [(yield self._operand(left)), (yield self._operand(right))])

    def quantified(self, quantifier: Token, loop: Tree, body: Tree) -> Work[Term]:
        cases = []
        for _ in self._cases([loop]):
            cases.append((yield self._operand(body)))
        return applied("and" if quantifier == "forall" else "or", cases)

    def generator(self, *trees: Tree) -> Work[Term]:
        raise ValueError(f"`for` belongs inside one of {', '.join(_FUNCTIONS)}")

    def comparison(self, left: Tree, relation: Token, right: Tree) -> Work[Term]:
        sides = (yield self._term(left)), (yield self._term(right))
        return self.scope.compared(_SPELLINGS.get(relation, str(relation)), *sides)

    def membership(self, tree: Tree, relation: Token, collection: Tree) -> Work[Term]:
        term = yield self._term(tree)
        if collection.data == "range" and self.scope.is_real(term):
            low, high = _subtrees(collection)
            holds = self.scope.between(term, (yield self._term(low)), (yield self._term(high)))
        else:
            values = yield self._values(collection)
            self.budget.spend(len(values))
            holds = self.scope.among(term, values)
        return applied("not", [holds]) if relation == "not in" else holds

    def signed(self, sign: Token, tree: Tree) -> Work[Term]:
        term = yield self._operand(tree)
        return applied("*", [-1, term]) if sign == "-" else term

    def sum(self, first: Tree, *rest: Any) -> Work[Term]:
        terms = [(yield self._operand(first))]
        for sign, tree in zip(rest[::2], rest[1::2], strict=True):
            terms.append((yield self.signed(sign, tree)))
        return applied("+", terms)

    def product(self, first: Tree, *rest: Any) -> Work[Term]:
        term = yield self._operand(first)
        for name, tree in zip(rest[::2], rest[1::2], strict=True):
            term = applied(str(name), [term, (yield self._operand(tree))])
        return term

    def call(self, token: Token, *trees: Tree) -> Work[Term]:
        function = token.lower()
        if function not in _FUNCTIONS:
            raise ValueError(f"unknown function {str(token)!r}: use one of {', '.join(_FUNCTIONS)}")
        terms = [self.scope.resolved(term) for term in (yield self._arguments(trees))]
        if function in _COUNTS:
            if not terms or trees[0].data == "generator":
                raise ValueError(f"{function} starts with how many, as in {function}(1, a, b)")
            return applied(_COUNTS[function], [applied("count", terms[1:]), terms[0]])
        if function == "abs" and len(terms) != 1:
            raise ValueError("abs takes one term")
        return applied("+" if function == "sum" else function, terms)
