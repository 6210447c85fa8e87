"""A hidden Markov model times an automaton, which steers generation (Zhang et al., 2024).

The engine's passes give what went through each node. This needs what lies ahead of each node, for every
prefix at once, so it keeps the values of the product's backward pass. All is in float64.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurosym.errors import CompileLimitError, UnsatisfiableError
from neurosym.logic.automata.automaton import Automaton
from neurosym.names import listing
from neurosym.pc.chains.lookups import sums_at
from neurosym.pc.chains.token_rows import TokenRows, Tokens

_MOST_ENTRIES = 1 << 28


class _Ahead(NamedTuple):
    """The probability of acceptance from each state of the automaton, whose last is the one that rejects."""

    scaled: Tensor  # (states + 1, hidden states), given the hidden state of the last token
    log_scales: Tensor  # (states + 1,)


class Lookahead:
    """`lookahead(prefixes)` is the `Progress` after them. `log_probability` is that of being accepted."""

    def __init__(
        self,
        start: Tensor,
        transitions: Tensor,
        emissions: Tensor,
        tokens: list[str],
        automaton: Automaton,
        length: int,
    ) -> None:
        if odd := sorted(set(tokens) ^ set(automaton.labels)):
            raise ValueError(
                f"the automaton's labels must be the model's tokens, but only one has {listing(odd)}"
            )
        if length < 1:
            raise ValueError(f"length must be at least 1, got {length}")
        if length * automaton.num_states * len(start) > _MOST_ENTRIES:
            raise CompileLimitError(
                f"{length:,} positions, {automaton.num_states:,} states of the automaton and {len(start):,} "
                f"hidden ones are over {_MOST_ENTRIES:,} in all"
            )
        self.length, self._numbers = length, {token: number for number, token in enumerate(tokens)}
        self.start, self.transitions, by_state = (_exactly(each) for each in (start, transitions, emissions))
        self.by_token = by_state.T.contiguous()
        columns = np.argsort([self._numbers[label] for label in automaton.labels])
        table = np.pad(automaton.table[:, columns], [(0, 1), (0, 0)], constant_values=-1)
        self.table = torch.from_numpy(table % len(table)).long().to(start.device)
        accepts = self.start.new_tensor([*automaton.accepting.tolist(), False])
        #: By the number of tokens that are still to come.
        self.ahead = [_Ahead(self.start.new_ones(len(table), len(start)), accepts.log())]
        self._look_ahead()

    def _look_ahead(self) -> None:
        """Tokens that lead from one state to the same other are added up once."""
        sources, targets, masses = [], [], []
        for state, row in enumerate(self.table):
            reached, kinds = row.unique(return_inverse=True)
            sources.append(torch.full_like(reached, state))
            targets.append(reached)
            masses.append(sums_at(kinds, self.by_token, len(reached)))
        source, target, mass = map(torch.cat, (sources, targets, masses))
        while len(self.ahead) < self.length:
            scaled, log_scales = self.ahead[-1]
            tops = torch.full_like(log_scales, -math.inf).scatter_reduce(
                0, source, log_scales[target], "amax"
            )
            shares = (log_scales[target] - tops[source]).exp().nan_to_num(0)
            emitted = sums_at(source, mass * scaled[target] * shares[:, None], len(scaled))
            values = emitted @ self.transitions.T
            largest = values.amax(1)
            self.ahead.append(_Ahead((values / largest[:, None]).nan_to_num(0), tops + largest.log()))

    def __call__(self, prefixes: Tokens) -> "Progress":
        """The prefixes are of one length, and have only known tokens."""
        rows = TokenRows.of(prefixes, self._numbers)
        if len(set(rows.lengths.tolist())) != 1:
            raise ValueError("there must be some prefixes, all of one length")
        count = len(rows.lengths)
        progress = Progress(self, self.start.expand(count, -1), self.table.new_zeros(count), 0)
        for tokens in torch.from_numpy(rows.positions).view(count, rows.lengths[0]).T:
            progress = progress.after(tokens)
        return progress

    @property
    def log_probability(self) -> float:
        first = self([[]])
        return float((first.log_next + first.log_acceptance).logsumexp(1))

    def sample(self, rows: int) -> Tensor:
        """Positions `(rows, length)`: exact samples of the model, given that they are accepted."""
        if self.log_probability == -math.inf:
            raise UnsatisfiableError(f"the model has no sequence of length {self.length} that is accepted")
        progress, drawn = self([[]] * rows), []
        for _ in range(self.length):
            drawn.append((progress.log_next + progress.log_acceptance).softmax(1).multinomial(1)[:, 0])
            progress = progress.after(drawn[-1])
        return torch.stack(drawn, 1)


def _exactly(probabilities: Tensor) -> Tensor:
    """Rounding to float32 would add up over the positions."""
    doubled = probabilities.detach().double()
    return doubled / doubled.sum(-1, keepdim=True)


class Progress:
    """Some rows' prefixes. `progress[rows]` picks among them, as a beam search does."""

    def __init__(self, lookahead: Lookahead, beliefs: Tensor, states: Tensor, position: int) -> None:
        self._lookahead, self.position = lookahead, position
        self._beliefs = beliefs  # (rows, hidden states), of the next token
        self._states = states  # (rows,), of the automaton

    @property
    def log_next(self) -> Tensor:
        """The model's log-probability of each next token, `(rows, tokens)`."""
        return (self._beliefs @ self._lookahead.by_token.T).log()

    @property
    def log_acceptance(self) -> Tensor:
        """The log-probability of being accepted after each next token, `(rows, tokens)`.

        It is `-inf` after a token that the model rules out.
        """
        lookahead, log_next = self._lookahead, self.log_next
        scaled, log_scales = lookahead.ahead[self._remaining() - 1]
        joint = torch.empty_like(log_next)
        for state in self._states.unique():
            rows, reached = self._states == state, lookahead.table[state]
            joint[rows] = (self._beliefs[rows] @ (lookahead.by_token * scaled[reached]).T).log() + log_scales[
                reached
            ]
        return (joint - log_next).where(log_next > -math.inf, -math.inf).clamp(max=0)

    def after(self, tokens: Tensor) -> "Progress":
        """One more token for each row, as positions `(rows,)`."""
        lookahead = self._lookahead
        tokens = torch.as_tensor(tokens, device=self._states.device)
        self._remaining()
        if tokens.shape != self._states.shape or ((tokens < 0) | (tokens >= len(lookahead.by_token))).any():
            raise ValueError(
                f"position {self.position} needs a known token for each of {len(self._states)} rows"
            )
        beliefs = (self._beliefs * lookahead.by_token[tokens]) @ lookahead.transitions
        beliefs = (beliefs / beliefs.sum(1, keepdim=True)).nan_to_num(0)
        return Progress(lookahead, beliefs, lookahead.table[self._states, tokens], self.position + 1)

    def __getitem__(self, rows: Tensor | slice) -> "Progress":
        return Progress(self._lookahead, self._beliefs[rows], self._states[rows], self.position)

    def _remaining(self) -> int:
        if self.position >= self._lookahead.length:
            raise ValueError(f"the sequences already have all their {self.position} tokens")
        return self._lookahead.length - self.position
