"""When float32 is not enough, and what to compute on instead.

A large log-value absorbs the small ones that are added to it, and a probability near 1 its distance from 1.
"""

import math

import numpy as np
import torch
from torch import Tensor

from neurosym import engine
from neurosym.engine.masks import LARGEST, NEVER, UNCHANGED
from neurosym.tensors import is_traced

ABSORBING = 1e5  # From here on, a log-value in float32 is too coarse to tell ordinary logits apart.
_CANCELLING = 100  # A difference this much smaller than its terms has lost two of float32's seven digits.


def absorbs(log_values: Tensor) -> bool:
    """Whether some finite log-value is too large to trust. They must be `inspectable`."""
    sizes = np.abs(log_values.detach().numpy())
    limit = ABSORBING if sizes.dtype == np.float32 else LARGEST
    return bool(sizes.max(initial=0) > limit and (sizes[sizes < math.inf] > limit).any())


def cancels(terms: Tensor, differences: Tensor) -> bool:
    """Whether differences of such terms have lost too many digits. They must be `inspectable`."""
    if terms.dtype == torch.float64:
        return absorbs(terms)
    sizes = np.abs(terms.detach().numpy())
    if not sizes.max(initial=0) > _CANCELLING:
        return False
    results = np.maximum(np.abs(differences.detach().numpy()), 1)
    return absorbs(terms) or bool(((sizes > _CANCELLING * results) & (sizes < math.inf)).any())


def is_moderate(values: Tensor) -> bool:
    """Whether all are finite and small. On a GPU, and while torch traces, it says no without looking."""
    if is_traced() or values.is_cuda:
        return False
    if values.is_cpu:
        return bool(np.abs(values.detach().numpy()).max(initial=0) < ABSORBING)
    return not values.numel() or bool(values.detach().abs().max() < ABSORBING)


def doubled(values: Tensor) -> Tensor:
    """In float64, on devices that have it."""
    return values if values.is_mps else values.double()


def tamed(logits: Tensor) -> Tensor:
    """In float64, with masks such as -1e38 scaled down in each row so that they still decide."""
    if engine.may_launch(logits):
        from neurosym.engine.gpu import taming

        return taming.tamed(logits)
    logits = doubled(logits)
    plain = logits.detach()
    excess = (plain.abs() - UNCHANGED).nan_to_num(0, 0).clamp(min=0)
    scale = (LARGEST / excess.amax(-1, keepdim=True)).clamp(max=1)
    smaller = plain.sign() * (UNCHANGED + scale * excess)
    return torch.where(excess > 0, smaller + (logits - plain), logits)


def stand_in(logits: Tensor) -> Tensor:
    """For each row of tamed `(..., entries)`, a size for infinities that outweighs all else, `(..., 1)`."""
    return 4 * logits.nan_to_num(0, 0, 0).abs().sum(-1, keepdim=True) + NEVER


def finite(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Tamed logits without gradients, whose infinities have the size `stand_in`; and that size."""
    if engine.may_launch(logits):
        from neurosym.engine.gpu import taming

        return taming.finite(logits)
    logits = tamed(logits.detach())
    size = stand_in(logits)
    return logits.clamp(-size, size), size
