"""The weight of a semantic loss beside a supervised one."""

import math

import torch
from torch import Tensor, nn

STRENGTH = 3.0
_MEASURED_STEPS = 10  # A scale that followed the losses would fade as the labelled rows are learnt.
_LEAST_SEMANTIC = 1.0  # in nats. Rules that nearly hold from the start need no huge weight.


class RampedSum(nn.Module):
    """`supervised + weight * semantic`, with a weight that rises from zero and sets its own scale.

    A network that meets the rules before it knows the task settles on some valid output and stays there. So
    the weight rises in a line for `steps` calls, for which half of all the training steps is a good choice.
    It ends at `strength` times the ratio of the two losses over the first ten calls, and at most at
    `strength`. So it follows a supervised loss that is scaled down. With `weight`, it ends there instead.

    Calls in `eval()` mode or without gradients do not count, and use the full weight, so that validation
    losses can be compared. The progress is in `state_dict()`.

    >>> import torch, neurosym as ns
    >>> total = ns.RampedSum(steps=2)
    >>> [total(torch.tensor(1.0), torch.tensor(6.0)).item() for _ in range(4)]
    [1.0, 2.5, 4.0, 4.0]
    """

    def __init__(self, steps: int, *, strength: float = STRENGTH, weight: float | None = None) -> None:
        super().__init__()
        for name, value in (("steps", steps), ("strength", strength), ("weight", weight or 0)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {value}")
        self.steps, self.strength, self._fixed = steps, strength, weight
        # Plain numbers, as a buffer would be cast with the network, and read across the device at each step.
        self._calls, self._measured, self._supervised, self._semantic = 0, 0, 0.0, 0.0

    @property
    def full_weight(self) -> float:
        """Where the ramp ends. It is 1 if there was no supervised loss to measure."""
        if self._fixed is not None:
            return self._fixed
        if self._supervised == 0:
            return 1.0
        ratio = self._supervised / max(self._semantic, _LEAST_SEMANTIC * self._measured)
        return self.strength * min(ratio, 1)

    @property
    def weight(self) -> float:
        return self.full_weight * (self._calls / self.steps if self._calls < self.steps else 1)

    def forward(self, supervised: Tensor | float, semantic: Tensor | float) -> Tensor:
        """Each loss is one number. A batch without labelled rows, or without the others, may pass 0."""
        if torch.compiler.is_compiling():  # It would compile again for each new weight.
            return torch.compiler.disable(self._sum)(supervised, semantic)
        return self._sum(supervised, semantic)

    def _sum(self, supervised: Tensor | float, semantic: Tensor | float) -> Tensor:
        supervised, semantic = torch.as_tensor(supervised), torch.as_tensor(semantic)
        if supervised.ndim or semantic.ndim:
            shapes = f"{tuple(supervised.shape)} and {tuple(semantic.shape)}"
            raise ValueError(f"each loss must be one number, such as a mean; got shapes {shapes}")
        if not (self.training and torch.is_grad_enabled()):
            return _weighted(supervised, semantic, self.full_weight)
        if self._fixed is None and self._measured < _MEASURED_STEPS:
            self._measure(abs(supervised.item()), semantic.item())
        weight = self.weight
        self._calls += 1
        return _weighted(supervised, semantic, weight)

    def _measure(self, supervised: float, semantic: float) -> None:
        if math.isfinite(supervised + semantic):
            self._measured += 1
            self._supervised += supervised
            self._semantic += semantic

    def get_extra_state(self) -> Tensor:
        return torch.tensor(
            [self._calls, self._measured, self._supervised, self._semantic], dtype=torch.float64
        )

    def set_extra_state(self, state: Tensor) -> None:
        calls, measured, self._supervised, self._semantic = state.tolist()
        self._calls, self._measured = int(calls), int(measured)

    def extra_repr(self) -> str:
        return f"steps={self.steps}, weight={self.weight:.3g}"


def _weighted(supervised: Tensor, semantic: Tensor, weight: float) -> Tensor:
    """At weight 0, an infinite loss does not give NaN."""
    return supervised + weight * (semantic if weight else semantic.nan_to_num(posinf=0))
