"""`Softmaxes`: a row of logits as many choices, each with its own softmax or sigmoid."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from neurosym import engine
from neurosym.engine.constants import is_exporting
from neurosym.tensors import inspectable

Kind = TypeVar("Kind")
_TERMS_THAT_ADD_UP = 2**24


def bounded(values: Tensor) -> Tensor:
    """Infinite values become so large that they still decide, yet millions of them add up finitely."""
    limit = largest_logit(values)
    return values.clamp(-limit, limit)


def largest_logit(like: Tensor) -> float:
    """ONNX's exporter rounds numbers to float32."""
    return torch.finfo(torch.float32 if is_exporting() else like.dtype).max / _TERMS_THAT_ADD_UP


def _log_softmax_of_any(logits: Tensor) -> Tensor:
    if engine.may_launch(logits):
        from neurosym.engine.gpu import softmax

        if logits.shape[-1] <= softmax.MOST_STATES:
            return softmax.log_softmax(logits, largest_logit(logits))
    is_certain = logits == math.inf
    is_impossible = (logits == -math.inf) | (is_certain.any(-1, keepdim=True) & ~is_certain)
    return bounded(logits).log_softmax(-1).masked_fill(is_impossible, -math.inf)


def _log_softmax_for(logits: Tensor) -> Callable[[Tensor], Tensor]:
    """torch's own gives NaN for infinite values, but takes a third of the time."""
    are_finite = inspectable(logits) and math.isfinite(logits.detach().sum())
    return (lambda part: part.log_softmax(-1)) if are_finite else _log_softmax_of_any


def log_softmax(logits: Tensor) -> Tensor:
    """Along the last axis, without NaN for infinite values."""
    return _log_softmax_for(logits)(logits)


class Choice(NamedTuple):
    states: int
    logits: int  # one for each state, or one for a sigmoid between two

    @property
    def is_sigmoid(self) -> bool:
        return self.logits < self.states


SIGMOID = Choice(2, 1)


def joined_runs(runs: Iterable[tuple[Kind, int]]) -> list[tuple[Kind, int]]:
    """Kinds and their counts, with like neighbours as one. `torch.compile` cannot trace `groupby`."""
    joined: list[tuple[Kind, int]] = []
    for kind, count in runs:
        if joined and joined[-1][0] == kind:
            count += joined.pop()[1]
        joined.append((kind, count))
    return joined


class Softmaxes:
    """Consecutive choices. A row has `width` logits, or an entry for each of their `states`."""

    def __init__(self, runs: Iterable[tuple[Choice, int]]) -> None:
        """Each kind of choice, with how many follow one another."""
        self.runs = joined_runs(runs)
        self.width = sum([choice.logits * count for choice, count in self.runs])
        self.states = sum([choice.states * count for choice, count in self.runs])
        self.all_sigmoids = len(self.runs) == 1 and self.runs[0][0].is_sigmoid

    def log_values(self, logits: Tensor) -> Tensor:
        """Each state's log-probability, `(..., states)`."""
        softmax = _log_softmax_for(logits)
        return self._each(
            logits, "logits", lambda z, choice: engine.logs_of_logits(z) if choice.is_sigmoid else softmax(z)
        )

    def all_states(self, probabilities: Tensor) -> Tensor:
        """`(..., states)` from probabilities that are laid out like logits."""
        return self._each(
            probabilities, "logits", lambda p, choice: torch.cat([1 - p, p], -1) if choice.is_sigmoid else p
        )

    def like_logits(self, probabilities: Tensor) -> Tensor:
        """The inverse of `all_states`."""
        if self.all_sigmoids:
            return probabilities[..., 1::2]
        return self._each(probabilities, "states", lambda p, choice: p[..., 1:] if choice.is_sigmoid else p)

    def logits_for(self, counts: Tensor) -> Tensor:
        """The logits under which the states are as likely as their counts."""
        return self._each(
            counts.log(), "states", lambda logs, choice: logs.diff() if choice.is_sigmoid else logs
        )

    def certain(self, chosen: Tensor) -> Tensor:
        """The log-values `(..., states)` of one sure state for each choice, `(..., choices)`."""

        def one_hot(positions: Tensor, choice: Choice) -> Tensor:
            return (positions == torch.arange(choice.states, device=positions.device)).to(positions).log()

        return self._each(chosen, None, one_hot)

    def likeliest(self, probabilities: Tensor) -> Tensor:
        """Each choice's own best state `(..., choices)`, from probabilities that are laid out like logits."""
        return self._each(self.all_states(probabilities), "states", lambda p, _: p.argmax(-1, keepdim=True))

    def _each(
        self, values: Tensor, entries: str | None, change: Callable[[Tensor, Choice], Tensor]
    ) -> Tensor:
        """Change `(..., choices, entries)`, in one call for each kind of choice however they are mixed.

        `entries` names the field of `Choice` that counts each one's values; by default it has one.
        """

        def changed(part: Tensor, choice: Choice, count: int) -> Tensor:
            return change(part.unflatten(-1, (count, getattr(choice, entries) if entries else 1)), choice)

        if len(self.runs) == 1:
            return changed(values, *self.runs[0]).flatten(-2)
        widths = [count * (getattr(choice, entries) if entries else 1) for choice, count in self.runs]
        parts = list(values.split(widths, -1))
        places: dict[Choice, list[int]] = {}
        for place, (choice, _) in enumerate(self.runs):
            places.setdefault(choice, []).append(place)
        for choice, own in places.items():
            counts = [self.runs[place][1] for place in own]
            joined = torch.cat([parts[place] for place in own], -1) if len(own) > 1 else parts[own[0]]
            results = changed(joined, choice, sum(counts))
            for place, result in zip(
                own, results.split(counts, -2) if len(own) > 1 else [results], strict=True
            ):
                parts[place] = result.flatten(-2)
        return torch.cat(parts, -1)
