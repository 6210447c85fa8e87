"""Building a circuit a whole array of nodes at a time."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neurosym.circuit.builder import FALSE
from neurosym.circuit.circuit import NO_WEIGHT, Circuit, Indices, cardinalities_of, first_leaves
from neurosym.circuit.limits import Limits


class TableBuilder:
    """Like `Builder`, for arrays of any shape. It shares nothing, and leaves unused nodes in."""

    def __init__(self, variables: Any, limits: Limits | None = None) -> None:
        self.cardinalities, self.limits = cardinalities_of(variables), limits or Limits()
        self.first_leaves, self.one = first_leaves(self.cardinalities), int(self.cardinalities.sum())
        self.size, self._next = 0, self.one + 1
        self._parts: list[tuple[Any, ...]] = []

    def sums(self, left: ArrayLike, right: ArrayLike, columns: ArrayLike = NO_WEIGHT) -> Indices:
        """A node for each index but the last, along which its edges lie. The arguments broadcast."""
        left, right, columns = np.broadcast_arrays(left, right, columns)
        self.limits.check(self.size + left.size // 8)  # before the masks take memory
        kept = (left != FALSE) & (right != FALSE)
        arities = kept.sum(-1)
        alive = arities > 0
        nodes = np.where(alive, self._next - 1 + alive.cumsum().reshape(alive.shape), FALSE).astype(np.int32)
        self.size, self._next = self.size + int(arities.sum()), self._next + int(alive.sum())
        self.limits.check(self.size)
        self._parts.append(
            (arities[alive], *(array[kept].astype(np.int32) for array in (left, right, columns)))
        )
        return nodes

    def build(self, deterministic: bool, num_weights: int) -> Circuit:
        """The last node is the root."""
        arities, left, right, columns = map(np.concatenate, zip(*self._parts, strict=True))
        starts = np.append(0, arities.cumsum())
        return Circuit(self.cardinalities, starts, left, right, columns, deterministic, num_weights)
