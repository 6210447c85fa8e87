"""The semantic loss of the rule that two views of a row have the same valid labels."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from neurosym.columns import Heads
from neurosym.distributions.constrained import ConstrainedBernoulli
from neurosym.distributions.encoding import Outputs
from neurosym.frames import Values
from neurosym.logic.constraint import Constraint
from neurosym.nn.losses import SemanticLoss

_BALANCING_ROUNDS = 3  # A batch has its frequencies only roughly, so they are not met exactly.
_BALANCING_STEP = 0.5
_RAREST = 1e-4  # It bounds the step for a state that no row has.


class BatchMean(nn.Module):
    """In each row's place, the mean over all rows. As a module, it can be shown other devices' rows."""

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(-1, values.shape[-1]).mean(0).expand_as(values)


class AgreementLoss(nn.Module):
    """Minus the log-probability that the outputs for two views of a row are equal, and keep the rules.

    The views may be two distortions of an image. One answer for all rows would agree too. `frequencies`,
    `(width,)` like `mean`, works against that: it says how common each label is, and in each batch the
    labels that fall short of that count for more. The loss may then be negative.

    >>> import torch, neurosym as ns
    >>> ns.AgreementLoss(ns.exactly(1, 2))(torch.zeros(8, 2), torch.zeros(8, 2))
    tensor(2.0794)
    """

    frequencies: Tensor | None

    def __init__(self, constraint: Constraint, *, frequencies: Tensor | ArrayLike | None = None) -> None:
        super().__init__()
        self.constraint, self.outputs = constraint, Outputs.of(constraint)
        self.semantic, self.batch_mean = SemanticLoss(constraint, "none"), BatchMean()
        if frequencies is not None:
            frequencies = torch.as_tensor(frequencies)
            if frequencies.shape != (constraint.width,):
                raise ValueError(
                    f"frequencies has shape {tuple(frequencies.shape)}, not ({constraint.width},)"
                )
            if not ((frequencies >= 0) & (frequencies <= 1)).all():
                raise ValueError("frequencies must lie between 0 and 1")
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, first: Heads, second: Heads, given: "Values | None" = None) -> Tensor:
        """The mean over rows. Each view's logits are `(..., width)`, or a dict of heads."""
        first, second = self.outputs.flatten(first, "first"), self.outputs.flatten(second, "second")
        if first.shape != second.shape:
            raise ValueError(f"the views have shapes {tuple(first.shape)} and {tuple(second.shape)}")
        # Given that two independent draws are equal, they are one draw from the sum of their logits.
        both = first + second
        if self.frequencies is not None:
            both = both + self._offsets(both.detach(), given, self.frequencies)
        of_rules = self.semantic(both, given)
        of_views = self._disagreement(first, second, both).where(of_rules != math.inf, 0)
        return (of_rules + of_views).mean()

    def _disagreement(self, first: Tensor, second: Tensor, both: Tensor) -> Tensor:
        """Minus the log-probability of equal draws. By Bayes' rule, any state of an output gives it."""
        of_first, of_second, if_equal = map(self.outputs.softmaxes.log_values, (first, second, both))
        by_state = (if_equal - of_first - of_second).where(if_equal != -math.inf, 0)
        return (if_equal.detach().exp() * by_state).sum(-1)

    def _offsets(self, logits: Tensor, given: "Values | None", frequencies: Tensor) -> Tensor:
        """For the logits, to bring the batch's labels nearer to the frequencies, as in Sinkhorn's scaling."""
        softmaxes, offsets = self.outputs.softmaxes, torch.zeros_like(logits)
        wanted = softmaxes.logits_for(softmaxes.all_states(frequencies.to(logits)) + _RAREST)
        for _ in range(_BALANCING_ROUNDS):
            found = self.batch_mean(ConstrainedBernoulli(self.constraint, logits + offsets, given).mean)
            offsets += _BALANCING_STEP * (
                wanted - softmaxes.logits_for(softmaxes.all_states(found) + _RAREST)
            )
        return offsets
