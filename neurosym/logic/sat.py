"""Questions that a SAT solver answers without compiling: conflicts, and good solutions."""

import threading
import time
from collections.abc import Sequence

from pysat.solvers import Solver

from neurosym.circuit import Limits
from neurosym.compiler.formula import Formula, Gate

_SOLVER = "glucose4"
_CONFLICTS_BETWEEN_CHECKS = 2_000


class Reasoner:
    """A solver in which each gate's literal equals the gate, so that rules can be assumed or left out."""

    def __init__(self, formula: Formula, limits: Limits) -> None:
        self.formula, self.limits = formula, limits
        self.true = self._last = formula.num_variables + len(formula.gates) + 1
        self.clauses: list[list[int]] = [[self.true]]
        for literal, gate in enumerate(formula.gates, formula.num_variables + 1):
            if gate.is_clause:
                self.clauses += [[-literal, *gate.literals], *([literal, -x] for x in gate.literals)]
            else:
                self._encode_sum(literal, gate)
        self.solver = Solver(name=_SOLVER, bootstrap_with=self.clauses)
        self.rules = list(dict.fromkeys(literal for _, literal in formula.rules))

    def _encode_sum(self, literal: int, gate: Gate) -> None:
        """A decision diagram, with a variable for "the gate holds from this partial sum on"."""
        remaining, states = sum(gate.weights), dict[int, int]()

        def state(total: int) -> int:
            if total > gate.high or total + remaining < gate.low:
                return -self.true
            if gate.low <= total and total + remaining <= gate.high:
                return self.true
            if total not in states:
                self._last += 1
                states[total] = self._last
            return states[total]

        root = state(0)
        self.clauses += [[-literal, root], [literal, -root]]
        for x, weight in zip(gate.literals, gate.weights, strict=True):
            current, states, remaining = states, {}, remaining - weight
            for total, node in current.items():
                off, on = state(total), state(total + weight)
                self.clauses += [[x, -node, off], [x, node, -off], [-x, -node, on], [-x, node, -on]]
                self.limits.check(4 * len(self.clauses), "checking for a solution")

    def satisfiable(self, assumptions: Sequence[int]) -> bool:
        while True:  # Short slices keep the time limit and Ctrl-C working.
            self.solver.conf_budget(_CONFLICTS_BETWEEN_CHECKS)
            if (answer := self.solver.solve_limited(assumptions, expect_interrupt=True)) is not None:
                return bool(answer)
            self.limits.check(stage="checking for a solution")

    def conflict(self, facts: Sequence[int] = ()) -> list[str]:
        """Rules that cannot hold with the facts, none of them needlessly; empty if all can hold."""
        if self.satisfiable([*facts, *self.rules]):
            return []
        core = set(self.solver.get_core())
        needed, doubtful = list[int](), [rule for rule in self.rules if rule in core]
        while doubtful:
            self.limits.check(stage="finding the conflicting rules")
            rule = doubtful.pop()
            if self.satisfiable([*facts, *needed, *doubtful]):
                needed.append(rule)
            else:
                core = set(self.solver.get_core())
                doubtful = [other for other in doubtful if other in core]
        texts = {literal: text for text, literal in reversed(self.formula.rules)}
        return [texts[rule] for rule in reversed(needed)]

    def improve(self, scores: Sequence[float], facts: Sequence[int], seconds: float) -> list[bool] | None:
        """Values for the first variables, with as high a sum of true ones' scores as time allows.

        Returns `None` if the facts admit no solution.
        """
        deadline, hard = time.monotonic() + seconds, [*facts, *self.rules]
        wishes = [v + 1 if scores[v] > 0 else -v - 1 for v in range(len(scores))]
        wishes.sort(key=lambda wish: -abs(scores[abs(wish) - 1]))
        self.solver.set_phases(wishes)
        if not self.satisfiable(hard):
            return None
        models = [self.solver.get_model()]
        kept = wishes.copy()
        while time.monotonic() < deadline:  # Give up the weakest wish of each conflict.
            self.solver.conf_budget(_CONFLICTS_BETWEEN_CHECKS)
            answer = self.solver.solve_limited(hard + kept, expect_interrupt=True)
            if answer is not False:
                models += [self.solver.get_model()] if answer else []
                break
            core = set(self.solver.get_core())
            kept.remove(next(wish for wish in reversed(kept) if wish in core))
        if len(kept) < len(wishes) and time.monotonic() < deadline:
            models += self._optimise(scores, wishes, hard, deadline)
        solutions = [[literal > 0 for literal in model[: len(scores)]] for model in models]
        return max(solutions, key=lambda bits: sum(s for s, bit in zip(scores, bits, strict=True) if bit))

    def _optimise(
        self, scores: Sequence[float], wishes: list[int], hard: list[int], deadline: float
    ) -> list[list[int]]:
        """The MaxSAT optimum, if it is found in time."""
        from pysat.examples.rc2 import RC2Stratified
        from pysat.formula import WCNF

        problem = WCNF()
        problem.nv, problem.hard = self._last, self.clauses + [[literal] for literal in hard]
        unit = max(map(abs, scores)) / 2**30 or 1.0
        for wish in wishes:
            problem.append([wish], weight=1 + round(abs(scores[abs(wish) - 1]) / unit))
        with RC2Stratified(problem, solver=_SOLVER) as search:
            timer = threading.Timer(deadline - time.monotonic(), search.interrupt)
            timer.start()
            try:
                model = search.compute(expect_interrupt=True)
            finally:
                timer.cancel()
                timer.join()
        return [model] if model else []
