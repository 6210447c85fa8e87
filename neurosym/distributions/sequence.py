"""`ConstrainedSequence`: a linear-chain CRF whose sequences an automaton accepts."""

import math
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from neurosym import engine
from neurosym.circuit.chain import ChainCircuit
from neurosym.distributions.circuit_distribution import CircuitDistribution
from neurosym.distributions.encoding import Encoding, Outputs
from neurosym.distributions.parameters import Origin, Parameters
from neurosym.distributions.softmaxes import Choice, Softmaxes
from neurosym.engine.constants import computed
from neurosym.logic.automata.automaton import SKIPPED, UNKNOWN, Automaton, Sequences
from neurosym.states import Discrete
from neurosym.tensors import broadcast, inspectable, is_traced, same_shape, widen
from neurosym.variables import Variables


class Positions(Outputs):
    """An automaton's sequences of one length, with a softmax at each position. Its inputs are the mask.

    No query needs a name for each position, so the length may be symbolic.
    """

    support: ChainCircuit

    def __init__(self, automaton: Automaton, length: int) -> None:
        self.automaton, self.support = automaton, ChainCircuit(computed(automaton, "link"), length)
        count = len(automaton.labels)
        self.softmaxes = Softmaxes([(Choice(count, count), length)])
        self._inputs = Softmaxes([])
        self._checks_lengths = not (is_traced() or automaton.accepted_lengths(length).all())

    @property
    def num_outputs(self) -> int:
        return self.support.num_variables

    @cached_property
    def with_skips(self) -> Variables:
        names = [f"position {position}" for position in range(self.num_outputs)]
        return Variables(names, (), dict.fromkeys(names, Discrete((*self.automaton.labels, SKIPPED))))

    @classmethod
    def like(cls, automaton: Automaton, logits: Tensor) -> "Positions":
        if not isinstance(automaton, Automaton):
            raise TypeError(f"expected a neurosym.Automaton, got {type(automaton).__name__}")
        count = len(automaton.labels)
        if logits.dim() < 2 or logits.shape[-1] != count or logits.shape[-2] == 0:
            raise ValueError(
                f"logits have shape {tuple(logits.shape)}, but must end in (T, {count} labels), T > 0"
            )
        if is_traced():
            return cls(automaton, logits.shape[-2])
        latest = automaton.encodings.get("positions")
        if latest is None or latest.num_outputs != logits.shape[-2]:
            latest = automaton.encodings["positions"] = cls(automaton, logits.shape[-2])
        return latest

    def checked_mask(self, mask: Tensor | None, logits: Tensor) -> Tensor | None:
        """As bools `(..., T)`, once the automaton is known to accept each row's length."""
        shape = logits.shape[:-1]
        if mask is not None:
            mask = _as_bools(torch.as_tensor(mask, device=logits.device))
            if not same_shape(mask.shape, shape) and (
                mask.shape[-1:] != shape[-1:] or broadcast(mask.shape, shape) != shape
            ):
                raise ValueError(f"the mask has shape {tuple(mask.shape)}, but the positions {tuple(shape)}")
        if self._checks_lengths and (mask is None or inspectable(mask)):
            self.automaton.require_lengths(shape[-1] if mask is None else mask.sum(-1).numpy())
        return mask

    def with_inputs(self, leaves: Tensor, inputs: Tensor | None) -> Tensor:
        return _with_skips(torch.unflatten(leaves, -1, (-1, len(self.automaton.labels))), inputs)


def _with_skips(by_position: Tensor, mask: Tensor | None) -> Tensor:
    """Flat leaves, with one more at each position: the only open one where the mask is false."""
    leaves = pad(by_position, (0, 1), value=-math.inf)
    if mask is not None:
        make = _only_skipping if is_traced() else _cached_only_skipping
        leaves = leaves.where(
            _as_bools(mask).unsqueeze(-1), make(by_position.shape[-1], leaves.dtype, leaves.device)
        )
    return leaves.flatten(-2)


