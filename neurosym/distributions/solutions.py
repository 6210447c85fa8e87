"""The check that every row has a state, as an operator so that traced code raises it too."""

import math

import torch
from torch import Tensor

from neurosym.engine.constants import is_exporting
from neurosym.engine.dispatch import is_portable
from neurosym.errors import UnsatisfiableError
from neurosym.tensors import is_traced

NO_STATE = -1  # where an error cannot be raised: on a GPU, and in a graph of standard operators


def _check(log_value: Tensor) -> None:
    if not math.isfinite(log_value.sum().item()) and len(failed := (~log_value.isfinite()).nonzero()):
        index = failed[0].tolist()
        row = f"row {index[0] if len(index) == 1 else tuple(index)}" if index else "the row"
        if log_value[tuple(index)].isnan():
            raise ValueError(f"{row} has NaN logits")
        raise UnsatisfiableError(f"{row} has no valid state: its inputs or evidence break the constraint")


@torch.library.custom_op("neurosym::require_solution", mutates_args=())
def _checked_copy(states: Tensor, log_value: Tensor) -> Tensor:
    _check(log_value)
    return states.clone()


_checked_copy.register_fake(lambda states, log_value: torch.empty_like(states))


@_checked_copy.register_vmap
def _(info: object, axes: tuple[int | None, int | None], states: Tensor, log_value: Tensor) -> object:
    return _checked_copy(states, log_value if axes[1] is None else log_value.movedim(axes[1], 0)), axes[0]


def require_solution(states: Tensor, log_value: Tensor) -> Tensor:
    """`states`, `(..., *batch, variables)`, unless some row's `log_value`, `(*batch,)`, is not finite."""
    if not is_traced():
        _check(log_value)
        return states
    if is_exporting() and is_portable():
        return _marked(states, log_value)
    return _checked_copy(states, log_value)


def states_if_any(states: Tensor, log_value: Tensor) -> Tensor:
    """The same, but a GPU is not kept waiting: there, such a row gets `NO_STATE`."""
    return _marked(states, log_value) if states.is_cuda else require_solution(states, log_value)


def _marked(states: Tensor, log_value: Tensor) -> Tensor:
    return states.where(log_value.unsqueeze(-1) > -math.inf, NO_STATE)
