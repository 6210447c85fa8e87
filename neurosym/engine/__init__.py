"""The upward and downward passes over a circuit, on every device. No logic, no probability."""

from neurosym.engine.backend import Factors, log_values
from neurosym.engine.dispatch import use_backend
from neurosym.engine.passes import (
    best_state,
    best_states,
    choice_entropy,
    drawn_states,
    flows,
    log_value,
    ruled_out,
    total_flows,
)

__all__ = [
    "Factors",
    "best_state",
    "best_states",
    "choice_entropy",
    "drawn_states",
    "flows",
    "log_value",
    "log_values",
    "ruled_out",
    "total_flows",
    "use_backend",
]
