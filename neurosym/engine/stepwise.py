"""The backend of a `ChainCircuit`: the same step at each position, so that nothing is built for a length."""

from collections.abc import Iterator
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.circuit.chain import ChainCircuit
from neurosym.engine import chain_scans
from neurosym.engine.backend import Backend, Factors, Flows, Want, mean_log_from_flows
from neurosym.engine.cpu import chain_launch
from neurosym.engine.gpu import runs_kernels

_SPARSEST = 32  # entries of the CPU's dense step for each edge; an emptier one is faster edge by edge
_SMALL_STEP = 64**2  # entries that are cheap however empty they are
MANY_LABELS = 32  # From here on, a step in plain torch repays its launches, on a device without Triton.
_STEP_ELEMENTS = 1 << 26


class Stepwise:
    """What a step cannot do, or not exactly, goes to a backend that walks the step's edges."""

    def __init__(self, sparse: Backend) -> None:
        self.sparse = sparse

    def flows(self, circuit: AnyCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
        assert isinstance(circuit, ChainCircuit)
        if runs_kernels(factors.template()):
            return _kernels().flows(circuit, factors, want, scale)
        if _suits_scans(circuit, factors):
            parts = [chain_scans.flows(circuit, piece, want) for piece in _pieces(circuit, factors)]
            return Flows(*map(torch.cat, zip(*parts, strict=True))).scaled(scale)
        result = chain_launch.flows(circuit, factors, want, scale) if _suits_cpu(circuit, factors) else None
        return result or self.sparse.flows(circuit, factors, want, scale)

    def mean_log(self, circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
        return mean_log_from_flows(self.flows, circuit, factors)

    def tangents(self, circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
        assert isinstance(circuit, ChainCircuit)
        if runs_kernels(factors.template()):
            return _kernels().tangents(circuit, factors, direction, scale)
        return self.sparse.tangents(circuit, factors, direction, scale)

    def states(self, circuit: AnyCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
        assert isinstance(circuit, ChainCircuit)
        if runs_kernels(factors.template()):
            return _kernels().states(circuit, factors, draws)
        if _suits_scans(circuit, factors):
            rows, copies = len(factors.template()), max(draws or 1, 1)
            pieces = _pieces(circuit, factors.repeat(copies))
            parts = [chain_scans.states(circuit, piece, draws is not None) for piece in pieces]
            log_value, states = map(torch.cat, zip(*parts, strict=True))
            return log_value[:rows], states.view(copies, rows, -1)[:draws]
        result = chain_launch.states(circuit, factors, draws) if _suits_cpu(circuit, factors) else None
        return result or self.sparse.states(circuit, factors, draws)


@cache
def _kernels() -> ModuleType:
    """Triton is imported only where it runs."""
    from neurosym.engine.gpu import step_launch

    return step_launch


def _has_one_step(factors: Factors) -> bool:
    return factors.leaves is not None and (factors.weights is None or factors.weights.shape[0] == 1)


def _suits_cpu(circuit: ChainCircuit, factors: Factors) -> bool:
    is_full = circuit.link.num_nodes**2 <= max(_SMALL_STEP, _SPARSEST * circuit.link.num_edges)
    return is_full and _has_one_step(factors) and factors.template().is_cpu


def _suits_scans(circuit: ChainCircuit, factors: Factors) -> bool:
    if circuit.link.num_labels < MANY_LABELS:
        return False
    template = factors.template()
    return not template.is_cpu and len(template) > 0 and _has_one_step(factors)


def _pieces(circuit: ChainCircuit, factors: Factors) -> Iterator[Factors]:
    per_row = circuit.link.num_nodes * (circuit.link.num_labels + circuit.num_variables)
    return (piece for _, piece in factors.pieces(max(1, _STEP_ELEMENTS // per_row)))
