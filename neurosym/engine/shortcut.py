"""A loss on the CPU, from logits to one number, as one kernel and one node of autograd.

On small circuits, each further step of torch would cost as much as the kernel does.
"""

import math
from collections.abc import Callable
from typing import Literal, TypeGuard

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit, Circuit
from neurosym.circuit.chain import ChainCircuit
from neurosym.circuit.circuit import Indices
from neurosym.engine import dispatch
from neurosym.engine.cpu.kernels import Matrix
from neurosym.engine.cpu.launch import as_array
from neurosym.engine.cpu.plain_launch import losses_of, suits
from neurosym.engine.passes import Context, Gradients
from neurosym.tensors import broadcast

Reduction = Literal["mean", "sum", "none"]
#: A loss from logits and inputs, by the passes.
General = Callable[[Tensor, Tensor | None], Tensor]


def takes_shortcut(circuit: AnyCircuit | None, logits: Tensor) -> TypeGuard[Circuit | ChainCircuit]:
    size = logits.numel() if dispatch.uses_numba(logits) else 0
    return size > 0 and suits(circuit, rows=size // logits.shape[-1])


def shortcut_loss(
    circuit: Circuit | ChainCircuit,
    layout: Indices,
    logits: Tensor,
    inputs: Tensor | None,
    is_entropy: bool,
    reduction: Reduction,
    general: General,
) -> Tensor | None:
    """Minus the log of the root's value, or the entropy; exact near zero too. `None` leaves it to the passes.

    `logits` is `(..., width)` and `inputs` `(..., inputs)`, with a `layout` as in `plain_kernels.py`.
    `general` gives the same result, and serves for second derivatives.
    """
    values, known = as_array(logits), None
    batch = values.shape[:-1]
    if inputs is not None:
        if broadcast(batch, inputs.shape[:-1]) != batch:
            return None
        inputs = inputs.to(logits, copy=True)  # The caller may change its own before `general` runs.
        known = as_array(inputs.expand(*batch, -1)).reshape(-1, inputs.shape[-1])
    scale = 1 / math.prod(batch) if reduction == "mean" else 1.0
    has_gradient = logits.requires_grad and torch.is_grad_enabled()
    rows = values.reshape(-1, values.shape[-1])
    found = losses_of(circuit, layout, rows, known, is_entropy, scale if has_gradient else None)
    if found is None:
        return None
    loss = found.each.reshape(batch) if reduction == "none" else np.array(found.total * scale, values.dtype)
    if not has_gradient:
        return torch.from_numpy(loss)
    return _WithGradient.apply(logits, inputs, loss, found.gradient.reshape(values.shape), general)


class _WithGradient(torch.autograd.Function):
    """A loss whose gradient is known already."""

    @staticmethod
    def forward(
        ctx: Context, logits: Tensor, inputs: Tensor | None, loss: Matrix, gradient: Matrix, general: General
    ) -> Tensor:
        ctx.general = general
        ctx.save_for_backward(logits, inputs, torch.from_numpy(gradient))
        return torch.from_numpy(loss)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> Gradients:
        logits, inputs, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative may follow, so the gradient needs a graph.
            unhooked = logits.view_as(logits)
            loss = ctx.general(unhooked, inputs)
            [gradient] = torch.autograd.grad(loss, unhooked, upstream, create_graph=True)
        else:
            gradient = gradient * (upstream.unsqueeze(-1) if upstream.dim() else upstream)
        return gradient, None, None, None, None
