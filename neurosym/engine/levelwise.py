"""A backend made of three passes over `(nodes, rows)` tensors, as the reference and the GPU provide."""

import math
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from neurosym.engine.backend import Factors, finite_logs, log_values, pieces, pull_back
from neurosym.engine.schedule import Schedule

Reduction = Literal["sum", "max", "draw"]
WORKSPACE_ELEMENTS = 1 << 28


class Passes(Protocol):
    """Each fills its `(nodes, rows)` tensor in place. Shares are `(edges, rows)`."""

    def upward(self, schedule: Schedule, values: Tensor, reduction: Reduction) -> Tensor:
        """Log-values of the inner nodes. Returns the shares: one-hot for "max" and "draw"."""

    def average(self, schedule: Schedule, shares: Tensor, tangents: Tensor) -> None:
        """Each inner node gets the mean, by share, of the sums of its edges' three factors."""

    def downward(self, schedule: Schedule, shares: Tensor, flows: Tensor, sources: Tensor | None) -> None:
        """Each edge adds its share of its node's flow, plus its source, to its three factors."""


def on_device(schedule: Any, name: str, device: torch.device) -> Tensor:
    """An array of a schedule, copied to the device once."""
    if (name, device) not in schedule.prepared:
        with torch.inference_mode(False):  # An inference tensor would break later training.
            schedule.prepared[name, device] = torch.tensor(getattr(schedule, name), device=device)
    return schedule.prepared[name, device]


def contradicted(schedule: Any, evidence: Tensor) -> Tensor:
    """Which leaves `(..., leaves)` the evidence rules out."""
    variables, states = (
        on_device(schedule, name, evidence.device) for name in ("leaf_variables", "leaf_states")
    )
    return (evidence.index_select(-1, variables) - states).abs() > 0


def fill_factors(schedule: Schedule, factors: Factors, zeros: Tensor) -> Tensor:
    """Put log-values into `zeros`, `(leaves + weights + 1, rows)`. Returns which rows have no NaN."""
    leaves, weights, _ = zeros.split([schedule.num_leaves, schedule.num_weights, 1])
    for target, matrix in ((leaves, factors.leaves), (weights, factors.weights)):
        if matrix is not None:
            target.copy_(log_values(matrix, len(target)).T)
    defined = zeros.amax(0) < math.inf
    if factors.evidence is not None:
        leaves.masked_fill_(contradicted(schedule, factors.evidence).T, -math.inf)
    return defined


class Levelwise:
    """The `Backend` of some `Passes`. Batches too large for the workspace go through in pieces."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def flows(
        self, schedule: Schedule, factors: Factors, leaf_width: int, weight_width: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        template = factors.template()
        roots, leaves = template.new_empty(len(template)), template.new_empty(len(template), leaf_width)
        weights = template.new_zeros(len(template) if scale is None else 1, weight_width)
        for place, piece in pieces(factors, _rows_at_once(schedule)):
            roots[place], shares = self._upward(schedule, piece, "sum")
            if not (leaf_width or weight_width):
                continue
            flows = self._downward(schedule, shares, roots[place])[: schedule.one].T
            flows = flows if scale is None else flows * scale[place, None]
            if leaf_width:
                leaves[place] = _narrowed(flows[:, : schedule.num_leaves], piece.leaves, leaf_width)
            if weight_width and scale is None:
                weights[place] = _narrowed(flows[:, schedule.num_leaves :], piece.weights, weight_width)
            elif weight_width:
                weights += _narrowed(flows[:, schedule.num_leaves :], piece.weights, weight_width).sum(0)
        return roots, leaves, weights

    def mean_log(self, schedule: Schedule, factors: Factors) -> tuple[Tensor, Tensor]:
        roots, *flows = self.flows(schedule, factors, schedule.num_leaves, schedule.num_weights, None)
        leaves, weights = (
            (f * finite_logs(m, f.shape[1], f)).sum(1) for f, m in zip(flows, factors, strict=False)
        )
        return roots, leaves + weights

    def tangents(self, schedule: Schedule, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
        result = direction.new_empty(direction.shape)
        edges, starts = (on_device(schedule, name, direction.device) for name in ("edges", "starts"))
        parents = schedule.one + 1 + torch.repeat_interleave(starts.diff(), output_size=len(edges))
        for place, piece in pieces(factors, _rows_at_once(schedule)):
            log_value, shares = self._upward(schedule, piece, "sum")
            flows = self._downward(schedule, shares, log_value)
            tangents = torch.zeros_like(flows)
            tangents[: schedule.one] = direction[place].T
            self.passes.average(schedule, shares, tangents)
            gaps = tangents[edges[:, 0]] + tangents[edges[:, 1]] + tangents[edges[:, 2]] - tangents[parents]
            tangents.zero_()[-1] = flows[-1] * scale[place]
            self.passes.downward(schedule, shares, tangents, flows[parents] * shares * gaps)
            result[place] = tangents[: schedule.one].T
        return result

    def states(self, schedule: Schedule, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
        template, copies = factors.template(), max(draws or 1, 1)
        rows, shape = len(template), (copies * len(template), len(schedule.cardinalities))
        variables, codes = (
            on_device(schedule, name, template.device) for name in ("leaf_variables", "leaf_states")
        )
        roots, states = template.new_empty(copies * rows), template.new_zeros(shape)
        for place, piece in pieces(factors.repeat(copies), _rows_at_once(schedule)):
            roots[place], shares = self._upward(schedule, piece, "max" if draws is None else "draw")
            chosen = self._downward(schedule, shares, roots[place])[: schedule.num_leaves]
            states[place].index_add_(1, variables, chosen.T * codes)
        return roots[:rows], states.view(copies, rows, shape[1])[:draws]

    def _upward(self, schedule: Schedule, factors: Factors, reduction: Reduction) -> tuple[Tensor, Tensor]:
        template = factors.template()
        values = template.new_empty(schedule.num_nodes, len(template))
        defined = fill_factors(schedule, factors, values[: schedule.one + 1].zero_())
        shares = self.passes.upward(schedule, values, reduction)
        return values[-1].where(defined, math.nan), shares

    def _downward(self, schedule: Schedule, shares: Tensor, log_value: Tensor) -> Tensor:
        flows = shares.new_zeros(schedule.num_nodes, len(log_value))
        flows[-1] = log_value.where(log_value.isnan(), log_value > -math.inf)
        self.passes.downward(schedule, shares, flows, None)
        return flows


def _narrowed(flows: Tensor, matrix: Tensor | None, width: int) -> Tensor:
    return flows if matrix is None or flows.shape[1] == width else pull_back(flows, matrix)


def _rows_at_once(schedule: Schedule) -> int:
    return max(1, WORKSPACE_ELEMENTS // (schedule.num_nodes + len(schedule.edges)))
