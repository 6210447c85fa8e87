"""A backend made of three passes over `(nodes, rows)` tensors, as the reference and the GPU provide."""

import math
from collections.abc import Iterator
from typing import Literal, Protocol

import torch
from torch import Tensor

from neurosym.engine.backend import Factors, log_values, pull_back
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


def on_device(schedule: Schedule, name: str, device: torch.device) -> Tensor:
    """An array of the schedule, copied to the device once."""
    if (name, device) not in schedule.prepared:
        with torch.inference_mode(False):  # An inference tensor would break later training.
            schedule.prepared[name, device] = torch.tensor(getattr(schedule, name), device=device)
    return schedule.prepared[name, device]


def fill_factors(schedule: Schedule, factors: Factors, zeros: Tensor) -> Tensor:
    """Put log-values into `zeros`, `(leaves + weights + 1, rows)`. Returns which rows have no NaN."""
    leaves, weights, _ = zeros.split([schedule.num_leaves, schedule.num_weights, 1])
    for target, matrix in ((leaves, factors.leaves), (weights, factors.weights)):
        if matrix is not None:
            target.copy_(log_values(matrix, len(target)).T)
    defined = zeros.amax(0) < math.inf
    if factors.evidence is not None:
        leaves[::2].masked_fill_(factors.evidence.T > 0.25, -math.inf)
        leaves[1::2].masked_fill_(factors.evidence.T < 0.75, -math.inf)
    return defined


class Levelwise:
    """The `Backend` of some `Passes`. Batches too large for the workspace go through in pieces."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def flows(
        self, schedule: Schedule, factors: Factors, leaf_width: int, weight_width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        template = factors.template()
        rows = len(template)
        results = [template.new_empty(shape) for shape in (rows, (rows, leaf_width), (rows, weight_width))]
        for place, piece in _pieces(schedule, factors):
            log_value, shares = self._upward(schedule, piece, "sum")
            results[0][place] = log_value
            if leaf_width or weight_width:
                flows = self._downward(schedule, shares, log_value)[: schedule.one].T
                parts = flows.split([schedule.num_leaves, schedule.num_weights], dim=1)
                for result, part, matrix in zip(results[1:], parts, piece, strict=False):
                    if result.shape[1] == part.shape[1]:
                        result[place] = part
                    elif result.shape[1] and matrix is not None:
                        result[place] = pull_back(part, matrix)
        return results[0], results[1], results[2]

    def tangents(self, schedule: Schedule, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
        result = direction.new_empty(direction.shape)
        edges, starts = (on_device(schedule, name, direction.device) for name in ("edges", "starts"))
        parents = schedule.one + 1 + torch.repeat_interleave(starts.diff(), output_size=len(edges))
        for place, piece in _pieces(schedule, factors):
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
        rows, variables = len(template), schedule.num_leaves // 2
        factors = Factors(*(m if m is None else m.expand(rows, -1).repeat(copies, 1) for m in factors))
        roots, states = template.new_empty(copies * rows), template.new_empty(copies * rows, variables)
        for place, piece in _pieces(schedule, factors):
            roots[place], shares = self._upward(schedule, piece, "max" if draws is None else "draw")
            states[place] = self._downward(schedule, shares, roots[place])[1 : schedule.num_leaves : 2].T
        return roots[:rows], states.view(copies, rows, variables)[:draws]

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


def _pieces(schedule: Schedule, factors: Factors) -> Iterator[tuple[slice, Factors]]:
    step = max(1, WORKSPACE_ELEMENTS // (schedule.num_nodes + len(schedule.edges)))
    for first in range(0, len(factors.template()), step):
        place = slice(first, first + step)
        yield place, Factors(*(m if m is None or len(m) == 1 else m[place] for m in factors))
