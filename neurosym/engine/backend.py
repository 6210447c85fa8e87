"""What every backend computes."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from neurosym.circuit import AnyCircuit
from neurosym.engine.constants import is_exporting
from neurosym.tensors import is_traced


class Form(NamedTuple):
    """How to read `Factors`. A logit `z` stands for two neighbours, `sigmoid(-z)` and `sigmoid(z)`."""

    leaf_logits: bool = False
    weight_logits: bool = False
    normalized: bool = False  # whether each variable's leaves, under the evidence, always add up to 1


LOG_VALUES = Form()


class Factors(NamedTuple):
    """What a circuit is evaluated on: float32 or float64 matrices, each with all the rows or one for all.

    `leaves` and `weights` hold log-values, unless `form` says logits, and `None` means all ones.
    `evidence` has a state or NaN for each variable, and zeroes the leaves that contradict it.
    """

    leaves: Tensor | None = None
    weights: Tensor | None = None
    evidence: Tensor | None = None
    form: Form = LOG_VALUES

    @property
    def matrices(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.leaves, self.weights, self.evidence

    def template(self) -> Tensor:
        """The matrix whose rows, dtype and device the results have."""
        last = None
        for matrix in (self.leaves, self.weights, self.evidence):
            if matrix is not None:
                if matrix.shape[0] != 1:
                    return matrix
                last = matrix
        assert last is not None, "a circuit is evaluated on at least one matrix"
        return last  # Evidence is the cheapest to repeat.

    def each(self, change: Callable[[Tensor], Tensor]) -> "Factors":
        """With every matrix that is present changed."""
        leaves, weights, evidence = [matrix if matrix is None else change(matrix) for matrix in self.matrices]
        return Factors(leaves, weights, evidence, self.form)

    def repeat(self, copies: int) -> "Factors":
        """All the rows, `copies` times over."""
        template = self.template()
        return self.each(lambda m: m if len(m) == 1 and m is not template else m.repeat(copies, 1))

    def pieces(self, rows: int) -> Iterator[tuple[slice, "Factors"]]:
        for first in range(0, len(self.template()), rows):
            place = slice(first, first + rows)
            yield place, self.each(lambda m: m if len(m) == 1 else m[place])  # noqa: B023

    def leaf_logs(self) -> Tensor | None:
        return (
            logs_of_logits(self.leaves) if self.leaves is not None and self.form.leaf_logits else self.leaves
        )

    def weight_logs(self) -> Tensor | None:
        is_logits = self.form.weight_logits
        return logs_of_logits(self.weights) if self.weights is not None and is_logits else self.weights


def check_factors(circuit: AnyCircuit, factors: Factors) -> None:
    """Kernels trust the shapes, so they are checked here."""
    template, form = factors.template(), factors.form
    if template.dtype != torch.float32 and template.dtype != torch.float64:
        raise ValueError(f"factors must be float32 or float64, got {template.dtype}")
    if form.leaf_logits and not circuit.boolean:
        raise ValueError("leaves fit as logits only if all variables have two states")
    if form.weight_logits and circuit.num_weights % 2:
        raise ValueError("weights fit as logits only if they come in pairs")
    expected = (
        ("leaves", factors.leaves, circuit.one // 2 if form.leaf_logits else circuit.one),
        ("weights", factors.weights, circuit.num_weights // 2 if form.weight_logits else circuit.num_weights),
        ("evidence", factors.evidence, circuit.num_variables),
    )
    for name, matrix, width in expected:
        if matrix is None:
            continue
        rows, columns = matrix.shape
        if columns != width or (rows != 1 and rows != template.shape[0]):
            raise ValueError(
                f"{name} of shape {(rows, columns)} do not fit {template.shape[0]} rows of {width}"
            )
        if matrix is not template and (matrix.dtype != template.dtype or matrix.device != template.device):
            raise ValueError(f"{name} must be {template.dtype} on {template.device}, like the other factors")


class Counts(NamedTuple):
    """What the shapes of a pass's results need of its circuit."""

    num_variables: int
    one: int
    num_weights: int


class Want(NamedTuple):
    """What `flows` returns beside the value: flows, or with `gradients`, the gradients of the factors.

    The two differ only for logits, and for normalized leaves by a constant for each variable.
    """

    leaves: bool = False
    weights: bool = False
    gradients: bool = False

    def widths(self, circuit: AnyCircuit | Counts, form: Form) -> tuple[int, int]:
        leaves = circuit.one // 2 if self.gradients and form.leaf_logits else circuit.one
        weights = circuit.num_weights // 2 if self.gradients and form.weight_logits else circuit.num_weights
        return leaves if self.leaves else 0, weights if self.weights else 0

    def skips_free(self, form: Form) -> bool:
        """Whether a variable that may take any state can be left out, since it only multiplies by 1."""
        return form.normalized and (self.gradients or not self.leaves)


