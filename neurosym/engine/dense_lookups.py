"""Input regions in plain torch, where every variable is observed: a row only looks up its states' weights."""

import torch
from torch import Tensor

from neurosym.circuit.dense import DenseCircuit, Step
from neurosym.engine.backend import Factors, on_device

# With fewer states or rows, a product with one-hot rows costs less than putting the weights in order.
_LEAST_STATES, _LEAST_ROWS = 8, 32


def suits_lookups(circuit: DenseCircuit, factors: Factors) -> bool:
    evidence = factors.evidence
    if factors.leaves is not None or evidence is None or len(evidence) < _LEAST_ROWS:
        return False
    if circuit.one < _LEAST_STATES * circuit.num_variables:
        return False
    last_states = on_device(circuit, "cardinalities", evidence.device) - 1
    return torch.equal(evidence, evidence.floor().clamp_(min=0).clamp_(max=last_states.to(evidence)))


class Lookups:
    """Each input step's log-weights and flows as `(regions * states, units)`, so that a state is one row."""

    def __init__(self, circuit: DenseCircuit, log_weights: Tensor) -> None:
        inputs = [step for step in circuit.steps if step.kind == "input"]
        self._logs = {step: log_weights[step.weights].view(step.shape).mT.flatten(0, 1) for step in inputs}
        self._flows: dict[Step, Tensor] = {}

    def read(self, step: Step, evidence: Tensor, log_values: Tensor) -> Tensor:
        """Fills `log_values`, `(regions, rows, units)`. Returns the places that they came from."""
        regions, units, states = step.shape
        observed = evidence.T[on_device(step, "variables", evidence.device)].long()
        firsts = states * torch.arange(regions, device=evidence.device)
        places = (firsts[:, None] + observed).flatten()
        torch.index_select(self._logs[step], 0, places, out=log_values.view(-1, units))
        return places

    def count(self, step: Step, places: Tensor, flows: Tensor) -> None:
        if step not in self._flows:
            self._flows[step] = torch.zeros_like(self._logs[step])
        self._flows[step].index_add_(0, places, flows.flatten(0, 1))

    def write_flows(self, totals: Tensor) -> None:
        """Into their places among all the weights' flows."""
        for step, flows in self._flows.items():
            regions, units, states = step.shape
            totals[step.weights].view(step.shape).copy_(flows.view(regions, states, units).mT)
