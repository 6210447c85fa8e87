"""A log-softmax that takes infinite logits, in one launch, as `distributions/softmaxes.py` defines it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from neurosym.engine.gpu.launching import INFINITY, launch, scratch, unspecialized
from neurosym.engine.passes import Context

MOST_STATES = 1024  # A program holds this many logits at once.


@unspecialized
def normalise(
    logits: tl.tensor,
    result: tl.tensor,
    choices: tl.tensor,
    states: tl.tensor,
    LIMIT: tl.constexpr,
    CHOICES: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    choice = tl.program_id(0).to(tl.int64) * CHOICES + tl.arange(0, CHOICES)[:, None]
    state = tl.arange(0, STATES)[None, :]
    place, inside = choice * states + state, (choice < choices) & (state < states)
    z = tl.load(logits + place, inside, -INFINITY)
    has_certainty = tl.max(z, 1, keep_dims=True) == INFINITY
    is_impossible = (z == -INFINITY) | (has_certainty & (z < INFINITY))
    limit = tl.full((), LIMIT, z.dtype)
    bounded = tl.where(is_impossible, -INFINITY, tl.where(z > limit, limit, tl.where(z < -limit, -limit, z)))
    shifted = bounded - tl.maximum(tl.max(bounded, 1, keep_dims=True), -limit)
    log_total = tl.log(tl.sum(tl.exp(shifted), 1, keep_dims=True))
    tl.store(result + place, tl.where(is_impossible, -INFINITY, shifted - log_total), inside)


def _run(logits: Tensor, limit: float) -> Tensor:
    result, states = scratch(logits.shape, logits.dtype, logits), logits.shape[-1]
    choices, padded = logits.numel() // states, triton.next_power_of_2(states)
    at_once = MOST_STATES // padded
    arguments = (logits.contiguous(), result, choices, states)
    launch(
        normalise, (triton.cdiv(choices, at_once),), *arguments, LIMIT=limit, CHOICES=at_once, STATES=padded
    )
    return result


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, logits: Tensor, limit: float) -> Tensor:
        result = _run(logits, limit)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> tuple[Tensor, None]:
        (result,) = ctx.saved_tensors
        return torch.addcmul(upstream, result.exp(), upstream.sum(-1, keepdim=True), value=-1), None


def log_softmax(logits: Tensor, limit: float) -> Tensor:
    """Along the last axis. Finite logits count as at most `limit` in size."""
    needs_gradient = logits.requires_grad and torch.is_grad_enabled()
    return _LogSoftmax.apply(logits, limit) if needs_gradient else _run(logits, limit)
