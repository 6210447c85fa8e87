"""The passes over a `DenseCircuit` with shared weights, as batched matrix products.

With CUDA and Triton they run in `gpu/dense_launch.py`, and elsewhere in plain torch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neurosym.circuit import MAX_SIZE, AnyCircuit
from neurosym.circuit.dense import DenseCircuit, Step
from neurosym.engine.backend import VALUE, Backend, Factors, Flows, Want, on_device, pull_back
from neurosym.engine.dense_inputs import allowed_leaves
from neurosym.engine.dense_lookups import Lookups, suits_lookups
from neurosym.engine.gpu import runs_kernels

_WORKSPACE_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 29}
# Some 25 nats above underflow, so that what does underflow beside such a weight is lost in rounding.
_LOWEST_LOG_WEIGHT = {torch.float32: -60.0, torch.float64: -660.0}
_ROUNDING = 4  # of a root's log-value, in units of its last place


class _Trace(NamedTuple):
    """What a step leaves for the way down. `outputs = inputs @ weights.T`, scaled for each row."""

    inputs: Tensor  # (regions, rows, width)
    outputs: Tensor  # (regions, rows, units)


#: For each step: its trace, the places that it looked up, or nothing for a product.
_Traces = list[_Trace | Tensor | None]


class Matmul:
    """The `Backend` of dense circuits. What has no dense form goes to the backend of the expanded circuit."""

    def __init__(self, sparse: Backend) -> None:
        self.sparse = sparse

    def flows(self, circuit: AnyCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
        template = factors.template()
        for_each_row = want.weights and scale is None and len(template) != 1
        if for_each_row or not isinstance(circuit, DenseCircuit) or not _shares_weights(factors):
            return self.sparse.flows(circuit, factors, want, scale)
        if runs_kernels(template):
            from neurosym.engine.gpu import dense_launch

            roots, leaves, totals = dense_launch.flows(circuit, factors, want, scale)
        elif found := _without_underflow(circuit, factors, lambda wide: _flows(circuit, wide, want, scale)):
            roots, leaves, totals = found
        else:
            return self.sparse.flows(circuit, factors, want, scale)
        if not want.weights and scale is None:
            totals = roots.new_empty(len(roots), 0)
        return Flows(roots, leaves, totals)

    def mean_log(self, circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
        return self.sparse.mean_log(circuit, factors)

    def tangents(self, circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
        return self.sparse.tangents(circuit, factors, direction, scale)

    def states(self, circuit: AnyCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
        if draws is None or not isinstance(circuit, DenseCircuit) or not _shares_weights(factors):
            return self.sparse.states(circuit, factors, draws)
        template, copies = factors.template(), max(draws, 1)
        repeated = _repeated(circuit, factors, copies)
        if runs_kernels(template):
            from neurosym.engine.gpu import dense_launch

            roots, states = dense_launch.draw(circuit, repeated)
        elif found := _without_underflow(circuit, repeated, lambda wide: _draw(circuit, wide)):
            roots, states = found
        else:
            return self.sparse.states(circuit, factors, draws)
        return roots[: len(template)], states.view(copies, len(template), circuit.num_variables)[:draws]


def _shares_weights(factors: Factors) -> bool:
    return factors.weights is not None and len(factors.weights) == 1 and not factors.form.weight_logits


def _repeated(circuit: DenseCircuit, factors: Factors, copies: int) -> Factors:
    """With empty evidence if there are only weights, so that those are not what is copied."""
    if factors.template() is factors.weights:
        factors = factors._replace(evidence=factors.weights.new_full((1, circuit.num_variables), math.nan))
    return factors.repeat(copies)


def _without_underflow(
    circuit: DenseCircuit, factors: Factors, run: Callable[[Factors], tuple[Tensor, ...]]
) -> list[Tensor] | None:
    """What `run` gives, the roots first, in a dtype that loses no mass; `None` if there is none."""
    template = factors.template()
    with torch.autocast(template.device.type, enabled=False):
        results = run(factors)
        is_exact = _has_all_mass(circuit, factors, results[0])
        if not is_exact and template.dtype != torch.float64:
            wide = factors.each(Tensor.double)
            results = run(wide)
            is_exact = _has_all_mass(circuit, wide, results[0])
    return [part.to(template) for part in results] if is_exact or circuit.size > MAX_SIZE else None


def _has_all_mass(circuit: DenseCircuit, factors: Factors, roots: Tensor) -> bool:
    """A sum's largest input is scaled to 1, so it is safe unless that input's weight is tiny or pruned.

    Raising all such weights gives an upper bound on the roots, and underflow can only have lowered them.
    """
    assert factors.weights is not None
    logs, lowest = factors.weights[0], _LOWEST_LOG_WEIGHT[roots.dtype]
    if not logs.amin() < lowest:
        return True
    raised = logs.clamp(min=lowest)
    for step in circuit.steps:
        if step.kind == "input" and factors.leaves is None:  # A zero weight on an indicator is exact.
            raised[step.weights].masked_fill_(logs[step.weights] == -math.inf, -math.inf)
    if torch.equal(raised, logs):
        return True
    at_most = _flows(circuit, factors._replace(weights=raised[None]), VALUE, None).log_value
    rounding = _ROUNDING * torch.finfo(roots.dtype).eps * (1 + at_most.abs())
    return not (at_most - rounding > roots).any()


def _flows(circuit: DenseCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
    assert factors.weights is not None
    template, weights = factors.template(), _weights(factors)
    leaf_width, weight_width = want.widths(circuit, factors.form)
    roots, leaves = template.new_empty(len(template)), template.new_empty(len(template), leaf_width)
    totals = template.new_zeros(weight_width)
    looks_up = not want.leaves and suits_lookups(circuit, factors)
    lookups = Lookups(circuit, factors.weights[0]) if looks_up else None
    for place, piece in factors.pieces(_rows_at_once(circuit, template)):
        roots[place], traces = _upward(circuit, piece, weights, lookups)
        if not (want.leaves or want.weights):
            continue
        seed = (roots[place] != -math.inf).to(template) * (1 if scale is None else scale[place].to(template))
        reached = _downward(circuit, weights, traces, seed, want, totals, lookups)
        if want.leaves:
            leaves[place] = pull_back(reached, piece.leaves, want.gradients and piece.form.leaf_logits)
    if want.weights:
        totals.mul_(weights)
    if lookups:
        lookups.write_flows(totals)
    return Flows(roots, leaves, totals[None])


def _draw(circuit: DenseCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
    template, weights, units = factors.template(), _weights(factors), circuit.units
    rows, device = len(template), template.device
    roots, states = template.new_empty(rows), template.new_zeros(rows, circuit.num_variables)
    for place, piece in factors.pieces(_rows_at_once(circuit, template)):
        roots[place], traces = _upward(circuit, piece, weights, None)
        # Each region's unit, or -1 where the draw does not pass through it.
        chosen = torch.full((len(circuit.regions), len(roots[place])), -1, device=device)
        chosen[-1] = 0
        for step, trace in zip(reversed(circuit.steps), reversed(traces), strict=True):
            region, row = (chosen[step.regions] >= 0).nonzero(as_tuple=True)
            pick = chosen[step.regions][region, row]
            if isinstance(trace, _Trace):
                terms = weights[step.weights].view(step.shape)[region, pick] * trace.inputs[region, row]
                sums = terms.cumsum(1)
                threshold = torch.rand_like(sums[:, :1]) * sums[:, -1:]
                pick = (sums <= threshold).sum(1).clamp(max=step.shape[2] - 1)
            if step.kind == "input":
                states[place][row, on_device(step, "variables", device)[region]] = pick.to(states)
                continue
            pairs = step.kind == "kronecker"
            children = on_device(step, "sources", device)[region, pick // (units**2 if pairs else units)]
            chosen[children[:, 0], row] = (pick // units if pairs else pick) % units
            chosen[children[:, -1], row] = pick % units
    return roots, states


def _weights(factors: Factors) -> Tensor:
    assert factors.weights is not None
    return factors.weights[0].exp()


def _rows_at_once(circuit: DenseCircuit, like: Tensor) -> int:
    per_row = sum(step.shape[0] * max(step.shape[1:]) for step in circuit.steps)
    return max(128, _WORKSPACE_ELEMENTS.get(like.device.type, 1 << 27) // per_row)


def _upward(
    circuit: DenseCircuit, factors: Factors, weights: Tensor, lookups: Lookups | None
) -> tuple[Tensor, _Traces]:
    template, evidence = factors.template(), factors.evidence
    rows, device = len(template), template.device
    table, traces = template.new_empty(len(circuit.regions), rows, circuit.units), _Traces()
    if not lookups:
        leaves = allowed_leaves(circuit, factors)
    for step in circuit.steps:
        sources, matrix = on_device(step, "sources", device), weights[step.weights].view(step.shape)
        target = table[step.regions, :, : step.shape[1]]
        if step.kind == "input" and lookups and evidence is not None:
            traces.append(lookups.read(step, evidence, target))
            continue
        terms = leaves.T[sources].mT if step.kind == "input" else _products(step, table, sources)
        if step.kind == "product":
            target.copy_(terms)
            traces.append(None)
            continue
        shift = terms.amax(2, keepdim=True).nan_to_num_(math.nan, neginf=0)
        inputs = terms.sub_(shift).exp_()
        outputs = torch.bmm(inputs, matrix.mT)
        torch.log(outputs, out=target).add_(shift)
        traces.append(_Trace(inputs, outputs))
    return table[-1, :, 0], traces


def _products(step: Step, table: Tensor, sources: Tensor) -> Tensor:
    """The log-values that the step's weights mix, `(regions, rows, width)`."""
    terms = table.index_select(0, sources[..., 0].flatten())
    if step.kind != "sum":
        right = table.index_select(0, sources[..., 1].flatten())
        terms = (
            (terms[..., None] + right[..., None, :]).flatten(2)
            if step.kind == "kronecker"
            else terms.add_(right)
        )
    return terms.unflatten(0, sources.shape[:2]).transpose(1, 2).flatten(2)