def _as_bools(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    if inspectable(mask) and (mask != mask.bool()).any():
        raise ValueError("the mask must be 1 or true where a position counts, and 0 or false elsewhere")
    return mask.bool()


def _only_skipping(labels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # An inference tensor would break later training.
        return pad(torch.zeros(1, dtype=dtype, device=device), (labels, 0), value=-math.inf)


_cached_only_skipping = cache(_only_skipping)


class _Tags(Encoding):
    """A value is a label's position, -1 for unknown, and -100 where the mask is false."""

    def __init__(self, positions: Positions, mask: Tensor | None) -> None:
        self.positions, self.support = positions, positions.support
        self.automaton, self.mask, self.count = positions.automaton, mask, len(positions.automaton.labels)

    @property
    def variables(self) -> Variables:  # type: ignore[override]
        return self.positions.with_skips

    @property
    def num_outputs(self) -> int:
        return self.positions.num_outputs

    @property
    def has_reals(self) -> bool:
        return False

    def _labels(self, value: Sequences, like: Tensor) -> Tensor:
        labels = value if isinstance(value, Tensor) else self.automaton.encode(value)
        if labels.shape[-1:] != (self.num_outputs,):
            length = self.num_outputs
            raise ValueError(f"the labels have shape {tuple(labels.shape)}, but there are {length} positions")
        return labels.detach().to(like)

    def evidence(self, value: Sequences, like: Tensor, partial: bool = False) -> Tensor:  # type: ignore[override]
        labels = self._labels(value, like)
        is_known = labels != UNKNOWN if self.mask is None else (labels != UNKNOWN) & self.mask
        evidence = labels.where(is_known, math.nan)
        if inspectable(evidence):
            known = evidence.numpy()
            if (wrong := abs(known.round().clip(0, self.count - 1) - known) > 0).any():
                place = [int(axis[0]) for axis in wrong.nonzero()]
                is_padding = known[tuple(place)] == SKIPPED
                advice = (
                    "pass mask=labels != -100 to skip it"
                    if is_padding
                    else f"labels go from 0 to {self.count - 1}"
                )
                raise ValueError(
                    f"the label at {place} is {known[tuple(place)]:g}: {advice}, or -1 if it is unknown"
                )
        return evidence

    def are_states(self, value: Sequences, like: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        labels = self._labels(value, like)
        are_labels = labels.round().clamp(0, self.count - 1) == labels
        return labels, are_labels if self.mask is None else are_labels | ~self.mask

    def values(self, states: Tensor, evidence: Tensor | None, draw: bool) -> Tensor:
        labels = states.long()
        return labels if self.mask is None else labels.where(self.mask, SKIPPED)

    def mean(self, leaves: Tensor, evidence: Tensor | None) -> Tensor:
        return leaves.unflatten(-1, (-1, self.count + 1))[..., :-1].clamp(max=1)


class ConstrainedSequence(CircuitDistribution):
    """`p(y)` in proportion to `exp` of its logits and transitions, over the sequences that are accepted.

    `logits` is `(..., T, labels)`. `transitions[i, j]` scores label `j` after `i`, and `start` and `end`,
    `(labels,)`, score the first and the last. A position where `mask`, `(..., T)`, is false is skipped as if
    deleted, and is -100 in predictions. The label -1 is unknown. `mean` has the shape of `logits`.

    >>> import torch, neurosym as ns
    >>> logits = torch.tensor([[1.0, 0, 0], [0, 0, 0], [0, 0, 3]])
    >>> tags = ns.tagging(["O", "B", "I"])
    >>> ns.ConstrainedSequence(tags, logits, mask=torch.tensor([True, False, True])).mode
    tensor([   1, -100,    2])
    """

    def __init__(
        self,
        automaton: Automaton,
        logits: Tensor,
        transitions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        start: Tensor | None = None,
        end: Tensor | None = None,
    ) -> None:
        positions, logits = Positions.like(automaton, logits), widen(logits)
        mask = positions.checked_mask(mask, logits)
        weights = _weights(logits, transitions, start, end)
        origin = Origin(logits.flatten(-2), partial(_factors, positions, mask, weights))
        factors = engine.Factors(_with_skips(logits, mask), _like(weights, logits))
        super().__init__(positions.support, _Tags(positions, mask), Parameters(factors, None, origin))


def _factors(
    positions: Positions, mask: Tensor | None, weights: Tensor | None, flat: Tensor
) -> engine.Factors:
    return engine.Factors(positions.with_inputs(flat, mask), _like(weights, flat))


def _like(weights: Tensor | None, logits: Tensor) -> Tensor | None:
    return weights if weights is None or weights.dtype == logits.dtype else weights.to(logits.dtype)


def _weights(
    logits: Tensor, transitions: Tensor | None, start: Tensor | None, end: Tensor | None
) -> Tensor | None:
    """In the order of a `Link`'s weights."""
    if transitions is None and start is None and end is None:
        return None
    count, parts = logits.shape[-1], []
    for name, part, shape in (
        ("transitions", transitions, (count, count)),
        ("start", start, (count,)),
        ("end", end, (count,)),
    ):
        if part is not None and part.shape != shape:
            raise ValueError(f"{name} has shape {tuple(part.shape)}, but {count} labels need {shape}")
        parts.append(logits.new_zeros(shape) if part is None else part)
    return torch.cat([parts[0].flatten(), *parts[1:]])
