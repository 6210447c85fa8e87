"""Wide circuits, described by their region graph so that they can run on matrix products."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

import numpy as np

from neurosym.circuit.circuit import NO_WEIGHT, Circuit, Indices, first_leaves
from neurosym.circuit.tables import TableBuilder
from neurosym.circuit.weighting import Groups

Kind = Literal["input", "sum", "product", "hadamard", "kronecker"]
#: A kind, and the variable of an input region or the partitions of any other, each a list of regions.
Region = tuple[Kind, Any]
_SPARSE = ("starts", "left", "right", "columns", "size", "num_nodes")


class Step:
    """Like regions that are evaluated together. They fill `regions`, and use `weights` as `shape`."""

    def __init__(
        self, kind: Kind, sources: Indices, regions: slice, weights: slice, shape: tuple[int, int, int]
    ) -> None:
        self.kind, self.regions, self.weights, self.shape = kind, regions, weights, shape
        self.sources = sources  # for inputs their leaves `(n, states)`, else `(n, partitions, children)`
        self.variables: Indices = np.empty(0, np.int32)
        self.prepared: dict[Any, Any] = {}


class DenseCircuit(Circuit):
    """Each region holds `units` nodes over one set of variables, and the last region holds the root.

    A node is a weighted sum of: its variable's leaves (`input`); a child's nodes (`sum`); or, for each
    partition into two children, the products of their nodes unit by unit (`hadamard`) or in all pairs
    (`kronecker`). A `product` region has no weights, and multiplies two children unit by unit.

    The arrays of a plain `Circuit` are made only if something asks for them.
    """

    def __init__(self, variables: Any, units: int, regions: Sequence[Region]) -> None:
        self._declare(variables, deterministic=False)
        if units < 1 or regions[-1][0] == "product":
            raise ValueError("a dense circuit needs at least one unit, and weights at its root")
        self.units, self.regions = int(units), list(regions)
        keys: list[tuple[int, bool, Kind, int]] = []
        for kind, parts in regions:
            if kind == "input":
                keys.append((0, len(keys) == len(regions) - 1, kind, int(self.cardinalities[parts])))
            else:
                level = 1 + max(keys[child][0] for part in parts for child in part)
                keys.append((level, len(keys) == len(regions) - 1, kind, len(parts)))
        order = sorted(range(len(keys)), key=lambda region: (keys[region][1], keys[region]))
        places, self.steps, self.num_weights = np.argsort(order), list[Step](), 0
        for (_, is_root, kind, count), group in groupby(order, keys.__getitem__):
            members = list(group)
            parts = np.array([regions[region][1] for region in members])
            width = {"input": count, "product": 0, "kronecker": count * units**2}.get(kind, count * units)
            shape, first = (len(members), 1 if is_root else units, width), int(places[members[0]])
            sources = (
                first_leaves(self.cardinalities)[parts, None] + np.arange(count)
                if kind == "input"
                else places[parts]
            )
            weights = slice(self.num_weights, self.num_weights + math.prod(shape))
            self.steps.append(Step(kind, sources, slice(first, first + len(members)), weights, shape))
            self.steps[-1].variables, self.num_weights = parts, weights.stop
        self.prepared: dict[Any, Any] = {}

    @property
    def groups(self) -> Groups:
        """The weights of each node are consecutive."""
        return tuple((step.shape[2], step.shape[0] * step.shape[1]) for step in self.steps if step.shape[2])

    @cached_property
    def sparse(self) -> Circuit:
        builder, nodes = TableBuilder(self.cardinalities), np.empty((len(self.regions), self.units), np.int32)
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
            nodes[step.regions] = builder.sums(left, right, NO_WEIGHT if step.kind == "product" else columns)
        return builder.build(False, self.num_weights)

    def __getattr__(self, name: str) -> Any:
        if name not in _SPARSE:
            raise AttributeError(name)
        return getattr(self.sparse, name)

    def to_arrays(self) -> dict[str, Any]:
        regions = np.frombuffer(json.dumps(self.regions, default=int).encode(), np.uint8)
        return {"variables": self.cardinalities, "units": self.units, "regions": regions}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "DenseCircuit":
        return cls(arrays["variables"], int(arrays["units"]), json.loads(arrays["regions"].tobytes()))

    def __repr__(self) -> str:
        return f"DenseCircuit(variables={self.num_variables}, units={self.units}, weights={self.num_weights})"