def _downward(
    circuit: DenseCircuit,
    weights: Tensor,
    traces: _Traces,
    seed: Tensor,
    want: Want,
    totals: Tensor,
    lookups: Lookups | None,
) -> Tensor:
    """Returns the leaves' flows. Adds the weights' flows, each over its weight, into `totals`."""
    rows, units = len(seed), circuit.units
    table = seed.new_zeros(len(circuit.regions), rows, units)
    leaves = seed.new_zeros(circuit.one * want.leaves, rows)
    table[-1, :, 0] = seed
    for step, trace in zip(reversed(circuit.steps), reversed(traces), strict=True):
        sources, sent = on_device(step, "sources", seed.device), table[step.regions, :, : step.shape[1]]
        if isinstance(trace, Tensor):
            assert lookups is not None
            lookups.count(step, trace, sent)
            continue
        if trace is not None:
            ratios = sent.div_(trace.outputs.clamp_(min=torch.finfo(seed.dtype).tiny))
            if want.weights:
                totals[step.weights].view(step.shape).baddbmm_(ratios.mT, trace.inputs)
            if step.kind == "input" and not want.leaves:
                continue
            sent = torch.bmm(ratios, weights[step.weights].view(step.shape)).mul_(trace.inputs)
        if step.kind == "input":
            leaves.index_add_(0, sources.flatten(), sent.mT.flatten(0, 1))
            continue
        sent = sent.unflatten(2, (sources.shape[1], -1)).transpose(1, 2).flatten(0, 1)
        for side in range(sources.shape[2]):
            part = sent.unflatten(2, (units, units)).sum(3 - side) if step.kind == "kronecker" else sent
            table.index_add_(0, sources[..., side].flatten(), part.clone() if trace is None else part)
    return leaves.T