VALUE = Want()
LEAVES = Want(leaves=True)
WEIGHTS = Want(weights=True)
LEAVES_AND_WEIGHTS = Want(leaves=True, weights=True)


class Flows(NamedTuple):
    """The root's log-value `(rows,)`, and a matrix each for the leaves and weights, empty if not wanted."""

    log_value: Tensor
    leaves: Tensor
    weights: Tensor

    def scaled(self, scale: Tensor | None) -> "Flows":
        """As `Backend.flows` returns them for this `scale`."""
        if scale is None:
            return self
        weights = (self.weights * scale[:, None]).sum(0, keepdim=True)
        return Flows(self.log_value, self.leaves * scale[:, None], weights)


class Prepared(Protocol):
    prepared: dict[Hashable, Any]


def on_device(owner: Prepared, name: str, device: torch.device) -> Tensor:
    """One of the owner's arrays, copied to the device once."""
    if is_traced():  # What is made now is no real tensor, and must not be kept.
        return torch.tensor(getattr(owner, name), device=device)
    if (name, device) not in owner.prepared:
        with torch.inference_mode(False):  # An inference tensor would break later training.
            owner.prepared[name, device] = torch.tensor(getattr(owner, name), device=device)
    return owner.prepared[name, device]


def ruled_out(circuit: AnyCircuit, evidence: Tensor) -> Tensor:
    """Which leaves, `(..., leaves)`, contradict the evidence."""
    variables = on_device(circuit, "leaf_variables", evidence.device)
    states = on_device(circuit, "leaf_states", evidence.device)
    return (evidence.index_select(-1, variables) - states).abs() > 0


def log_sigmoid(logits: Tensor) -> Tensor:
    """torch's own is exported as the log of a sigmoid, which underflows."""
    return logits.clamp(max=0) - (-logits.abs()).exp().log1p() if is_exporting() else logsigmoid(logits)


def logs_of_logits(logits: Tensor) -> Tensor:
    """`(..., 2 n)` log-values from `(..., n)` logits."""
    return log_sigmoid(torch.stack([-logits, logits], -1).flatten(-2))


def finite_logs(logs: Tensor | None, width: int, like: Tensor) -> Tensor:
    """Log-values `(rows, width)` to multiply flows by: where one is `-inf`, nothing flows."""
    if logs is None:
        return like.new_zeros(like.shape[0], width)
    return logs.nan_to_num(neginf=0).expand(like.shape[0], -1)


def pull_back(flows: Tensor, matrix: Tensor | None, is_logits: bool) -> Tensor:
    """The gradient for a matrix of `Factors`, from that for its log-values."""
    if matrix is None or not is_logits:
        return flows
    return flows[..., 1::2] * torch.sigmoid(-matrix) - flows[..., ::2] * torch.sigmoid(matrix)


class Backend(Protocol):
    """Rows whose value is zero get `-inf` and no flow. Rows with a NaN factor get NaN."""

    def flows(self, circuit: AnyCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
        """A `scale`, `(rows,)`, multiplies the flows, and has the weights' added up into one row."""

    def mean_log(self, circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
        """The root's log-value, and the sum over the leaves and weights of flow times log-value."""

    def tangents(self, circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
        """`Hessian @ direction + scale * gradient` of the root's log-value, `(rows, leaves + weights)`."""

    def states(self, circuit: AnyCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
        """The root's log-value, and samples `(draws, rows, variables)`.

        With `draws=None`, the log-value and the one state of the best choice of edges.
        """


def mean_log_from_flows(
    flows: Callable[..., Flows], circuit: AnyCircuit, factors: Factors
) -> tuple[Tensor, Tensor]:
    """`Backend.mean_log`, for a backend without a pass of its own for it."""
    roots, leaves, weights = flows(circuit, factors, Want(True, factors.weights is not None), None)
    of_leaves = leaves * finite_logs(factors.leaf_logs(), leaves.shape[1], roots)
    of_weights = weights * finite_logs(factors.weight_logs(), weights.shape[1], roots)
    return roots, of_leaves.sum(1) + of_weights.sum(1)
