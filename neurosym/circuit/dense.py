"""Wide circuits, described by their region graph so that they can run on matrix products."""

import json
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from neurosym.circuit.builder import Builder
from neurosym.circuit.circuit import AnyCircuit, Circuit, Indices, Sizes, first_leaves
from neurosym.circuit.weighting import Groups

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["input", "sum", "product", "hadamard", "kronecker"]
#: A kind, and the variable of an input region or the partitions of any other, each a list of regions.
Region = tuple[Kind, Any]


class _Likeness(NamedTuple):
    """Regions that agree in all this are evaluated together, in this order."""

    is_root: bool
    level: int
    kind: Kind
    parts: int  # an input's states, or the partitions


class Step:
    """Like regions that are evaluated together. They fill `regions`, and use `weights` as `shape`."""

    def __init__(
        self, kind: Kind, sources: Indices, regions: slice, weights: slice, shape: tuple[int, int, int]
    ) -> None:
        self.kind, self.regions, self.weights, self.shape = kind, regions, weights, shape
        self.sources = sources  # for inputs their leaves `(n, states)`, else `(n, partitions, children)`
        self.variables: Indices = np.empty(0, np.int32)
        self.prepared: dict[Hashable, Any] = {}


class DenseCircuit(AnyCircuit):
    """Each region holds `units` nodes over one set of variables, and the last region holds the root.

    A node is a weighted sum of: its variable's leaves (`input`); a child's nodes (`sum`); or, for each
    partition into two children, the products of their nodes unit by unit (`hadamard`) or in all pairs
    (`kronecker`). A `product` region has no weights, and multiplies two children unit by unit.
    """

    def __init__(self, variables: Sizes, units: int, regions: Sequence[Region]) -> None:
        super().__init__(variables, deterministic=False)
        if units < 1 or regions[-1][0] == "product":
            raise ValueError("a dense circuit needs at least one unit, and weights at its root")
        self.units, self.regions = int(units), list(regions)
        likenesses = self._likenesses()
        order = sorted(range(len(regions)), key=likenesses.__getitem__)
        #: Each region's place in the order of the steps.
        self.places: Indices = np.argsort(order).astype(np.int32)
        self.steps: list[Step] = []
        self.num_weights = 0
        for likeness, members in groupby(order, likenesses.__getitem__):
            self._add_step(likeness, list(members))
        products = sum(step.shape[0] for step in self.steps if step.kind == "product")
        self.size = self.num_weights + products * self.units

    def _likenesses(self) -> list[_Likeness]:
        likenesses: list[_Likeness] = []
        for number, (kind, parts) in enumerate(self.regions, 1):
            if kind == "input":
                level, count = 0, int(self.cardinalities[parts])
            else:
                level, count = (
                    1 + max(likenesses[child].level for part in parts for child in part),
                    len(parts),
                )
            likenesses.append(_Likeness(number == len(self.regions), level, kind, count))
        return likenesses

    def _add_step(self, likeness: _Likeness, members: list[int]) -> None:
        is_root, _, kind, count = likeness
        parts = np.array([self.regions[region][1] for region in members])
        terms_per_part = {"input": 1, "product": 0, "kronecker": self.units**2}.get(kind, self.units)
        shape = (len(members), 1 if is_root else self.units, count * terms_per_part)
        if kind == "input":
            sources = first_leaves(self.cardinalities)[parts, None] + np.arange(count)
        else:
            sources = self.places[parts]
        first = int(self.places[members[0]])
        weights = slice(self.num_weights, self.num_weights + math.prod(shape))
        step = Step(kind, sources, slice(first, first + len(members)), weights, shape)
        step.variables = parts
        self.steps.append(step)
        self.num_weights = weights.stop

    @property
    def groups(self) -> Groups:
        """The weights of each node are consecutive."""
        return tuple((step.shape[2], step.shape[0] * step.shape[1]) for step in self.steps if step.shape[2])

    def blocks(self, weights: "Tensor") -> list["Tensor"]:
        """Each region's part of the `weights`, as a view `(nodes, terms)`."""
        by_place = [block for step in self.steps for block in weights[step.weights].view(step.shape)]
        return [by_place[place] for place in self.places]

    def expanded(self) -> Circuit:
        """It is made once, and may go over the limit on edges."""
        return self._listed

    @cached_property
    def _listed(self) -> Circuit:
        builder, nodes = Builder(self.cardinalities), np.empty((len(self.regions), self.units), np.int32)
        builder.limits.check(self.num_weights)
        for step in self.steps:
            count, left, right = step.shape[0], step.sources, np.array(builder.one)
            if step.kind != "input":
                left = nodes[step.sources[..., 0]]
                right = right if step.kind == "sum" else nodes[step.sources[..., 1]]
            if step.kind == "kronecker":
                left, right = left[..., None], right[..., None, :]
            shape = (count, -1, 1) if step.kind == "product" else (count, 1, -1)
            left, right = (side.reshape(shape) for side in np.broadcast_arrays(left, right))
            columns = np.arange(step.weights.start, step.weights.stop).reshape(step.shape)
            nodes[step.regions] = builder.sums(left, right, None if step.kind == "product" else columns)
        return builder.whole(deterministic=False, num_weights=self.num_weights)

    def to_arrays(self) -> dict[str, Any]:
        regions = np.frombuffer(json.dumps(self.regions, default=int).encode(), np.uint8)
        return {"variables": self.cardinalities, "units": self.units, "regions": regions}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        return cls(arrays["variables"], int(arrays["units"]), json.loads(arrays["regions"].tobytes()))

    def __repr__(self) -> str:
        return f"DenseCircuit(variables={self.num_variables}, units={self.units}, weights={self.num_weights})"
