"""`Parameters`: a distribution's numbers, and their safer forms for when float32 is not enough."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neurosym import engine
from neurosym.distributions import precision
from neurosym.tensors import inspectable


class Origin(NamedTuple):
    """A network's logits, and how leaves or weights are made of them."""

    logits: Tensor
    make: Callable[[Tensor], engine.Factors]


class Parameters(NamedTuple):
    """The engine's factors with batch axes that broadcast, and the log-weights `(..., K)` of a mixture.

    In a mixture, the factors have a component axis before their last one. The `origin` is kept since a
    softmax of huge logits has already lost digits.
    """

    factors: engine.Factors
    mixing: Tensor | None = None
    origin: Origin | None = None

    @classmethod
    def of(
        cls,
        logits: Tensor,
        make: Callable[[Tensor], engine.Factors],
        evidence: Tensor | None,
        mixing: Tensor | None,
    ) -> "Parameters":
        leaves, weights, _, form = make(logits)
        return Parameters(engine.Factors(leaves, weights, evidence, form), mixing, Origin(logits, make))

    def observing(self, evidence: Tensor) -> "Parameters":
        """With other evidence, under which the leaves no longer add up to 1."""
        leaves, weights, _, form = self.factors
        form = engine.Form(form.leaf_logits, form.weight_logits)
        return Parameters(engine.Factors(leaves, weights, evidence, form), self.mixing, self.origin)

    def _remade(self, logits: Tensor, mixing: Tensor | None) -> "Parameters":
        assert self.origin is not None
        leaves, weights, _, _ = self.origin.make(logits)
        evidence = None if self.factors.evidence is None else self.factors.evidence.to(logits.dtype)
        return Parameters(engine.Factors(leaves, weights, evidence, self.factors.form), mixing)

    def in_float64(self) -> "Parameters":
        mixing = None if self.mixing is None else precision.tamed(self.mixing)
        if self.origin is None:
            return Parameters(self.factors.each(precision.doubled), mixing)
        logits = self.origin.logits
        is_tame = inspectable(logits) and precision.is_moderate(logits)
        return self._remade(precision.doubled(logits) if is_tame else precision.tamed(logits), mixing)

    def for_states(self) -> tuple["Parameters", Tensor | None]:
        """Without gradients, and without a network's infinities, which might leave a row no valid state.

        Also returns the size `(..., 1)` that stands in for those, if there are any.
        """
        mixing = None if self.mixing is None else self.mixing.detach()
        scores = [] if self.origin is None else [self.origin.logits, mixing]
        if all(precision.is_moderate(part) for part in scores if part is not None):
            if not torch.is_grad_enabled():
                return self, None
            return Parameters(self.factors.each(lambda matrix: matrix.detach()), mixing), None
        assert self.origin is not None
        if mixing is None:
            logits, size = precision.finite(self.origin.logits)
        else:  # Components are compared, so they need the same size.
            logits, mixing = precision.tamed(self.origin.logits.detach()), precision.tamed(mixing)
            largest = precision.stand_in(logits).amax(-2, keepdim=True)
            size = largest + precision.stand_in(mixing).unsqueeze(-1)
            logits, mixing = logits.clamp(-size, size), mixing.maximum(-size[..., 0])
        factors = self._remade(logits, mixing).factors
        return Parameters(factors.each(lambda matrix: matrix.detach()), mixing), size
