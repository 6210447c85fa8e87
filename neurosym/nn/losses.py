"""Losses that need rules, and no labels."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from neurosym import engine
from neurosym.circuit import AnyCircuit
from neurosym.columns import Heads
from neurosym.distributions import precision
from neurosym.distributions.encoding import Outputs
from neurosym.distributions.sequence import Positions
from neurosym.engine import Reduction
from neurosym.engine.constants import is_exporting
from neurosym.engine.passes import Context, last_derivative
from neurosym.frames import Values
from neurosym.logic.automata.automaton import Automaton
from neurosym.logic.constraint import Constraint
from neurosym.logic.grouping import Classes
from neurosym.logic.parts import ConstraintParts
from neurosym.nn.lumping import Lumping
from neurosym.tensors import broadcast, inspectable, is_transformed, widen

# In float64 this changes no gradient that float32 can hold, and its square still does not underflow.
_INFINITESIMAL = 1e-150
_HARMLESS = 0.5  # as a logit and as a probability, in place of what a mask hides
# Each output adds up to 1e-7 of rounding in float32, which stays under 1% of a loss of this size.
_SMALLEST_EXACT_PER_OUTPUT = 2e-5


class _ConstraintLoss(nn.Module):
    _is_entropy: bool

    def __init__(
        self,
        constraint: Constraint | Automaton,
        reduction: Reduction = "mean",
        *,
        classes: Classes | None = None,
        from_probabilities: bool = False,
    ) -> None:
        """`classes` groups Boolean outputs into softmaxes: one size for all, or a list of sizes.

        With `from_probabilities`, the network's outputs are probabilities rather than logits.
        """
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        self._lumping: Lumping | None = None
        if not isinstance(constraint, Automaton):
            self.encoding = Outputs.of(constraint, classes)
            # States that the rules treat alike still add to the entropy.
            self._lumping = None if self._is_entropy else Lumping.of(self.encoding)
        self.constraint, self.reduction, self.from_probabilities = constraint, reduction, from_probabilities

    def forward(
        self,
        logits: Heads,
        given: "Values | None" = None,
        *,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """`logits` is `(..., width)` or a dict of heads. `given` is `(..., inputs)`, or comes by name.

        `weight` scales each row's loss. Rows where `mask` is false may hold anything: they have no loss,
        and do not count towards the mean. For an automaton, `logits` is `(..., T, labels)`, and `mask`,
        `(..., T)`, leaves out positions.
        """
        encoding: Outputs
        if isinstance(self.constraint, Automaton):
            if given is not None or not isinstance(logits, Tensor):
                raise ValueError(
                    "an automaton takes one tensor of logits, and no inputs; name the mask: mask="
                )
            encoding = positions = Positions.like(self.constraint, logits)
            outputs, inputs, mask = widen(logits).flatten(-2), positions.checked_mask(mask, logits), None
        else:
            encoding = self.encoding
            outputs = encoding.flatten(logits, "probabilities" if self.from_probabilities else "logits")
            if mask is not None:
                mask = _per_row(mask, outputs.shape[:-1], "mask").bool()
                outputs = outputs.where(mask.unsqueeze(-1), _HARMLESS)
            inputs = encoding.variables.known_inputs(given, outputs, mask)
        if weight is None and mask is None:
            return self._of_outputs(encoding, outputs, inputs, self.reduction)
        losses = self._of_outputs(encoding, outputs, inputs, "none")
        if weight is not None:
            weight = _per_row(weight, losses.shape, "weight")
            losses = losses.where(weight != 0, 0) * weight
        if mask is not None:
            losses = losses.where(mask, 0)
            if self.reduction == "mean":
                return losses.sum() / mask.expand_as(losses).sum().clamp(min=1)
        return _reduced(losses, self.reduction)

    def _of_outputs(
        self, encoding: Outputs, outputs: Tensor, inputs: Tensor | None, reduction: Reduction
    ) -> Tensor:
        loss = None if self.from_probabilities else self._by_shortcut(encoding, outputs, inputs, reduction)
        if loss is not None:
            return loss
        outputs = _without_padding(encoding, outputs, inputs)
        if self.from_probabilities:
            losses = self._of_probabilities(encoding, outputs, inputs)
        elif inspectable(outputs) and not engine.uses_triton(outputs):
            losses = self._corrected(self._of_logits(encoding, outputs, inputs), encoding, outputs, inputs)
        else:
            losses = self._unseen(encoding, outputs, inputs)
        return _reduced(losses, reduction)

    def _by_shortcut(
        self, encoding: Outputs, logits: Tensor, inputs: Tensor | None, reduction: Reduction
    ) -> Tensor | None:
        lumped = encoding if self._lumping is None else self._lumping.outputs
        if not engine.takes_shortcut(lumped.support, logits):
            return None

        def by_passes(own: Tensor, known: Tensor | None) -> Tensor:
            leaves = lumped.independent(_without_padding(lumped, own, known).double(), known)
            return _reduced(self._of_leaves(lumped, leaves), reduction).to(own)

        if self._lumping is not None:
            logits = self._lumping.logits(logits)
        return engine.shortcut_loss(
            lumped.support, lumped.layout, logits, inputs, self._is_entropy, reduction, by_passes
        )

    def _of_rows(self, circuit: AnyCircuit, factors: engine.Factors) -> Tensor:
        """The loss of each row of the engine's leaves."""
        raise NotImplementedError

    def _of_leaves(self, encoding: Outputs, factors: engine.Factors) -> Tensor:
        """The same for leaves with any batch axes."""
        leaves, circuit = factors.leaves, encoding.support
        assert leaves is not None and circuit is not None
        if leaves.dim() == 2:  # On small circuits, two reshapes would be a tenth of the call.
            return self._of_rows(circuit, factors)
        rows = engine.Factors(leaves.reshape(-1, leaves.shape[-1]), None, None, factors.form)
        return self._of_rows(circuit, rows).view(leaves.shape[:-1])

    def _of_logits(self, encoding: Outputs, logits: Tensor, inputs: Tensor | None) -> Tensor:
        if self._lumping is not None:
            encoding, logits = self._lumping.outputs, self._lumping.logits(logits)
        return self._of_leaves(encoding, encoding.independent(logits, inputs))

    def _in_float64(self, encoding: Outputs, logits: Tensor, inputs: Tensor | None) -> Tensor:
        return _non_negative(self._of_logits(encoding, logits, None if inputs is None else inputs.to(logits)))

    def _unseen(self, encoding: Outputs, logits: Tensor, inputs: Tensor | None) -> Tensor:
        """Without a look at the losses, any row may need float64."""
        raise NotImplementedError

    def _corrected(self, losses: Tensor, encoding: Outputs, logits: Tensor, inputs: Tensor | None) -> Tensor:
        """Rows whose loss is too near zero for float32, or comes from a broken mask, are done again."""
        values = losses.detach().numpy()
        smallest = _SMALLEST_EXACT_PER_OUTPUT * encoding.num_outputs if values.dtype == np.float32 else 0
        if smallest <= values.min(initial=math.inf) and values.max(initial=0) < precision.ABSORBING:
            return losses
        doubtful = torch.from_numpy(
            np.asarray((values < smallest) | ((values >= precision.ABSORBING) & (values < math.inf)))
        )
        own_logits = logits.expand(*losses.shape, -1)[doubtful]
        own_inputs = None if inputs is None else inputs.expand(*losses.shape, -1)[doubtful]
        again = self._in_float64(encoding, precision.tamed(own_logits), own_inputs).to(losses)
        # Taming a mask keeps the gradient, but would shrink the loss.
        first = losses.detach()[doubtful]
        return losses.masked_scatter(
            doubtful, again.where(first < precision.ABSORBING, first + (again - again.detach()))
        )

    def _of_probabilities(self, encoding: Outputs, probabilities: Tensor, inputs: Tensor | None) -> Tensor:
        if inspectable(probabilities) and ((probabilities < 0) | (probabilities > 1)).any():
            raise ValueError(
                "probabilities must lie between 0 and 1; for logits, leave out from_probabilities"
            )

        def loss(values: Tensor, floor: float) -> Tensor:
            leaves = (encoding.softmaxes.all_states(values) + floor).log()
            return self._of_leaves(encoding, engine.Factors(encoding.with_inputs(leaves, inputs)))

        exact = _non_negative(loss(precision.doubled(probabilities.detach()), 0)).to(probabilities)
        if not (is_transformed() or (torch.is_grad_enabled() and probabilities.requires_grad)):
            return exact
        # The gradient is a flow over its probability, so at zero it has to be taken as a limit.
        nearby = loss(_OnceDifferentiable.apply(probabilities.double()), _INFINITESIMAL)
        return exact + (nearby - nearby.detach()).to(exact).where(exact != math.inf, 0)

    def extra_repr(self) -> str:
        return f"{self.constraint}, reduction={self.reduction!r}"


