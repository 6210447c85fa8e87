"""A weighted sum of conjunctions as a deterministic circuit along a vtree.

A conjunction's weight lies on edges at the vtree node where its variables meet, so their values must be
carried up to there. The variables that reach a vtree node are its block. The circuit has an edge for each
state of each block, and a node for each state of the variables that go further, so blocks may overlap.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit import Builder, Circuit, Vtree
from neurosym.circuit.builder import balanced
from neurosym.circuit.circuit import Indices, Wide
from neurosym.pc.learn.logistic_flows import Conjunction

_MOST_ADDED_EDGES = 1 << 21  # by all splits together, however large a block may be
_NEIGHBOURS = 64  # on each side in the vtree. Trying every variable would take quadratic time.
_STRIDE = 2
_STRIP_HEIGHT = 3


def image_vtree(height: int, width: int) -> Vtree:
    """Chains along thin strips of every second row and column.

    Adjacent pixels say much the same. Skipping them lets a block see more, and the strips overlap.
    """
    vtree, pixels, chains = Vtree(height * width), np.arange(height * width).reshape(height, width), []
    for top, left in np.ndindex(_STRIDE, _STRIDE):
        grid = pixels[top::_STRIDE, left::_STRIDE]
        first_cut = _STRIP_HEIGHT - left  # so that the grids' strips end at different heights
        strips = np.split(grid, range(first_cut, len(grid), _STRIP_HEIGHT))
        chains += [vtree.chain(strip.T.ravel().tolist()) for strip in strips if strip.size]
    balanced(chains, vtree.join)
    return vtree


class Layout:
    """How far up the vtree each variable is carried, with at most `block` variables at any node."""

    def __init__(self, vtree: Vtree, block: int) -> None:
        self.vtree, self.block, self._parents = vtree, block, vtree.parents()
        self._depths = np.zeros(vtree.root + 1, int)
        for node in reversed(range(vtree.root)):
            self._depths[node] = self._depths[self._parents[node]] + 1
        nodes = np.array(vtree.in_order())
        self.order, self._between = nodes[::2], nodes[1::2]  # the variables, and where neighbours meet
        self.places = self.order.argsort()
        self._tops = list(range(vtree.num_variables))  # the highest block of each variable
        self._sizes = [0] * (vtree.root + 1)  # of the inner nodes' blocks
        self._added_edges = 0

    def admit(self, conjunction: Conjunction) -> bool:
        """Carry its variables to where they meet, if the blocks on the way have room."""
        meeting = self._meeting(conjunction)
        arrivals, tops = Counter[int](), {}
        for variable in conjunction:
            node = self._tops[variable]
            while self._depths[node] > self._depths[meeting]:
                node = tops[variable] = self._parents[node]
                arrivals[node] += 1
        sizes = {node: self._sizes[node] + count for node, count in arrivals.items()}
        edges = self._added_edges + sum(2**size - 2 ** self._sizes[node] for node, size in sizes.items())
        if max(sizes.values(), default=0) > self.block or edges > _MOST_ADDED_EDGES:
            return False
        for node, size in sizes.items():
            self._sizes[node] = size
        for variable, node in tops.items():
            self._tops[variable] = node
        self._added_edges = edges
        return True

    def options(self, conjunctions: Sequence[Conjunction]) -> Iterator[tuple[Conjunction, Wide, Wide]]:
        """For each, the places of the variables that might join it, and how many blocks each would widen."""
        tops = np.array(self._tops)[self.order]
        top_depths, ceilings = self._depths[tops], self._ceilings()[tops]
        gaps = self._depths[self._between]
        for conjunction in conjunctions:
            own = self.places[list(conjunction)]
            low, high = own.min(), own.max()
            first, last = max(low - _NEIGHBOURS, 0), min(high + _NEIGHBOURS, len(gaps))
            # Variables meet at the highest node between them.
            leftward = np.minimum.accumulate(gaps[first:low][::-1])[::-1]
            rightward = np.minimum.accumulate(gaps[high:last])
            own_depth = self._depths[self._meeting(conjunction)]
            depths = np.concatenate([leftward, [own_depth] * (high - low + 1), rightward]).clip(max=own_depth)
            places = np.arange(first, last + 1)
            is_open = depths >= np.maximum(ceilings[places], ceilings[own].max())
            is_open[own - first] = False
            places, depths = places[is_open], depths[is_open]
            if len(places):
                own_steps = (top_depths[own, None] - depths).clip(min=0).sum(0)
                yield conjunction, places, own_steps + (top_depths[places] - depths).clip(min=0)

    def circuit(self, conjunctions: Sequence[Conjunction], weights: Tensor) -> tuple[Circuit, Tensor]:
        """The circuit of admitted conjunctions, and its terms `(edges, outputs)` from their weights."""
        builder, terms, meeting_at = Builder(self.vtree.num_variables), [], defaultdict(list)
        for number, conjunction in enumerate(conjunctions):
            meeting_at[self._meeting(conjunction)].append(number)
        carried: list[list[int]] = []  # by vtree node, the variables that go further
        nodes: list[Indices] = []  # by vtree node, the circuit's node for each state of those
        for place in range(self.vtree.root + 1):
            children = self.vtree.children(place) if place >= self.vtree.num_variables else ()
            block = [variable for child in children for variable in carried[child]] if children else [place]
            carried.append([variable for variable in block if self._tops[variable] != place])
            ending = [variable for variable in block if self._tops[variable] == place]
            # The bits of an edge's number are the block's values, with those that end here lowest.
            edges = np.arange(2 ** len(block))
            values = {variable: edges >> bit & 1 for bit, variable in enumerate(ending + carried[place])}
            if children:
                left, right = (nodes[child][_state(values, carried[child], edges)] for child in children)
            else:
                left, right = builder.leaf(place, 0) + edges, np.full(2, builder.one)
            nodes.append(builder.sums(*(side.reshape(-1, 2 ** len(ending)) for side in (left, right))))
            own = meeting_at[place]
            holds = [np.all([values[variable] for variable in conjunctions[each]], 0) for each in own]
            terms.append(torch.tensor(np.reshape(holds, (len(own), len(edges))).T).to(weights) @ weights[own])
        return builder.whole(), torch.cat(terms)

    def _meeting(self, conjunction: Conjunction) -> int:
        """The lowest vtree node over all its variables."""
        places = self.places[list(conjunction)]
        between = self._between[places.min() : places.max()]
        return int(between[self._depths[between].argmin()]) if len(between) else conjunction[0]

    def _ceilings(self) -> Wide:
        """For each node, the depth to which a variable there could rise before a full block."""
        ceilings = self._depths.copy()
        for node in reversed(range(self.vtree.root)):
            if self._sizes[parent := self._parents[node]] < self.block:
                ceilings[node] = ceilings[parent]
        return ceilings


def _state(values: dict[int, Wide], variables: list[int], edges: Wide) -> Wide:
    """For each edge, the number whose bits are these variables' values."""
    return sum((values[variable] << bit for bit, variable in enumerate(variables)), np.zeros_like(edges))
