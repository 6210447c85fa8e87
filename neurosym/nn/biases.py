"""Starting a network's last bias at the label frequencies."""

from torch import Tensor, nn


def last_bias(gate: nn.Module, width: int) -> Tensor:
    linear = [module for module in gate.modules() if isinstance(module, nn.Linear)]
    if not linear or linear[-1].bias is None or linear[-1].out_features != width:
        raise ValueError("init_bias needs a network that ends in a linear layer with a bias")
    return linear[-1].bias


def log_count(events: Tensor, pseudocount: float = 0.5) -> Tensor:
    """For each column of a mask `(rows, columns)`."""
    return (events.sum(0) + pseudocount).log()
