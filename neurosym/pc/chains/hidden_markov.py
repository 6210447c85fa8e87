"""`HiddenMarkovModel`: a chain of hidden states on the engine, whose leaves are the tokens' probabilities."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from neurosym import engine
from neurosym.circuit import Builder
from neurosym.circuit.chain import ChainCircuit
from neurosym.distributions.sequence import ConstrainedSequence
from neurosym.files import PathLike, write_file
from neurosym.formats import archive
from neurosym.logic.automata.automaton import SKIPPED, UNKNOWN, Automaton, Labels, label_list
from neurosym.names import element_name
from neurosym.pc.chains.lookahead import Lookahead
from neurosym.pc.chains.lookups import rows_at
from neurosym.pc.chains.token_rows import TokenRows, Tokens
from neurosym.pc.model import ProbabilisticCircuit, per_edge
from neurosym.states import Discrete
from neurosym.tensors import widen
from neurosym.variables import Variables

_LEAVES_AT_ONCE = 1 << 19  # so that a batch stays in the cache
_LEAST_TOKENS_AT_ONCE = 4096  # and repays preparing the step
_DEVICE_BATCHES = 16  # times as large, so that they have rows for the whole device
_SUM_TOLERANCE = 1e-4
_KIND = "hidden Markov model"


class HiddenMarkovModel(nn.Module):
    """A distribution over the sequences of each length. Its parameters are logits.

    Sequences are lists of tokens, with `None` for an unknown one; or positions `(rows, T)`, with -1 for an
    unknown one and -100 for none.

    >>> coin = HiddenMarkovModel([1.0], [[1.0]], [[0.25, 0.75]], ["heads", "tails"])
    >>> round(coin.log_prob([["heads", None, "heads"]]).exp().item(), 4)
    0.0625
    """

    def __init__(
        self, start: ArrayLike, transitions: ArrayLike, emissions: ArrayLike, tokens: Labels | None = None
    ) -> None:
        """Probabilities `(states,)`, `(states, states)` and `(states, tokens)`. Tokens default to numbers."""
        super().__init__()
        emitted = torch.as_tensor(emissions)
        if emitted.dim() != 2 or not emitted.numel():
            raise ValueError(f"emissions have shape {tuple(emitted.shape)}, but must be (states, tokens)")
        count = self.num_states = len(emitted)
        self.tokens = label_list(map(str, range(emitted.shape[1])) if tokens is None else tokens)
        self._numbers = {token: number for number, token in enumerate(self.tokens)}
        self._paths = Automaton(map(str, range(count)), [[0] * count], 0, [0])
        dtype = widen(emitted).dtype if emitted.is_floating_point() else torch.get_default_dtype()
        self.start_logits = _logits("start", start, (count,), dtype)
        self.transition_logits = _logits("transitions", transitions, (count, count), dtype)
        self.emission_logits = _logits("emissions", emitted, (count, len(self.tokens)), dtype)

    @property
    def start(self) -> Tensor:
        return self.start_logits.softmax(-1)

    @property
    def transitions(self) -> Tensor:
        """`[i, j]` is the probability of state `j` after `i`."""
        return self.transition_logits.softmax(-1)

    @property
    def emissions(self) -> Tensor:
        return self.emission_logits.softmax(-1)

    def encode(self, sequences: Tokens) -> Tensor:
        """Positions `(rows, T)`. Short rows end in -100."""
        return self.rows_of(sequences).padded().to(self.start_logits.device)

    def words(self, positions: Tokens) -> list[list[str | None]]:
        """The inverse of `encode`."""
        names = dict[int, str | None](enumerate(self.tokens))
        return [[names.get(at) for at in row if at != SKIPPED] for row in self.encode(positions).tolist()]

    def log_prob(self, sequences: Tokens) -> Tensor:
        """`(rows,)`, given each row's length. Unknown tokens are summed out."""
        rows, leaves, weights = self.rows_of(sequences), self.leaf_table(), self.log_weights()
        result = leaves.new_zeros(len(rows.lengths))
        for places, positions in rows.batches(self.tokens_at_once):
            result[places] = engine.log_value(*self.chain(positions, leaves, weights))
        return result

    def posterior(self, sequences: Tokens) -> ConstrainedSequence:
        """The distribution of the hidden states. Its `mode` is Viterbi's path."""
        positions = self.encode(sequences)
        logits = self.leaf_table()[self.leaf_rows(positions), :-1]
        transitions, start = (each.log_softmax(-1) for each in (self.transition_logits, self.start_logits))
        return ConstrainedSequence(self._paths, logits, transitions, positions != SKIPPED, start=start)

    def marginals(self, sequences: Tokens) -> Tensor:
        """Each token's probability at each position, given the row's known tokens, `(rows, T, tokens)`."""
        positions = self.encode(sequences)
        known = positions[..., None] == torch.arange(len(self.tokens), device=positions.device)
        return (self.posterior(positions).mean @ self.emissions).where(positions[..., None] == UNKNOWN, known)

    def complete(self, sequences: Tokens) -> Tensor:
        """Positions `(rows, T)` in which the unknown tokens are an exact sample, given the known ones."""
        positions = self.encode(sequences)
        is_unknown = positions == UNKNOWN
        states = self.posterior(positions).sample()[is_unknown]
        if (states < 0).any():  # A GPU marks such rows instead of raising.
            raise ValueError("the model has NaN logits")
        drawn, emissions = torch.empty_like(states), self.emissions.detach()
        for state, count in zip(*(each.tolist() for each in states.unique(return_counts=True)), strict=True):
            drawn[states == state] = emissions[state].multinomial(count, replacement=True)
        return positions.masked_scatter(is_unknown, drawn)

    def sample(self, rows: int, length: int) -> Tensor:
        """Positions `(rows, length)`."""
        return self.complete(torch.full((rows, length), UNKNOWN))

    def lookahead(self, automaton: Automaton, length: int) -> Lookahead:
        """For each next token, the probability that the automaton will accept the sequence of this length."""
        return Lookahead(self.start, self.transitions, self.emissions, self.tokens, automaton, length)

    def unrolled(self, length: int) -> ProbabilisticCircuit:
        """The model of `token[0]` to `token[length - 1]`, for rules and the rest of `ns.pc`."""
        if length < 1:
            raise ValueError(f"length must be at least 1, got {length}")
        count, width = self.emission_logits.shape
        logs = [each.detach().cpu().log_softmax(-1).flatten() for each in self._logits()]
        of_start, of_transitions, of_emissions = np.split(
            np.arange(sum(map(len, logs))), [count, count + count**2]
        )
        builder = Builder([width] * length)
        builder.limits.check(length * count * (count + width))
        rest = np.array(builder.one)  # for each state before a position, the tokens from there on
        for position in reversed(range(length)):
            leaves = builder.first_leaves[position] + np.arange(width)
            emitted = builder.sums(leaves, builder.one, of_emissions.reshape(count, width))
            rest = builder.sums(emitted, rest, of_transitions.reshape(count, count) if position else of_start)
        circuit, names = (
            builder.whole(deterministic=False),
            [element_name("token", [t]) for t in range(length)],
        )
        variables = Variables(names, (), dict.fromkeys(names, Discrete(tuple(self.tokens))))
        return ProbabilisticCircuit.from_edges(circuit, per_edge(circuit, torch.cat(logs)), variables)

    def save(self, path: PathLike) -> None:
        arrays = {name: widen(logits).numpy(force=True) for name, logits in self.named_parameters()}
        write_file(path, archive.pack(_KIND, {"tokens": self.tokens, **arrays}))

    @classmethod
    def load(cls, path: PathLike) -> "HiddenMarkovModel":
        with archive.unpacked(Path(path).read_bytes(), _KIND, os.fspath(path)) as fields:
            names = ("start_logits", "transition_logits", "emission_logits")
            logits = {name: torch.tensor(fields[name]) for name in names}
            start, transitions, emissions = (each.softmax(-1) for each in logits.values())
            model = cls(start, transitions, emissions, fields["tokens"])
            model.load_state_dict(logits)  # The softmax rounds.
            return model

    def extra_repr(self) -> str:
        return f"states={self.num_states}, tokens={len(self.tokens)}"

    def _logits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.start_logits, self.transition_logits, self.emission_logits

    # What the engine is given, here and in learning.

    @property
    def tokens_at_once(self) -> int:
        on_cpu = max(_LEAVES_AT_ONCE // self.num_states, _LEAST_TOKENS_AT_ONCE)
        return on_cpu if self.start_logits.is_cpu else _DEVICE_BATCHES * on_cpu

    def rows_of(self, sequences: Tokens) -> TokenRows:
        return TokenRows.of(sequences, self._numbers)

    def leaf_table(self) -> Tensor:
        """A position's leaves for no token, an unknown one and each token, `(tokens + 2, states + 1)`."""
        table = self.emission_logits.new_full((len(self.tokens) + 2, self.num_states + 1), -math.inf)
        table[0, -1] = table[1, :-1] = 0
        table[2:, :-1] = self.emission_logits.log_softmax(-1).T
        return table

    def leaf_rows(self, positions: Tensor) -> Tensor:
        return positions.clamp(min=-2) + 2

    def log_weights(self) -> Tensor:
        """In the order of a `Link`'s weights. Any state may be the last."""
        start, transitions = self.start_logits.log_softmax(-1), self.transition_logits.log_softmax(-1)
        return torch.cat([transitions.flatten(), start, torch.zeros_like(start)])

    def chain(self, positions: Tensor, table: Tensor, weights: Tensor) -> tuple[ChainCircuit, engine.Factors]:
        rows, length = positions.shape
        leaves = rows_at(table, self.leaf_rows(positions).flatten().to(table.device))
        return ChainCircuit(self._paths.link, length), engine.Factors(leaves.view(rows, -1), weights[None])


def _logits(name: str, probabilities: ArrayLike, shape: tuple[int, ...], dtype: torch.dtype) -> nn.Parameter:
    values = torch.as_tensor(probabilities).detach().double()
    if values.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(values.shape)}")
    if not ((values >= 0).all() and ((values.sum(-1) - 1).abs() < _SUM_TOLERANCE).all()):
        raise ValueError(f"{name} must be probabilities that add up to 1 along the last axis")
    return nn.Parameter(values.log().to(dtype))
