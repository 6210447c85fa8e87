"""The backend of the `reference` passes. Batches too large for the workspace go through in pieces."""

import math

import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.engine import reference
from neurosym.engine.backend import (
    Factors,
    Flows,
    Want,
    mean_log_from_flows,
    on_device,
    pull_back,
    ruled_out,
)
from neurosym.engine.scanning import root_flows
from neurosym.engine.schedule import Schedule, schedule_of

WORKSPACE_ELEMENTS = 1 << 28


def fill_factors(circuit: AnyCircuit, factors: Factors, zeros: Tensor) -> Tensor:
    """Put log-values into `zeros`, `(leaves + weights + 1, rows)`. Returns which rows have no NaN."""
    leaves, weights, _ = zeros.split([circuit.one, circuit.num_weights, 1])
    for target, logs in ((leaves, factors.leaf_logs()), (weights, factors.weight_logs())):
        if logs is not None:
            target.copy_(logs.T)
    defined = zeros.amax(0) < math.inf
    if factors.evidence is not None:
        leaves.masked_fill_(ruled_out(circuit, factors.evidence).T, -math.inf)
    return defined


def flows(circuit: AnyCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
    schedule, template = schedule_of(circuit, want.skips_free(factors.form)), factors.template()
    leaf_width, weight_width = want.widths(circuit, factors.form)
    roots, leaves = template.new_empty(len(template)), template.new_empty(len(template), leaf_width)
    weights = template.new_zeros(len(template) if scale is None else 1, weight_width)
    for place, piece in factors.pieces(_rows_at_once(schedule)):
        roots[place], shares = _upward(circuit, schedule, piece, "sum")
        if not (leaf_width or weight_width):
            continue
        reached = _downward(schedule, shares, roots[place])[: schedule.one].T
        reached = reached if scale is None else reached * scale[place, None]
        of_leaves, of_weights = reached.split([circuit.one, circuit.num_weights], 1)
        if want.gradients:
            of_leaves = pull_back(of_leaves, piece.leaves, piece.form.leaf_logits)
            of_weights = pull_back(of_weights, piece.weights, piece.form.weight_logits)
        if leaf_width:
            leaves[place] = of_leaves
        if weight_width and scale is None:
            weights[place] = of_weights
        elif weight_width:
            weights += of_weights.sum(0)
    return Flows(roots, leaves, weights)


def mean_log(circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
    return mean_log_from_flows(flows, circuit, factors)


def tangents(circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
    schedule, result = schedule_of(circuit), direction.new_empty(direction.shape)
    edges, starts = (on_device(schedule, name, direction.device) for name in ("edges", "starts"))
    parents = schedule.one + 1 + torch.repeat_interleave(starts.diff(), output_size=len(edges))
    for place, piece in factors.pieces(_rows_at_once(schedule)):
        log_value, shares = _upward(circuit, schedule, piece, "sum")
        reached = _downward(schedule, shares, log_value)
        slopes = torch.zeros_like(reached)
        slopes[: schedule.one] = direction[place].T
        reference.average(schedule, shares, slopes)
        gaps = slopes[edges[:, 0]] + slopes[edges[:, 1]] + slopes[edges[:, 2]] - slopes[parents]
        slopes.zero_()[-1] = reached[-1] * scale[place]
        reference.downward(schedule, shares, slopes, reached[parents] * shares * gaps)
        result[place] = slopes[: schedule.one].T
    return result


def states(circuit: AnyCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
    schedule, template = schedule_of(circuit), factors.template()
    rows, copies = len(template), max(draws or 1, 1)
    variables = on_device(circuit, "leaf_variables", template.device)
    positions = on_device(circuit, "leaf_states", template.device)
    roots = template.new_empty(copies * rows)
    states = template.new_zeros(copies * rows, circuit.num_variables)
    for place, piece in factors.repeat(copies).pieces(_rows_at_once(schedule)):
        roots[place], shares = _upward(circuit, schedule, piece, "max" if draws is None else "draw")
        chosen = _downward(schedule, shares, roots[place])[: circuit.one]
        states[place].index_add_(1, variables, chosen.T * positions)
    return roots[:rows], states.view(copies, rows, circuit.num_variables)[:draws]


def _upward(
    circuit: AnyCircuit, schedule: Schedule, factors: Factors, pooling: reference.Pooling
) -> tuple[Tensor, Tensor]:
    template = factors.template()
    values = template.new_empty(schedule.num_nodes, len(template))
    defined = fill_factors(circuit, factors, values[: schedule.one + 1].zero_())
    values[schedule.one + 1] = -math.inf  # No pass writes a node without edges.
    shares = reference.upward(schedule, values, pooling)
    return values[-1].where(defined, math.nan), shares


def _downward(schedule: Schedule, shares: Tensor, log_value: Tensor) -> Tensor:
    reached = shares.new_zeros(schedule.num_nodes, len(log_value))
    reached[-1] = root_flows(log_value)
    reference.downward(schedule, shares, reached, None)
    return reached


def _rows_at_once(schedule: Schedule) -> int:
    return max(1, WORKSPACE_ELEMENTS // (schedule.num_nodes + len(schedule.edges)))
