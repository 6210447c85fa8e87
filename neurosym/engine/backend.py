"""What every backend computes."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from neurosym.engine.schedule import Schedule


class Factors(NamedTuple):
    """What a circuit is evaluated on: float32 or float64 matrices, each with all the rows or one for all.

    `leaves` and `weights` hold log-values, and `None` means all ones. A matrix of half the width holds
    logits: column `i` stands for the pair `2i, 2i + 1`, with the values `sigmoid(-z), sigmoid(z)`.
    `evidence` has a state or NaN for each variable, and zeroes the leaves that contradict it.
    """

    leaves: Tensor | None = None
    weights: Tensor | None = None
    evidence: Tensor | None = None

    def template(self) -> Tensor:
        """The matrix whose rows, dtype and device the results have."""
        present = [matrix for matrix in self if matrix is not None]
        for matrix in present:
            if matrix.shape[0] != 1:
                return matrix
        return present[-1]  # Evidence is the cheapest to repeat.

    def repeat(self, copies: int) -> "Factors":
        """All the rows, `copies` times over."""
        template = self.template()
        return Factors(
            *(m if m is None or (len(m) == 1 and m is not template) else m.repeat(copies, 1) for m in self)
        )


def pieces(factors: Factors, step: int) -> Iterator[tuple[slice, Factors]]:
    for first in range(0, len(factors.template()), step):
        place = slice(first, first + step)
        yield place, Factors(*(m if m is None or len(m) == 1 else m[place] for m in factors))


def log_values(matrix: Tensor, width: int) -> Tensor:
    """A matrix of `Factors` as `width` log-values."""
    if matrix.shape[-1] == width:
        return matrix
    return logsigmoid(torch.stack([-matrix, matrix], -1).flatten(-2))


def finite_logs(matrix: Tensor | None, width: int, like: Tensor) -> Tensor:
    """Log-values `(rows, width)` to multiply flows by: where one is `-inf`, nothing flows."""
    if matrix is None:
        return like.new_zeros(like.shape[0], width)
    return log_values(matrix, width).nan_to_num(neginf=0).expand(like.shape[0], -1)


def pull_back(flows: Tensor, matrix: Tensor) -> Tensor:
    """The gradient for a matrix of `Factors`, from that for its log-values."""
    if matrix.shape[-1] == flows.shape[-1]:
        return flows
    return flows[..., 1::2] * torch.sigmoid(-matrix) - flows[..., ::2] * torch.sigmoid(matrix)


class Backend(Protocol):
    """Rows whose value is zero get `-inf` and no flow. Rows with a NaN factor get NaN."""

    def flows(
        self, schedule: Schedule, factors: Factors, leaf_width: int, weight_width: int, scale: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The root's log-value `(rows,)`, and its gradients for the leaves and for the weights.

        The widths ask for a gradient by log-values (the flows), by logits (half), or for none (0).
        A `scale`, `(rows,)`, multiplies them, and has those for the weights added up into one row.
        """

    def mean_log(self, schedule: Schedule, factors: Factors) -> tuple[Tensor, Tensor]:
        """The root's log-value, and the sum over the leaves and weights of flow times log-value."""

    def tangents(self, schedule: Schedule, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
        """`Hessian @ direction + scale * gradient` of the root's log-value, `(rows, leaves + weights)`."""

    def states(self, schedule: Schedule, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
        """The root's log-value, and samples `(draws, rows, variables)`.

        With `draws=None`, the log-value and the one state of the best choice of edges.
        """
