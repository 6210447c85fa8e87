"""The engine's interface: passes over a circuit, with their derivatives."""

import math
from typing import Any

import torch
from torch import Tensor

from neurosym.circuit import Circuit
from neurosym.engine import dispatch
from neurosym.engine.backend import Factors, finite_logs, pull_back
from neurosym.engine.levelwise import contradicted
from neurosym.engine.schedule import schedule_of


def log_value(circuit: Circuit, factors: Factors) -> Tensor:
    """The log of the root's value, `(rows,)`. It can be differentiated twice."""
    _check(circuit, factors)
    leaves, weights, evidence = factors
    tracking = torch.is_grad_enabled()
    leaf_width = leaves.shape[1] if tracking and leaves is not None and leaves.requires_grad else 0
    weight_width = weights.shape[1] if tracking and weights is not None and weights.requires_grad else 0
    sum_to_one = leaves is not None and leaves.shape[1] != circuit.one and evidence is None
    if leaf_width or weight_width:
        return _LogValue.apply(circuit, leaves, weights, evidence, leaf_width, weight_width, sum_to_one)
    return dispatch.flows(circuit.key, leaves, weights, evidence, 0, 0, sum_to_one, None)[0]


def flows(circuit: Circuit, factors: Factors, of_weights: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The root's log-value, and the fractions of it that pass through each leaf and, if asked, weight.

    The shapes are `(rows,)`, `(rows, leaves)` and `(rows, weights or 0)`. All can be differentiated once.
    """
    _check(circuit, factors)
    leaves, weights, evidence = factors
    return _Flows.apply(circuit, leaves, weights, evidence, circuit.num_weights if of_weights else 0)


def total_flows(
    circuit: Circuit, factors: Factors, scale: Tensor, of_leaves: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Like `flows` times each row's `scale`, without gradients. The weights' add up to `(1, weights)`."""
    constants = _constants(circuit, factors)
    if scale.shape != constants.template().shape[:1] or (
        factors.weights is not None and len(factors.weights) > 1
    ):
        raise ValueError("total flows need one scale for each row, and weights that all rows share")
    scale = scale.to(constants.template())
    return dispatch.flows(circuit.key, *constants, circuit.one * of_leaves, circuit.num_weights, False, scale)


def choice_entropy(circuit: Circuit, factors: Factors) -> Tensor:
    """The entropy `(rows,)` of the choices of edges, weighted by their values. It has one derivative."""
    _check(circuit, factors)
    return _ChoiceEntropy.apply(circuit, factors.leaves, factors.weights, factors.evidence)


def best_state(circuit: Circuit, factors: Factors) -> tuple[Tensor, Tensor]:
    """The log-value `(rows,)` and state `(rows, variables)` of the best choice of edges."""
    return dispatch.best_state(circuit.key, *_constants(circuit, factors), circuit.num_variables)


def best_states(circuit: Circuit, factors: Factors, k: int) -> tuple[Tensor, Tensor]:
    """The same for the `k` best choices, with `k` first. Missing ones repeat the best with `-inf`."""
    return dispatch.best_states(circuit.key, *_constants(circuit, factors), circuit.num_variables, k)


def drawn_states(circuit: Circuit, factors: Factors, draws: int) -> tuple[Tensor, Tensor]:
    """The root's log-value `(rows,)`, and states `(draws, rows, variables)` in proportion to theirs."""
    constants = _constants(circuit, factors)
    return dispatch.drawn_states(circuit.key, *constants, circuit.num_variables, draws, torch.rand(()))


def ruled_out(circuit: Circuit, evidence: Tensor) -> Tensor:
    """Which leaves, `(..., leaves)`, contradict the evidence."""
    return contradicted(schedule_of(circuit), evidence)


def _constants(circuit: Circuit, factors: Factors) -> Factors:
    _check(circuit, factors)
    return Factors(*[matrix if matrix is None else matrix.detach() for matrix in factors])


def _check(circuit: Circuit, factors: Factors) -> None:
    """Kernels trust the shapes, so they are checked here."""
    template = factors.template()
    if template.dtype != torch.float32 and template.dtype != torch.float64:
        raise ValueError(f"factors must be float32 or float64, got {template.dtype}")
    widths = (circuit.one, circuit.num_weights, circuit.num_variables)
    for name, matrix, width in zip(("leaves", "weights", "evidence"), factors, widths, strict=True):
        if matrix is None:
            continue
        rows, columns = matrix.shape
        fits = columns == width or (
            2 * columns == width and (name == "weights" or (name == "leaves" and circuit.boolean))
        )
        if not fits or (rows != 1 and rows != template.shape[0]):
            raise ValueError(
                f"{name} of shape {(rows, columns)} do not fit {template.shape[0]} rows of {width}"
            )
        if matrix is not template and (matrix.dtype != template.dtype or matrix.device != template.device):
            raise ValueError(f"{name} must be {template.dtype} on {template.device}, like the other factors")


class _LogValue(torch.autograd.Function):
    """The gradient is taken in the forward call, while the upward pass is still in cache."""

    @staticmethod
    def forward(
        ctx: Any,
        circuit: Circuit,
        leaves: Tensor | None,
        weights: Tensor | None,
        evidence: Tensor | None,
        leaf_width: int,
        weight_width: int,
        skip_free: bool,
    ) -> Tensor:
        # Shared weights wait for the rows' upstream gradients, so that they are added up in the pass.
        rows = Factors(leaves, weights, evidence).template().shape[0]
        ctx.deferred = weights is not None and weight_width > 0 and rows > weights.shape[0]
        ctx.circuit, ctx.widths = circuit, (leaf_width, weight_width)
        widths = (0, 0) if ctx.deferred else (leaf_width, weight_width)
        result, *gradients = dispatch.flows(circuit.key, leaves, weights, evidence, *widths, skip_free, None)
        ctx.save_for_backward(leaves, weights, evidence, *gradients)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        leaves, weights, evidence, for_leaves, for_weights = ctx.saved_tensors
        want_leaves, want_weights = ctx.widths[0] > 0, ctx.widths[1] > 0
        if torch.is_grad_enabled():  # A second derivative may follow, so the flows need a graph.
            _, for_leaves, for_weights = flows(ctx.circuit, Factors(leaves, weights, evidence), want_weights)
            for_leaves = pull_back(for_leaves, leaves) if want_leaves else None
            for_weights = pull_back(for_weights, weights) if want_weights else None
        elif ctx.deferred:
            _, for_leaves, for_weights = dispatch.flows(
                ctx.circuit.key, leaves, weights, evidence, ctx.widths[0], ctx.widths[1], False, upstream
            )
            return None, for_leaves if want_leaves else None, for_weights, None, None, None, None
        upstream = upstream.unsqueeze(1)
        for_leaves = upstream * for_leaves if want_leaves else None
        for_weights = upstream * for_weights if want_weights else None
        return None, for_leaves, for_weights, None, None, None, None


class _Flows(torch.autograd.Function):
    """Flows are the gradient of the log-value, so their own gradient is a Hessian-vector product."""

    @staticmethod
    def forward(
        ctx: Any,
        circuit: Circuit,
        leaves: Tensor | None,
        weights: Tensor | None,
        evidence: Tensor | None,
        weight_width: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.circuit = circuit
        ctx.save_for_backward(leaves, weights, evidence)
        return dispatch.flows(circuit.key, leaves, weights, evidence, circuit.one, weight_width, False, None)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *directions: Tensor) -> tuple[Tensor | None, ...]:
        direction, width = torch.cat(directions, 1), ctx.circuit.one + ctx.circuit.num_weights
        return *_second_order(
            ctx, torch.nn.functional.pad(direction, (0, width - direction.shape[1])), upstream
        ), None


class _ChoiceEntropy(torch.autograd.Function):
    """`log Z - flows . logs`, whose gradient is minus the Hessian of `log Z` times the logs."""

    @staticmethod
    def forward(
        ctx: Any, circuit: Circuit, leaves: Tensor | None, weights: Tensor | None, evidence: Tensor | None
    ) -> Tensor:
        ctx.circuit = circuit
        ctx.save_for_backward(leaves, weights, evidence)
        total, mean = dispatch.mean_log(circuit.key, leaves, weights, evidence)
        return total.masked_fill(total == -math.inf, 0) - mean

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        leaves, weights, _ = ctx.saved_tensors
        logs = [
            finite_logs(leaves, ctx.circuit.one, upstream),
            finite_logs(weights, ctx.circuit.num_weights, upstream),
        ]
        return _second_order(ctx, torch.cat(logs, 1) * -upstream[:, None], torch.zeros_like(upstream))


def _second_order(ctx: Any, direction: Tensor, scale: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients for a function's circuit, leaves, weights and evidence, from the tangent pass."""
    refuse_higher_derivative("marginals and entropies have one derivative, and log-probabilities two")
    circuit, (leaves, weights, evidence) = ctx.circuit, ctx.saved_tensors
    total = dispatch.tangents(circuit.key, leaves, weights, evidence, direction, scale)
    for_leaves = pull_back(total[:, : circuit.one], leaves) if ctx.needs_input_grad[1] else None
    for_weights = pull_back(total[:, circuit.one :], weights) if ctx.needs_input_grad[2] else None
    return None, for_leaves, for_weights, None


def refuse_higher_derivative(reason: str) -> None:
    """For backward methods that build no graph, which would otherwise pass for constants."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"cannot differentiate again (create_graph=True): {reason}")
