"""The term that the `semantic_loss` method adds to the cross-entropy."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from neurosym.distributions.encoding import Outputs
from neurosym.logic.constraint import Constraint
from neurosym.logic.parts import ConstraintParts
from neurosym.logic.rules import Rules
from neurosym.nn.agreement import AgreementLoss
from neurosym.nn.losses import ApproximateSemanticLoss, SemanticLoss
from neurosym.training.config import LossConfig
from neurosym.training.task import Layout, Split

_PSEUDOCOUNT = 0.5  # for the labels' frequencies


class RuleLoss(nn.Module):
    """Minus the log-probability of the whole rule: the constraint, and that no forbidden output is on."""

    def __init__(
        self,
        config: LossConfig,
        layout: Layout,
        rules: Constraint | Rules,
        clues: Constraint | None,
        y: Tensor,
    ) -> None:
        """`clues` takes the place of `rules`, and `y` has the training labels."""
        super().__init__()
        self.layout, self.clues = layout, clues
        rules = rules if clues is None else clues
        self.agreement: AgreementLoss | None = None
        if config.in_parts:
            written = rules.rules if isinstance(rules, Constraint) else rules
            self.semantic: nn.Module = ApproximateSemanticLoss(ConstraintParts(written))
            return
        assert isinstance(rules, Constraint)
        self.semantic = SemanticLoss(rules)
        if config.views == 2:
            frequencies = _frequencies(Outputs.of(rules), y) if config.balance else None
            self.agreement = AgreementLoss(rules, frequencies=frequencies)

    def forward(self, logits: Tensor, batch: Split) -> Tensor:
        """The mean over a batch of `RowBatches`, from the logits of its `x`."""
        given, of_forbidden = self._given(batch), logits.new_zeros(len(logits))
        if self.layout.allowed:
            # The rule holds if these are off, and the constraint holds given that.
            forbidden = self.layout.forbidden_in(batch.x)
            of_forbidden = softplus(logits).where(forbidden, 0).sum(1)
            logits = logits.masked_fill(forbidden, -math.inf)
        if self.agreement is None or len(logits) == len(batch.y):  # Validation rows have one view.
            return self.semantic(logits, given) + of_forbidden.mean()

        def views(values: Tensor) -> tuple[Tensor, ...]:
            return values.unflatten(0, (len(batch.y), -1))[:, 1:].chunk(2, 1)

        agreement = self.agreement(*views(logits), None if given is None else views(given)[0])
        return agreement + torch.add(*views(of_forbidden)).mean()

    def _given(self, batch: Split) -> Tensor | None:
        if self.clues is None:
            return self.layout.inputs_in(batch.x)
        assert batch.extra is not None
        return batch.extra[:, : len(self.clues.inputs)]


def _frequencies(outputs: Outputs, y: Tensor) -> Tensor:
    softmaxes = outputs.softmaxes
    return softmaxes.like_logits(softmaxes.log_values(outputs.frequency_logits(y, _PSEUDOCOUNT)).exp())
