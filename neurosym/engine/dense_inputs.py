"""What the input regions of a dense circuit are given, on any device."""

import math

from torch import Tensor

from neurosym.circuit.dense import DenseCircuit
from neurosym.engine.backend import Factors, ruled_out


def allowed_leaves(circuit: DenseCircuit, factors: Factors) -> Tensor:
    """The leaves' log-values `(rows, leaves)`, with `-inf` for those that the evidence rules out."""
    template, logs = factors.template(), factors.leaf_logs()
    leaves = (template.new_zeros(1, circuit.one) if logs is None else logs).expand(len(template), -1)
    if factors.evidence is None:
        return leaves
    return leaves.masked_fill(ruled_out(circuit, factors.evidence), -math.inf)
