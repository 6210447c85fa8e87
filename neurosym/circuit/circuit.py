"""`Circuit`: a smooth, decomposable sum-product graph held in arrays."""

import hashlib
import itertools
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int32]
NO_WEIGHT = -1


def _frozen(values: ArrayLike) -> Indices:
    array = np.ascontiguousarray(values, dtype=np.int32).view()
    array.flags.writeable = False
    return array


def cardinalities_of(variables: Any) -> Indices:
    states = np.full(variables, 2) if np.ndim(variables) == 0 else np.asarray(variables)
    if states.ndim != 1 or not states.size or states.min() < 1 or states.sum() >= 2**30:
        raise ValueError("a circuit needs variables, each with at least one state")
    return _frozen(states)


def first_leaves(cardinalities: Indices) -> Indices:
    return np.cumsum(cardinalities, dtype=np.int32) - cardinalities


class Circuit:
    """An immutable circuit over discrete variables. It holds no parameter values.

    The first nodes are the leaves "variable v is in state s", in that order: `2 * v + s` if all variables
    are Boolean. Node `one` is the constant 1. The i-th node after that is the sum, over edges `e` in
    `starts[i]:starts[i + 1]`, of `weight[columns[e]] * value[left[e]] * value[right[e]]`. Children come
    first and the root is last. `deterministic` promises that no state makes two edges of a node non-zero.
    """

    #: Live circuits by `key`, since the operators that `torch.compile` traces cannot take objects.
    live: ClassVar["weakref.WeakValueDictionary[str, Circuit]"] = weakref.WeakValueDictionary()
    _serial: ClassVar = itertools.count()

    def __init__(
        self,
        variables: Any,
        starts: ArrayLike,
        left: ArrayLike,
        right: ArrayLike,
        columns: ArrayLike | None = None,
        deterministic: bool = True,
        num_weights: int = 0,
    ) -> None:
        """`variables` is a number of Boolean variables, or each variable's number of states."""
        self._declare(variables, deterministic)
        self.starts, self.left, self.right = _frozen(starts), _frozen(left), _frozen(right)
        self.size = self.left.size
        self.columns = _frozen(np.full(self.size, NO_WEIGHT, np.int32) if columns is None else columns)
        self.num_weights = max(int(num_weights), int(self.columns.max(initial=NO_WEIGHT)) + 1)
        self.num_nodes = self.one + self.starts.size
        self._check_indices()

    def _declare(self, variables: Any, deterministic: bool) -> None:
        self.cardinalities = cardinalities_of(variables)
        self.num_variables, self.one = len(self.cardinalities), int(self.cardinalities.sum())
        self.boolean, self.deterministic = bool((self.cardinalities == 2).all()), bool(deterministic)
        self.key = f"circuit{next(self._serial)}"
        self.live[self.key] = self

    @property
    def leaf_variables(self) -> Indices:
        return np.arange(self.num_variables, dtype=np.int32).repeat(self.cardinalities)

    @property
    def leaf_states(self) -> Indices:
        return np.arange(self.one, dtype=np.int32) - first_leaves(self.cardinalities).repeat(
            self.cardinalities
        )

    def _check_indices(self) -> None:
        # Kernels do not check bounds, so no circuit may exist that would send them astray.
        shaped = self.left.shape == self.right.shape == self.columns.shape == (self.size,)
        if not (shaped and self.starts.ndim == 1 and self.starts.size > 1):
            raise ValueError("a circuit needs a node, and edge arrays of one length")
        if self.starts[0] != 0 or self.starts[-1] != self.size or self.starts.min() < 0:
            raise ValueError("the nodes of a circuit must share out its edges")
        if self.arities.min() < 1 or self.columns.min() < NO_WEIGHT:
            raise ValueError("every node of a circuit needs an edge, and weight columns start at 0")
        lowest, highest = min(self.left.min(), self.right.min()), np.maximum(self.left, self.right)
        if lowest < 0 or (highest >= self.parents).any():
            raise ValueError("the children of a circuit's node must come before it")

    @property
    def arities(self) -> Indices:
        """The number of edges of each inner node."""
        return np.diff(self.starts)

    @property
    def parents(self) -> Indices:
        """The node that each edge belongs to."""
        return np.repeat(np.arange(self.one + 1, self.num_nodes, dtype=np.int32), self.arities)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for circuits with the same arrays."""
        digest = hashlib.sha256()
        for array in self.to_arrays().values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def integer_value(self, leaves: Sequence[int], modulus: int | None = None) -> int:
        """The root's exact value for integer leaves, without weights."""
        values = [*leaves, 1]
        edges = zip(self.left.data, self.right.data, strict=True)
        for arity in self.arities.data:
            total = 0
            for a, b in itertools.islice(edges, arity):
                total += values[a] * values[b]
            values.append(total % modulus if modulus else total)
        return values[-1]

    def count(self) -> int:
        """The ways to choose edges from the root down: the models, if the circuit is deterministic."""
        return self.integer_value([1] * self.one)

    def with_variables(self, targets: Sequence[int], count: int | None = None) -> "Circuit":
        """Over `count` Boolean variables, with `v` renumbered to `targets[v]` and the others free."""
        count = count or self.num_variables
        one, root = 2 * count, 2 * (count - self.num_variables) + self.num_nodes - 1
        nodes = np.arange(root + 1 - self.num_nodes, root + 1, dtype=np.int32)
        nodes[: self.one] = (2 * np.asarray(targets)[:, None] + (0, 1)).ravel()
        free = np.setdiff1d(np.arange(count), targets)
        # The old root and the free variables queue up, and each new product takes the first two.
        factors = root + np.arange(2 * len(free))
        arities = np.concatenate([self.arities, np.full(len(free), 2), np.ones(len(free), int)])
        left = np.concatenate([nodes[self.left], (2 * free[:, None] + (0, 1)).ravel(), factors[::2]])
        right = np.concatenate([nodes[self.right], np.full(2 * len(free), one), factors[1::2]])
        columns = np.append(self.columns, np.full(3 * len(free), NO_WEIGHT))
        starts = np.append(0, arities.cumsum())
        return Circuit(count, starts, left, right, columns, self.deterministic, self.num_weights)

    def replace(self, **changes: Any) -> "Circuit":
        """A copy with other constructor arguments."""
        return Circuit(**{**Circuit.to_arrays(self), **changes})

    def to_arrays(self) -> dict[str, Any]:
        """The constructor's arguments."""
        arrays: dict[str, Any] = {"starts": self.starts, "left": self.left, "right": self.right}
        if self.num_weights:
            arrays.update(columns=self.columns, num_weights=self.num_weights)
        return {"variables": self.cardinalities, "deterministic": self.deterministic, **arrays}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Circuit":
        return cls(**arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_arrays, (self.to_arrays(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Circuit":
        return self

    def __repr__(self) -> str:
        return f"Circuit(variables={self.num_variables}, edges={self.size}, weights={self.num_weights})"
