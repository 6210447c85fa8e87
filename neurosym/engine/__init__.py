"""The upward and downward passes over a circuit, on every device. No logic, no probability."""

from neurosym.engine.backend import (
    LEAVES,
    LEAVES_AND_WEIGHTS,
    LOG_VALUES,
    WEIGHTS,
    Factors,
    Flows,
    Form,
    logs_of_logits,
    on_device,
    ruled_out,
)
from neurosym.engine.dispatch import may_launch, use_backend, uses_triton
from neurosym.engine.passes import (
    best_state,
    best_states,
    choice_entropy,
    drawn_states,
    flows,
    log_value,
    total_flows,
)
from neurosym.engine.shortcut import Reduction, shortcut_loss, takes_shortcut

__all__ = [
    "LEAVES",
    "LEAVES_AND_WEIGHTS",
    "LOG_VALUES",
    "WEIGHTS",
    "Factors",
    "Flows",
    "Form",
    "Reduction",
    "best_state",
    "best_states",
    "choice_entropy",
    "drawn_states",
    "flows",
    "log_value",
    "logs_of_logits",
    "may_launch",
    "on_device",
    "ruled_out",
    "shortcut_loss",
    "takes_shortcut",
    "total_flows",
    "use_backend",
    "uses_triton",
]
