"""Learning parameters from flows."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Dirichlet

from neurosym import engine
from neurosym.engine.gpu import runs_kernels
from neurosym.engine.masks import NEVER
from neurosym.errors import IntractableError
from neurosym.frames import Values
from neurosym.pc.learn.gaussian_steps import Densities, GaussianSteps
from neurosym.pc.model import ProbabilisticCircuit, joined_groups, split_groups
from neurosym.tensors import inspectable, widen

_ROWS_AT_ONCE = 1 << 14
_FUSED_WEIGHTS = 1 << 14  # For fewer, a kernel is not worth compiling.
_HELD_OUT_ROWS = 5_000
_STEPS = 250  # of EM without settings, over all its epochs
_BATCH = 512
_RATES = (0.9, 0.2)
_LAST_RATE = 0.1
_PATIENCE, _TOLERANCE = 3, 0.0005  # in epochs, and in nats for each cell
_COUNTING_EPOCHS = 20
_EPOCHS = (2, 100)
#: An epoch's mean log-likelihoods.
Epoch = dict[str, float]


class CountedRows:
    """Checked data, with repeated rows merged into counts, which is most of the work on sparse data."""

    def __init__(self, model: ProbabilisticCircuit, data: Values) -> None:
        values = model.encoding().evidence(data, widen(model.logits.detach()))
        if values.dim() != 2 or not len(values):
            raise ValueError(f"data must have shape (rows, variables), got {tuple(values.shape)}")
        self.total = len(values)
        distinct, counts = _distinct_rows(values.contiguous())
        # A very common row stays in several pieces, so that it is spread over the batches.
        pieces = -(-counts * len(counts) // (4 * self.total))
        self.values = distinct.repeat_interleave(pieces, 0)
        self.counts = (counts / pieces).repeat_interleave(pieces).to(values)


def _distinct_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """In the order of their bytes on every device, and how often each occurs."""
    if values.is_cuda:
        distinct, counts = values.view(torch.uint8).unique(dim=0, return_counts=True)
        return distinct.view(values.dtype), counts
    array = values.numpy(force=True)  # On the CPU, numpy is much faster.
    _, first, counts = np.unique(array.view(f"V{array[0].nbytes}"), return_index=True, return_counts=True)
    return values[torch.from_numpy(first)], torch.from_numpy(counts).to(values.device)


def _factors(model: ProbabilisticCircuit, weights: Tensor, values: Tensor) -> engine.Factors:
    return model.encoding().factors(engine.Factors(None, weights[None], values), peaks=False)


def _score(model: ProbabilisticCircuit, rows: CountedRows) -> float:
    weights = model.log_weights()
    scores = [
        engine.log_value(model.circuit, _factors(model, weights, x)) for x in rows.values.split(_ROWS_AT_ONCE)
    ]
    return float(torch.cat(scores).double() @ rows.counts.double()) / rows.total


@torch.no_grad()
def log_likelihood(model: ProbabilisticCircuit, data: Values) -> float:
    """The mean over the rows, in nats. NaN entries are summed out."""
    return _score(model, CountedRows(model, data))


class Counts(NamedTuple):
    log_likelihood: Tensor  # in total
    flows: Tensor  # (weights,)
    of_reals: list[Tensor]  # what `GaussianSteps` moves by


def expected_counts(model: ProbabilisticCircuit, weights: Tensor, values: Tensor, counts: Tensor) -> Counts:
    leaves, totals = model.leaves, list[Tensor]()
    for x, scale in zip(values.split(_ROWS_AT_ONCE), counts.split(_ROWS_AT_ONCE), strict=True):
        if leaves is None:
            factors = engine.Factors(None, weights[None], x)
            scores, _, flows = engine.total_flows(model.circuit, factors, scale, engine.WEIGHTS)
            of_reals = []
        else:
            densities, states = Densities(model, leaves, x), x.to(weights, copy=True)
            states[:, model.continuous] = math.nan
            factors = engine.Factors(densities.logs.to(weights), weights[None], states)
            scores, reached, flows = engine.total_flows(
                model.circuit, factors, scale, engine.LEAVES_AND_WEIGHTS
            )
            of_reals = densities.statistics(reached)
        parts = [scores.double() @ scale.double(), flows[0], *of_reals]
        totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts
    return Counts(totals[0], totals[1], totals[2:])


def _maximise(
    model: ProbabilisticCircuit,
    weights: Tensor,
    flows: Tensor,
    pseudocount: float,
    step: float,
    per_edge: bool = False,
) -> None:
    """Move the log-`weights` by `step` towards the frequencies in `flows`. Both are overwritten."""
    groups = joined_groups(model.groups)
    for logs, counts in zip(split_groups(weights, groups), split_groups(flows, groups), strict=True):
        for_each_edge = pseudocount if per_edge else pseudocount / logs.shape[-1]
        if logs.numel() >= _FUSED_WEIGHTS and logs.dtype == torch.float32 and runs_kernels(logs):
            from neurosym.engine.gpu.dense_update import blend

            blend(logs, counts, for_each_edge, step)
            continue
        if pseudocount:  # Only the logs tell a pruned or masked weight from one that underflows in float32.
            is_kept = torch.gt(logs, -NEVER, out=torch.empty_like(logs))  # Floats add faster than bools.
            counts.add_(is_kept, alpha=for_each_edge)
        old = logs.exp_()
        if not pseudocount:  # A node that no row reaches stays as it is.
            counts.addcmul_(old, (counts.sum(-1, keepdim=True) == 0).to(old))
        old.lerp_(counts.div_(counts.sum(-1, keepdim=True)), step).log_()


def _gaussian_steps(model: ProbabilisticCircuit, rows: CountedRows) -> GaussianSteps | None:
    leaves = model.leaves
    return None if leaves is None else GaussianSteps.of(model, leaves, rows.values)


def _even_weights(model: ProbabilisticCircuit) -> Tensor:
    """0 for each weight, but `-inf` for one that has no edge, as for a zero in a network's table."""
    logs = torch.zeros_like(widen(model.logits))
    is_used = torch.from_numpy(np.isin(np.arange(len(logs)), model.circuit.expanded().columns)).to(
        logs.device
    )
    if model.groups:
        for part, used in zip(
            split_groups(logs, model.groups), split_groups(is_used, model.groups), strict=True
        ):
            part.masked_fill_(~used & used.any(-1, keepdim=True), -math.inf)
    return logs


