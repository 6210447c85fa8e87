"""Checks of the structure that queries need."""

import math
from typing import Any

import numpy as np
import torch

from neurosym import engine
from neurosym.circuit import Circuit
from neurosym.circuit.product import product
from neurosym.circuit.structure import properties
from neurosym.errors import CompileLimitError, IntractableError, UnsatisfiableError

_ENUMERATED_STATES = 1 << 16
_SQUARE_EDGES = 5_000_000


def check(model: Any) -> dict[str, bool]:
    """Whether a model or constraint is smooth, decomposable, structured, and provably deterministic."""
    circuit, domain = model.circuit, getattr(model, "domain", None)
    return properties(circuit) | {
        "deterministic": is_deterministic(circuit, domain.continuous if domain else [])
    }


def compatible(a: Any, b: Any) -> bool:
    """Whether two models or constraints split their variables alike, so that they can be multiplied."""
    try:
        product(a.circuit, b.circuit)
    except IntractableError:
        return False
    except UnsatisfiableError:
        pass
    return True


def is_deterministic(circuit: Circuit, continuous: list[int]) -> bool:
    """No state has two choices of edges exactly if squaring the circuit adds no choices."""
    if circuit.deterministic:
        return True
    # All Gaussians of a variable overlap, so they count as one leaf.
    nodes = np.arange(circuit.num_nodes)
    nodes[: circuit.one] -= circuit.leaf_states * np.isin(circuit.leaf_variables, continuous)
    plain = circuit.replace(left=nodes[circuit.left], right=nodes[circuit.right], columns=None, num_weights=0)
    try:
        return product(plain, plain, max_size=_SQUARE_EDGES).count() == plain.count()
    except (IntractableError, CompileLimitError):
        if math.prod(circuit.cardinalities.tolist()) > _ENUMERATED_STATES:
            return False
    return bool(
        engine.log_value(plain, engine.Factors(evidence=all_states(circuit.cardinalities))).max() < 0.5
    )


def all_states(cardinalities: Any) -> torch.Tensor:
    """`(states, variables)`, with the last variable changing fastest."""
    ranges = [torch.arange(int(size), dtype=torch.float64) for size in cardinalities]
    return torch.cartesian_prod(*ranges).view(-1, len(ranges))
