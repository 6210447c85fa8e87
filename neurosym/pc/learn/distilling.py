"""Latent variable distillation (Liu et al., 2023): clusters of embeddings stand in for the latents."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar, cast

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from neurosym.circuit.circuit import first_leaves
from neurosym.circuit.dense import DenseCircuit
from neurosym.frames import Values
from neurosym.logic.automata.automaton import SKIPPED
from neurosym.pc.chains.baum_welch import hmm
from neurosym.pc.chains.hidden_markov import HiddenMarkovModel
from neurosym.pc.chains.token_rows import Tokens
from neurosym.pc.densities import RealValues
from neurosym.pc.learn.fitting import fit_em
from neurosym.pc.model import ProbabilisticCircuit
from neurosym.tensors import widen

Model = TypeVar("Model", HiddenMarkovModel, ProbabilisticCircuit)
Embeddings: TypeAlias = Tensor | np.ndarray | Sequence[Tensor | np.ndarray]
Parts: TypeAlias = Tensor | np.ndarray | Sequence[int] | Mapping[str, int]

_SAMPLED_FOR_A_CLUSTER = 100  # embeddings that k-means is fitted on
_ROUNDS = 20  # of k-means
_DOUBT = 0.05  # the share of each distribution that ignores the clusters, so that EM can move away from them
_NOISE = 0.1  # on each logit, which sets apart the states that got no cluster
_ROWS_AT_ONCE = 1 << 14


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
    _start_regions(student, cast(Values, data), _tensor(embeddings), parts, rng)
    fit_em(student, cast(Values, data), cast("Values | None", valid), epochs=epochs, seed=seed)
    return student


def _tensor(embeddings: Embeddings) -> Tensor:
    if isinstance(embeddings, Tensor):
        return embeddings.detach().cpu()
    if isinstance(embeddings, list | tuple) and embeddings and isinstance(embeddings[0], Tensor):
        return torch.stack(list(map(_tensor, embeddings)))
    return torch.tensor(np.asarray(embeddings))


def _clusters(points: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`(points,)` from `(points, width)`."""
    array = points.float().numpy()
    if not np.isfinite(array).all():
        raise ValueError("the embeddings hold NaN or infinity")
    sample = array[torch.randperm(len(array), generator=rng)[: _SAMPLED_FOR_A_CLUSTER * count].numpy()]
    seed = int(torch.randint(2**31, (), generator=rng))
    k_means = KMeans(min(count, len(sample)), n_init=1, max_iter=_ROUNDS, random_state=seed)
    with warnings.catch_warnings():  # A blank corner of an image has fewer distinct points than clusters.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return torch.from_numpy(k_means.fit(sample).predict(array)).long()


def _logits(givens: Tensor, outcomes: Tensor, shape: tuple[int, int], rng: torch.Generator) -> Tensor:
    """`(givens, outcomes)`: the log-frequencies of pairs, a little blurred. Negative outcomes are unknown."""
    pairs = (givens * shape[1] + outcomes)[outcomes >= 0]
    counts = pairs.bincount(minlength=shape[0] * shape[1]).view(shape).double()
    pooled = counts.sum(0) + 1
    blurred = counts + (1 + _DOUBT * counts.sum(1, keepdim=True)) * pooled / pooled.sum()
    return blurred.log() + _NOISE * torch.rand(shape, generator=rng)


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
    states = _clusters(torch.cat(vectors)[is_there], count, rng)
    goes_on = owners[1:] == owners[:-1]
    firsts = torch.cat([states[:1], states[1:][~goes_on]])
    model.start_logits.copy_(_logits(torch.zeros_like(firsts), firsts, (1, count), rng)[0])
    model.transition_logits.copy_(_logits(states[:-1][goes_on], states[1:][goes_on], (count, count), rng))
    model.emission_logits.copy_(_logits(states, tokens, (count, len(model.tokens)), rng))


