"""Learning a hidden Markov model by EM (Baum et al., 1970). The engine's flows are its expected counts."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neurosym import engine
from neurosym.logic.automata.automaton import Labels, label_list
from neurosym.pc.chains.hidden_markov import HiddenMarkovModel
from neurosym.pc.chains.lookups import sums_at
from neurosym.pc.chains.token_rows import TokenRows, Tokens, cells_of

_MOST_TOKENS, _MOST_PARAMETERS = 1 << 24, 1 << 29
_PATIENCE = 5  # epochs without a gain. The first ones, while the states are still alike, gain little.


@torch.no_grad()
def hmm(
    sequences: Tokens,
    states: int = 16,
    *,
    tokens: Labels | None = None,
    valid: "Tokens | None" = None,
    epochs: int = 100,
    tolerance: float = 1e-5,
    prior: float = 0.1,
    like: HiddenMarkovModel | None = None,
    seed: int = 0,
) -> HiddenMarkovModel:
    """A hidden Markov model of sequences of any lengths. The `tokens` default to those that occur.

    It stops once the likelihood of `valid`, or else of the sequences, gains less than `tolerance` nats a
    token, and keeps the best epoch. `prior` is a count that each distribution shares among its outcomes.
    With `like`, it goes on from a copy of that model, on its device.
    """
    if states < 1 or epochs < 0 or not prior >= 0:
        raise ValueError("states must be at least 1, and epochs and prior must not be negative")
    if like is None:
        names = (
            _tokens_in([sequences] if valid is None else [sequences, valid])
            if tokens is None
            else label_list(tokens)
        )
        rows = TokenRows.of(sequences, {name: number for number, name in enumerate(names)})
        model = _first_model(rows, states, names, seed)
    else:
        model, rows = copy.deepcopy(like), like.rows_of(sequences)
    batches = [positions.to(model.start_logits.device) for _, positions in rows.batches(model.tokens_at_once)]
    held_out = (
        None if valid is None else [each for _, each in model.rows_of(valid).batches(model.tokens_at_once)]
    )
    least_gain = tolerance * sum(int((each >= 0).sum()) for each in held_out or batches)

    best, best_score, stalled = None, -math.inf, 0
    for _ in range(epochs):
        score, counts = _expected_counts(model, batches)
        if score == -math.inf:
            raise ValueError("some sequence has probability zero under the model `like`")
        _maximise(model, counts, prior)
        if held_out is not None:
            score = sum(float(model.log_prob(each).double().sum()) for each in held_out)
        stalled = 0 if score > best_score + least_gain else stalled + 1
        if held_out is not None and score >= best_score:
            best = copy.deepcopy(model.state_dict())
        best_score = max(score, best_score)
        if stalled == _PATIENCE:
            break
    if best is not None:
        model.load_state_dict(best)
    return model


def _tokens_in(sets: Sequence[Tokens]) -> list[str]:
    cells = [cells_of(sequences)[0] for sequences in sets]
    if names := {cell for each in cells if isinstance(each, list) for cell in each if cell is not None}:
        return sorted(names)
    count = 1 + max(int(np.max(each, initial=-1)) if isinstance(each, np.ndarray) else -1 for each in cells)
    if count > _MOST_TOKENS:
        raise ValueError(
            f"the token {count - 1:,} is too high: number the tokens from 0, or pass them as text"
        )
    return list(map(str, range(count)))


def _first_model(rows: TokenRows, states: int, tokens: list[str], seed: int) -> HiddenMarkovModel:
    """Each state emits the tokens' frequencies, times noise."""
    if not (rows.positions >= 0).any():
        raise ValueError("the sequences have no known token")
    if states * (states + len(tokens)) > _MOST_PARAMETERS:
        raise ValueError(
            f"{states:,} states and {len(tokens):,} tokens need over {_MOST_PARAMETERS:,} parameters"
        )
    rng = np.random.default_rng(seed)
    frequencies = 1 + np.bincount(rows.positions[rows.positions >= 0], minlength=len(tokens))
    noise = [rng.exponential(size=shape) for shape in ((states,), (states, states), (states, len(tokens)))]
    start, transitions, emissions = (
        torch.tensor(each / each.sum(-1, keepdims=True), dtype=torch.get_default_dtype())
        for each in (noise[0], noise[1], noise[2] * frequencies)
    )
    return HiddenMarkovModel(start, transitions, emissions, tokens)


def _expected_counts(model: HiddenMarkovModel, batches: list[Tensor]) -> tuple[float, list[Tensor]]:
    """The log-likelihood, and the counts of the start, the transitions and the emissions."""
    table, weights, count = model.leaf_table(), model.log_weights(), model.num_states
    of_table, of_weights = (torch.zeros_like(each, dtype=torch.float64) for each in (table, weights))
    total = of_table.new_zeros(())
    for positions in batches:
        circuit, factors = model.chain(positions, table, weights)
        flows = engine.total_flows(
            circuit, factors, table.new_ones(len(positions)), engine.LEAVES_AND_WEIGHTS
        )
        places = model.leaf_rows(positions).flatten()
        of_table += sums_at(places, flows.leaves.view(-1, count + 1), len(table))
        of_weights += flows.weights[0]
        total += flows.log_value.double().sum()
    transitions, start, _ = of_weights.split([count * count, count, count])
    # Unknown tokens say nothing of the emissions.
    return float(total), [start, transitions.view(count, count), of_table[2:, :-1].T]


def _maximise(model: HiddenMarkovModel, counts: list[Tensor], prior: float) -> None:
    """A state that was never visited keeps what it had."""
    for logits, own in zip(model.parameters(), counts, strict=True):
        smoothed = own + prior / own.shape[-1]
        totals = smoothed.sum(-1, keepdim=True)
        logits.copy_((smoothed / totals).log().where(totals > 0, logits))
