"""Answers by enumeration, which share no code with the engine."""

import itertools
import random

import torch

import neurosym as ns


def all_states(n):
    return torch.tensor(list(itertools.product([0.0, 1.0], repeat=n)), dtype=torch.float64)


def clauses_hold(clauses, states):
    valid = torch.ones(len(states), dtype=torch.bool)
    for clause in clauses:
        valid &= torch.stack([states[:, abs(x) - 1] == (x > 0) for x in clause]).any(0)
    return valid


def random_clauses(seed, n, count):
    """Clauses with a planted solution."""
    rng = random.Random(seed)
    planted, clauses = [rng.choice([-v, v]) for v in range(1, n + 1)], []
    while len(clauses) < count:
        clause = [rng.choice([-v, v]) for v in rng.sample(range(1, n + 1), rng.choice([2, 3, 3]))]
        clauses += [clause] if set(clause) & set(planted) else []
    return clauses


def random_constraint(seed, outputs, inputs=0, count=None):
    """A constraint, and which of `all_states(outputs + inputs)` are valid."""
    n = outputs + inputs
    clauses = random_clauses(seed, n, count or n)
    constraint = ns.Constraint.from_clauses(clauses, n, inputs=range(outputs + 1, n + 1))
    return constraint, clauses_hold(clauses, all_states(n))


def circuit_values(circuit, states, weights=None):
    """The circuit's value at each state, `(..., states)`, for plain weights `(..., weights)`."""
    sizes = enumerate(circuit.cardinalities)
    values = [(states[:, v] == state).double() for v, size in sizes for state in range(size)] + [1.0]
    for first, end in itertools.pairwise(circuit.starts):
        values.append(
            sum(
                values[circuit.left[e]]
                * values[circuit.right[e]]
                * (weights[..., circuit.columns[e], None] if circuit.columns[e] >= 0 else 1)
                for e in range(first, end)
            )
        )
    return values[-1]


def solutions(constraint):
    """The valid states, outputs then inputs, as a set of tuples."""
    states = all_states(len(constraint.names))
    values = circuit_values(constraint.circuit, states)
    assert values.max() == 1, "the circuit is not deterministic"
    assert constraint.model_count() == values.sum(), "the circuit is not smooth"
    return {tuple(map(int, state)) for state in states[values > 0].tolist()}


def states_where(n, predicate):
    return {state for state in itertools.product([0, 1], repeat=n) if predicate(*state)}


def index_of(states):
    """Each state's row in `all_states`."""
    return (states.cpu().long() * 2 ** torch.arange(states.shape[-1] - 1, -1, -1)).sum(-1)


def assert_fits(samples, probabilities):
    """A chi-squared test at the 1e-4 level of state indices against a table, with rare states pooled."""
    counts = torch.bincount(samples, minlength=len(probabilities)).double()
    expected = probabilities.detach() * len(samples)
    assert counts[expected == 0].sum() == 0
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    statistic = ((counts - expected) ** 2 / expected.clamp(min=5)).sum()
    assert torch.special.gammaincc(torch.tensor(len(counts) / 2).double(), statistic / 2) > 1e-4