@torch.no_grad()
def fit_closed_form(model: ProbabilisticCircuit, data: Values, prior: float = 1.0) -> list[Dirichlet]:
    """Fit a deterministic model to complete rows in place: maximum likelihood for `prior=0`.

    Otherwise the weights are the mean of the posterior under a symmetric Dirichlet prior. Returns that
    posterior (nothing for `prior=0`), as one `Dirichlet` for each of `model.groups`.
    """
    rows = CountedRows(model, data)
    if not model.circuit.deterministic or rows.values.isnan().any():
        raise IntractableError("a closed form needs a deterministic circuit and complete rows; use fit_em")
    even = _even_weights(model)
    score, flows, of_reals = expected_counts(model, even, rows.values, rows.counts)
    _require_support(model, score, data)
    # A Dirichlet has no zeros, so a state that the circuit lacks gets the least mass that there is.
    concentrations = (flows + prior * even.exp()).clamp(min=torch.finfo(flows.dtype).tiny)
    posterior = (
        list(map(Dirichlet, split_groups(concentrations, model.groups))) if prior and model.groups else []
    )
    model.logits.copy_(even)
    if model.groups:
        _maximise(model, model.logits.data, flows, prior, 1, per_edge=True)
    if gaussians := _gaussian_steps(model, rows):
        gaussians.move(of_reals, 0, 1)
    return posterior