class SemanticLoss(_ConstraintLoss):
    """Minus the log-probability that independent outputs satisfy the constraint (Xu et al., 2018).

    >>> import torch, neurosym as ns
    >>> ns.SemanticLoss(ns.exactly(1, 3))(torch.zeros(8, 3))
    tensor(0.9808)
    """

    _is_entropy = False

    def _of_rows(self, circuit: AnyCircuit, factors: engine.Factors) -> Tensor:
        return -engine.log_value(circuit, factors)

    def _unseen(self, encoding: Outputs, logits: Tensor, inputs: Tensor | None) -> Tensor:
        if encoding.takes_logits and engine.uses_triton(logits) and not is_exporting():
            return self._of_logits(encoding, logits, inputs)
        return self._in_float64(encoding, precision.doubled(logits), inputs).to(logits)


class EntropyLoss(_ConstraintLoss):
    """The entropy of independent outputs given the constraint (Ahmed et al., UAI 2022).

    It pushes a network to commit to one of the valid outputs. It is called like `SemanticLoss`.
    """

    _is_entropy = True

    def _of_rows(self, circuit: AnyCircuit, factors: engine.Factors) -> Tensor:
        total, entropy = engine.choice_entropy(circuit, factors)
        if inspectable(total) and precision.cancels(total, entropy):
            return engine.choice_entropy(circuit, factors.each(precision.tamed))[1].to(entropy)
        return entropy

    def _unseen(self, encoding: Outputs, logits: Tensor, inputs: Tensor | None) -> Tensor:
        return self._in_float64(encoding, precision.tamed(logits), inputs).to(logits)


