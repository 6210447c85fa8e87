"""The backend whose exported graphs hold only standard operators, and so need no neurosym to run."""

from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.circuit.chain import ChainCircuit
from neurosym.engine import chain_scans, levelwise, ranking, tape_scans
from neurosym.engine.backend import Backend, Factors, Flows, Want, mean_log_from_flows, pull_back
from neurosym.engine.constants import is_exporting


def _unexported(query: str) -> Backend:
    if is_exporting():
        raise NotImplementedError(
            f"{query} cannot be exported to standard operators; decode(), mean, log_prob() and entropy() can"
        )
    return levelwise


class Portable:
    def flows(self, circuit: AnyCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
        if isinstance(circuit, ChainCircuit):
            log_value, leaves, weights = chain_scans.flows(circuit, factors, want)
        else:
            log_value, leaves, weights = tape_scans.flows(circuit, factors, want)
        leaves = pull_back(
            leaves, factors.leaves, want.gradients and want.leaves and factors.form.leaf_logits
        )
        of_logits = want.gradients and want.weights and factors.form.weight_logits
        return Flows(log_value, leaves, pull_back(weights, factors.weights, of_logits)).scaled(scale)

    def mean_log(self, circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
        return mean_log_from_flows(self.flows, circuit, factors)

    def tangents(self, circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
        return _unexported("a second derivative").tangents(circuit, factors, direction, scale)

    def states(self, circuit: AnyCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
        if draws is not None:
            return _unexported("sample()").states(circuit, factors, draws)
        if isinstance(circuit, ChainCircuit):
            log_value, best = chain_scans.states(circuit, factors, draw=False)
        else:
            log_value, best = tape_scans.best_state(circuit, factors)
        return log_value, best[None]

    def best_states(self, circuit: AnyCircuit, factors: Factors, k: int) -> tuple[Tensor, Tensor]:
        if isinstance(circuit, ChainCircuit):
            _unexported("topk() of a sequence")
            return ranking.best_states(circuit, factors, k)
        return tape_scans.best_states(circuit, factors, k)