@torch.no_grad()
def fit_em(
    model: ProbabilisticCircuit,
    data: Values,
    valid: "Values | None" = None,
    *,
    epochs: int = 30,
    batch_size: int | None = 512,
    step: tuple[float, float] = (0.5, 0.05),
    pseudocount: float = 0.3,
    patience: int = 5,
    tolerance: float = 0.0,
    seed: int | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> list[Epoch]:
    """Expectation-maximisation in place. NaN entries are missing values.

    Each batch moves the parameters by a `step` that falls from its first to its last value. If one batch
    holds all rows (`batch_size=None`), steps are whole, and without a pseudocount they never lower the
    likelihood. With `valid`, the best epoch is kept, and the fit ends after `patience` epochs that
    together gain no more than `tolerance` nats for each row.
    The `pseudocount` is spread over each node's edges. Without a `seed`, torch's own state orders the rows.
    Returns each epoch's mean log-likelihoods: `train` before its updates, and `valid` after them.
    """
    rows, held_out = CountedRows(model, data), None if valid is None else CountedRows(model, valid)
    batches = math.ceil(len(rows.values) / (batch_size or len(rows.values)))
    weights, history, gaussians = model.log_weights().clone(), list[Epoch](), _gaussian_steps(model, rows)
    shuffler = generator(seed)
    bests, best_parameters = [-math.inf], None  # the best validation score after each number of epochs
    for epoch in range(epochs):
        rate = 1.0 if batches == 1 else step[0] * (step[1] / step[0]) ** (epoch / max(epochs - 1, 1))
        order = torch.randperm(len(rows.values), generator=shuffler).to(weights.device)
        # Flows are scaled to the whole data, so that the pseudocount means the same for any batch size.
        scales, scores = (rows.counts[order] * batches).tensor_split(batches), []
        for batch, scale in zip(order.tensor_split(batches), scales, strict=True):
            score, flows, of_reals = expected_counts(
                model, weights, rows.values.index_select(0, batch), scale
            )
            if gaussians or inspectable(score):  # Else the model is untouched until the epoch's check.
                _require_support(model, score, data)
            scores.append(score)
            if model.groups:
                _maximise(model, weights, flows, pseudocount, rate)
            if gaussians:
                gaussians.move(of_reals, pseudocount, rate)
        total = float(torch.stack(scores).mean())
        _require_support(model, total, data)
        model.logits.copy_(weights)
        history.append(
            {"train": total / rows.total} | ({} if held_out is None else {"valid": _score(model, held_out)})
        )
        if on_epoch:
            on_epoch(history[-1])
        if held_out is None:
            continue
        if history[-1]["valid"] > bests[-1]:
            best_parameters = [p.clone() for p in model.parameters()]
        bests.append(max(bests[-1], history[-1]["valid"]))
        if epoch >= patience and bests[-1] <= bests[-1 - max(patience, 1)] + tolerance:
            break
    for parameter, value in zip(model.parameters(), best_parameters or [], strict=False):
        parameter.copy_(value)
    return history


def generator(seed: int | None) -> torch.Generator | None:
    return None if seed is None else torch.Generator().manual_seed(seed)


def fit_by_counting(model: ProbabilisticCircuit, data: Values, prior: float) -> None:
    """Fit a deterministic model in closed form or, if there are gaps, by whole steps of EM."""
    values = model.encode(data)
    if not values.isnan().any():
        fit_closed_form(model, values, prior)
        return
    with torch.no_grad():
        model.logits.copy_(_even_weights(model))
    # The pseudocount is as much as a node with two edges gets in closed form.
    fit_em(model, values, epochs=_COUNTING_EPOCHS, batch_size=None, pseudocount=2 * prior, seed=0)


def fit_held_out(
    model: ProbabilisticCircuit,
    data: Values,
    seed: int | None,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> None:
    """EM without settings: a tenth of the rows say when to stop, and then join the rest for a last epoch."""
    values = model.encode(data)
    values = values[torch.randperm(len(values), generator=generator(seed))]
    count = min(len(values) // 10, _HELD_OUT_ROWS)
    epochs = min(max(_STEPS * _BATCH // len(values), _EPOCHS[0]), _EPOCHS[1])
    batch, valid = max(_BATCH, len(values) * epochs // _STEPS), values[:count] if count else None
    fit_em(
        model,
        values[count:],
        valid,
        epochs=epochs,
        batch_size=batch,
        step=_RATES,
        patience=_PATIENCE,
        tolerance=_TOLERANCE * values.shape[1],
        seed=seed,
        on_epoch=on_epoch,
    )
    fit_em(model, values, epochs=1, batch_size=batch, step=(_LAST_RATE, _LAST_RATE), seed=seed)


def relearned(
    like: ProbabilisticCircuit, data: Values, seed: int | None, prior: float = 1.0
) -> ProbabilisticCircuit:
    """A model with the variables and the circuit of `like`, fitted to other rows."""
    model = copy.deepcopy(like)
    if model.circuit.deterministic:
        fit_by_counting(model, data, prior)
    else:
        _require_support(model, log_likelihood(model, data), data)  # before the rows are shuffled
        fit_held_out(model, data, seed)
    return model


def _require_support(model: ProbabilisticCircuit, score: Tensor | float, data: Values) -> None:
    if score == -math.inf:
        rows = (model().log_prob(data) == -math.inf).nonzero().flatten().tolist()
        raise ValueError(f"{len(rows)} rows have probability zero under the model, such as {rows[:5]}")