def _start_regions(
    model: ProbabilisticCircuit, data: Values, embeddings: Tensor, parts: Parts | None, rng: torch.Generator
) -> None:
    circuit, leaves = cast(DenseCircuit, model.circuit), _likeliest_leaves(model, data)
    if embeddings.dim() not in (2, 3) or len(embeddings) != len(leaves):
        raise ValueError(
            f"the embeddings have shape {tuple(embeddings.shape)}, but must be ({len(leaves)}, width) "
            f"or ({len(leaves)}, parts, width)"
        )
    by_part = embeddings[None] if embeddings.dim() == 2 else embeddings.transpose(0, 1)
    owners = _parts_of_regions(circuit, _parts_of_variables(model, parts, len(by_part)))
    clusters = {part: _clusters(by_part[part], circuit.units, rng) for part in sorted(set(owners))}
    units = [*(clusters[part] for part in owners[:-1]), torch.zeros(len(leaves), dtype=torch.long)]
    for (kind, below), own, block in zip(circuit.regions, units, circuit.blocks(model.logits), strict=True):
        if kind == "product":
            continue
        if kind == "input":
            choices = [leaves[:, below]]
        elif kind == "kronecker":
            choices = [units[left] * circuit.units + units[right] for left, right in below]
        else:
            choices = [units[children[0]] for children in below]
        for chosen, logits in zip(choices, block.chunk(len(choices), 1), strict=True):
            logits.copy_(_logits(own, chosen, (len(logits), logits.shape[1]), rng))


def _likeliest_leaves(model: ProbabilisticCircuit, data: Values) -> Tensor:
    """`(rows, variables)`: each state, or the leaf that suits a real value best; -1 for a gap."""
    encoding, sizes = model.encoding(), model.circuit.cardinalities
    values = encoding.evidence(data, widen(model.logits))
    if values.dim() != 2 or not len(values):
        raise ValueError(f"data must have shape (rows, variables), got {tuple(values.shape)}")
    leaves, firsts = values.clone(), first_leaves(sizes)
    if isinstance(encoding, RealValues):
        for own, piece in zip(leaves.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE), strict=True):
            logs = encoding.leaf_logs(piece)
            for variable in model.continuous:
                own[:, variable] = logs.narrow(1, int(firsts[variable]), int(sizes[variable])).argmax(1)
    return leaves.masked_fill_(values.isnan(), -1).int().cpu()


def _parts_of_variables(model: ProbabilisticCircuit, parts: Parts | None, count: int) -> list[int]:
    names = model.names
    if parts is None:
        if count not in (1, len(names)):
            raise ValueError(f"the embeddings have {count} parts for {len(names)} variables: pass `parts`")
        return [variable % count for variable in range(len(names))]
    if isinstance(parts, Mapping):
        if missing := [name for name in names if name not in parts]:
            raise ValueError(f"`parts` lacks {len(missing)} variables, such as {missing[:5]}")
        parts = [parts[name] for name in names]
    numbers = np.ravel(parts)
    if len(numbers) != len(names) or not np.isin(numbers, np.arange(count)).all():
        raise ValueError(f"`parts` must give each of {len(names)} variables a part from 0 to {count - 1}")
    return numbers.astype(int).tolist()


def _parts_of_regions(circuit: DenseCircuit, of_variables: list[int]) -> list[int]:
    """The part whose cluster picks each region's unit: that of its first variable, or of its sibling's."""
    owners: list[int] = []
    for kind, below in circuit.regions:
        owners.append(of_variables[below] if kind == "input" else owners[below[0][0]])
    of_first_variables = owners.copy()
    for region, (kind, below) in reversed(list(enumerate(circuit.regions))):
        if kind in ("hadamard", "product"):  # Their children are multiplied unit by unit.
            for left, right in below:
                owners[left] = owners[right] = (
                    owners[region] if kind == "product" else of_first_variables[left]
                )
    return owners
