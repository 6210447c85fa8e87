"""Latent variable distillation (Liu et al., 2022): clusters of embeddings stand in for the latents."""

import copy
from collections.abc import Sequence
from typing import TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit.dense import DenseCircuit
from neurosym.frames import Values
from neurosym.logic.automata.automaton import SKIPPED
from neurosym.pc.chains.baum_welch import hmm
from neurosym.pc.chains.hidden_markov import HiddenMarkovModel
from neurosym.pc.chains.token_rows import Tokens
from neurosym.pc.learn.clusters import clusters_of, pair_logits
from neurosym.pc.learn.distilled_regions import Parts, start_regions
from neurosym.pc.learn.fitting import fit_em
from neurosym.pc.model import ProbabilisticCircuit

Model = TypeVar("Model", HiddenMarkovModel, ProbabilisticCircuit)
Embeddings: TypeAlias = Tensor | np.ndarray | Sequence[Tensor | np.ndarray]


@torch.no_grad()
def distill(
    model: Model,
    data: "Values | Tokens",
    embeddings: Embeddings,
    valid: "Values | Tokens | None" = None,
    *,
    parts: Parts | None = None,
    epochs: int = 30,
    seed: int = 0,
) -> Model:
    """A copy of `model` whose hidden variables start as k-means clusters of `embeddings`, fitted by EM.

    An HMM takes `(T, width)` for each sequence. An `hclt`, or another dense model, takes `(rows, width)` or
    `(rows, parts, width)`. `parts` gives each variable's part, by default one for each variable in order.
    """
    student, rng = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    if isinstance(student, HiddenMarkovModel):
        if parts is not None:
            raise ValueError("an HMM takes an embedding for each token, and no parts")
        _start_chain(student, cast(Tokens, data), embeddings, rng)
        return hmm(cast(Tokens, data), like=student, valid=cast("Tokens | None", valid), epochs=epochs)
    if not isinstance(getattr(student, "circuit", None), DenseCircuit):
        raise TypeError("the model must come from pc.hmm, pc.hclt, pc.rat_spn or pc.poon_domingos")
    start_regions(student, cast(Values, data), _tensor(embeddings), parts, rng)
    fit_em(student, cast(Values, data), cast("Values | None", valid), epochs=epochs, seed=seed)
    return student


def _tensor(embeddings: Embeddings) -> Tensor:
    if isinstance(embeddings, Tensor):
        return embeddings.detach().cpu()
    if isinstance(embeddings, list | tuple) and embeddings and isinstance(embeddings[0], Tensor):
        return torch.stack(list(map(_tensor, embeddings)))
    return torch.tensor(np.asarray(embeddings))


def _start_chain(
    model: HiddenMarkovModel, data: Tokens, embeddings: Embeddings, rng: torch.Generator
) -> None:
    rows, count = model.rows_of(data), model.num_states
    vectors = list(map(_tensor, embeddings))
    if len(vectors) != len(rows.lengths):
        raise ValueError(f"there are {len(rows.lengths):,} sequences, but embeddings of {len(vectors):,}")
    for row, (own, length) in enumerate(zip(vectors, rows.lengths, strict=True)):
        if own.dim() != 2 or own.shape != (length, vectors[0].shape[-1]):
            raise ValueError(
                f"sequence {row} has {length} tokens, but its embeddings have shape {tuple(own.shape)}. "
                "Give one vector for each token, all of one width"
            )
    is_there = torch.from_numpy(rows.positions != SKIPPED)
    if not is_there.any():
        raise ValueError("the sequences have no token")
    tokens = torch.from_numpy(rows.positions)[is_there]
    owners = torch.repeat_interleave(torch.from_numpy(rows.lengths))[is_there]
    states = clusters_of(torch.cat(vectors)[is_there], count, rng)
    goes_on = owners[1:] == owners[:-1]
    firsts = torch.cat([states[:1], states[1:][~goes_on]])
    model.start_logits.copy_(pair_logits(torch.zeros_like(firsts), firsts, (1, count), rng)[0])
    model.transition_logits.copy_(pair_logits(states[:-1][goes_on], states[1:][goes_on], (count, count), rng))
    model.emission_logits.copy_(pair_logits(states, tokens, (count, len(model.tokens)), rng))
