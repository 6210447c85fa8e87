"""Checks of the structure that queries need."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from neurosym import engine
from neurosym.circuit import Circuit
from neurosym.circuit.forcing import edges_force_apart
from neurosym.circuit.product import product
from neurosym.circuit.relabelling import rearranged
from neurosym.circuit.structure import properties
from neurosym.errors import CompileLimitError, IntractableError, UnsatisfiableError
from neurosym.logic.constraint import NamedCircuit
from neurosym.pc.model import ProbabilisticCircuit

_ENUMERATED_STATES = 1 << 16
_SQUARE_EDGES = 5_000_000


def check(model: NamedCircuit) -> dict[str, bool]:
    """Whether a model or constraint is smooth, decomposable, structured, and provably deterministic."""
    circuit = model.circuit.expanded()
    continuous = model.continuous if isinstance(model, ProbabilisticCircuit) else []
    return properties(circuit) | {"deterministic": is_deterministic(circuit, continuous)}


def compatible(a: NamedCircuit, b: NamedCircuit) -> bool:
    """Whether two models or constraints split the same variables alike, so that they can be multiplied."""
    try:
        match = b.variables.match(a.variables, whole=True)
    except ValueError:
        return False
    sizes = (
        b.circuit.cardinalities[np.argsort(match.columns)]
        if a.variables.output_columns.has_reals
        else a.variables.sizes
    )
    try:
        product(a.circuit.expanded(), rearranged(b.circuit.expanded(), match, sizes))
    except IntractableError:
        return False
    except UnsatisfiableError:
        pass
    return True


def is_deterministic(circuit: Circuit, continuous: list[int]) -> bool:
    """No state has two choices of edges exactly if squaring the circuit adds no choices."""
    if circuit.deterministic:
        return True
    if not continuous and edges_force_apart(circuit):  # It spares the square, which pairs all rival nodes.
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
    log_choices = engine.log_value(plain, engine.Factors(evidence=all_states(circuit.cardinalities.tolist())))
    return bool(log_choices.max() < math.log(1.5))


def all_states(cardinalities: Sequence[int]) -> torch.Tensor:
    """`(states, variables)`, with the last variable changing fastest."""
    ranges = [torch.arange(int(size), dtype=torch.float64) for size in cardinalities]
    return torch.cartesian_prod(*ranges).view(-1, len(ranges))