class ApproximateSemanticLoss(nn.Module):
    """The sum of the semantic losses of overlapping parts, called like `SemanticLoss`.

    It is zero exactly where the true loss is, but is no bound on it.
    """

    copied_logits: Tensor
    copied_inputs: Tensor

    def __init__(
        self, parts: ConstraintParts, reduction: Reduction = "mean", *, from_probabilities: bool = False
    ) -> None:
        super().__init__()
        self.parts = parts
        self.joined = SemanticLoss(parts.joined, reduction, from_probabilities=from_probabilities)
        for name in ("copied_logits", "copied_inputs"):
            self.register_buffer(name, torch.tensor(getattr(parts, name), dtype=torch.long), persistent=False)

    def forward(
        self,
        logits: Heads,
        given: "Values | None" = None,
        *,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        flat = widen(self.parts.output_columns.flat_logits(logits, "logits"))
        if given is not None and self.parts.inputs:
            given = self.parts.input_columns.tensor(given, "given")
        # Checked here, a wrong input is named as the user knows it.
        self.parts.known_inputs(given, flat, None if mask is None else mask.bool())
        inputs = None
        if isinstance(given, Tensor) and self.parts.copied_inputs:
            inputs = given.index_select(-1, self.copied_inputs.to(given.device))
        copies = flat.index_select(-1, self.copied_logits.to(flat.device))
        return self.joined(copies, inputs, weight=weight, mask=mask)


def _without_padding(encoding: Outputs, outputs: Tensor, inputs: Tensor | None) -> Tensor:
    """The inputs of sequences are their mask, and what it hides may be anything."""
    if inputs is None or not isinstance(encoding, Positions):
        return outputs
    by_position = outputs.unflatten(-1, (-1, len(encoding.automaton.labels)))
    return by_position.where(inputs.bool().unsqueeze(-1), _HARMLESS).flatten(-2)


def _reduced(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()


def _non_negative(losses: Tensor) -> Tensor:
    """Rounding may end just below zero. The gradient stays."""
    return losses - losses.detach().clamp(max=0)


def _per_row(values: Tensor, rows: torch.Size, what: str) -> Tensor:
    if broadcast(values.shape, rows) != rows:
        raise ValueError(f"{what} has shape {tuple(values.shape)}, but the rows have shape {tuple(rows)}")
    return values


class _OnceDifferentiable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor], output: Tensor) -> None:
        """Nothing is kept."""

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> Tensor:
        return last_derivative(upstream, "a loss on probabilities has one derivative; pass logits for two")
