"""The edges of a chain's step in the orders that its kernels read them, so that every sum is a gather.

The end of a sequence is one more position, with one more state. Its edges lead back to node 0, so the walks
in both directions begin there.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from triton import next_power_of_2

from neurosym.circuit import FALSE
from neurosym.circuit.chain import Link
from neurosym.circuit.circuit import Wide

LARGEST_TILE = 2048  # entries; more would not fit the registers
_SMALL_TILE = 512  # for kernels that have programs to spare
PATH_TILE = 32  # one warp, which needs no barrier to choose an edge
_ENTRIES_PER_WARP, _MOST_WARPS = 128, 16
_WAITING = 256  # entries whose work takes as long as a tile's wait for memory
_POOLING = 2  # visits that take as long as adding up a tile's groups
_LONGEST_RUN = 32  # edges of one weight that are worked on together


class Tile(NamedTuple):
    """What a program works on at once: `width` edges each of some groups. Both are powers of two."""

    groups: int
    width: int

    @property
    def constants(self) -> dict[str, int]:
        warps = min(max(self.groups * self.width // _ENTRIES_PER_WARP, 1), _MOST_WARPS)
        return {"GROUPS": self.groups, "WIDTH": self.width, "num_warps": warps}

    def cost(self, sizes: Wide) -> float:
        """Of going through groups with so many edges. Each block of them takes as long as its largest."""
        largest = np.maximum.reduceat(sizes, np.arange(0, len(sizes), self.groups))
        visits = np.ceil(largest / self.width) + _POOLING
        return visits.sum() * (_WAITING + self.groups * self.width)


def _cheapest_tile(*orders: Wide, least_groups: int = 1) -> Tile:
    """For some orders of the edges, each given by the sizes of its groups."""
    largest = max(LARGEST_TILE, next_power_of_2(least_groups))
    sides = [1 << bits for bits in range(largest.bit_length())]
    tiles = [Tile(groups, width) for groups in sides for width in sides if groups * width <= largest]
    return min(
        (tile for tile in tiles if tile.groups >= least_groups), key=lambda tile: sum(map(tile.cost, orders))
    )


def _tile_of_width(least: int, entries: int) -> Tile:
    width = next_power_of_2(max(int(least), 1))
    return Tile(max(entries // width, 1), width)


class StepTables:
    """Every edge four times over: grouped by its source, its target, its state and its weight.

    Group `g` has the edges from `starts[g]` up to `starts[g + 1]`. The groups of the four orders follow
    one another, so there are `num_nodes` twice, then `num_states`, and then one for each weight.
    """

    def __init__(self, link: Link) -> None:
        self.num_nodes, self.num_states = link.num_nodes, link.num_labels + 2
        moves = np.column_stack([link.moves, np.where(link.may_end, 0, FALSE)])
        sources, states = np.nonzero(moves != FALSE)
        targets = moves[sources, states]
        columns = np.column_stack([link.move_columns, link.end_columns])[sources, states]
        # The walk from the first position stops before the end, which would give node 0 many edges.
        arrivals = np.where(states == self.num_states - 1, FALSE, targets)
        orders, sizes = zip(
            _grouped(sources, self.num_nodes),
            _grouped(arrivals, self.num_nodes),
            _grouped(states, self.num_states),
            _grouped(columns, link.num_weights),
            strict=True,
        )
        order = np.concatenate(orders)
        self.starts = np.append(0, np.concatenate(sizes).cumsum()).astype(np.int32)
        #: `(3, num_edges)`: the sources, the targets and the states.
        self.edges = np.array([sources, targets, states], np.int32).take(order, 1)
        self.columns, self.num_edges = columns[order], len(order)

        by_source, by_target, by_state, by_weight = sizes
        self.read_tile = _tile_of_width(self.num_states, _SMALL_TILE)
        self.walk_tile = _cheapest_tile(by_source, by_target)
        self.leaf_tile = _cheapest_tile(by_state, least_groups=self.num_states)
        self.weight_tile = _tile_of_width(min(by_weight.max(), _LONGEST_RUN), _SMALL_TILE)
        self.path_tile = _tile_of_width(by_source.max(), PATH_TILE)
        self.prepared: dict[Hashable, Any] = {}


def _grouped(groups: Wide, count: int) -> tuple[Wide, Wide]:
    """The edges in the order of their groups, and the groups' sizes. A negative group leaves one out."""
    order = np.argsort(groups, kind="stable")
    order = order[groups[order] >= 0]
    return order, np.bincount(groups[order], minlength=count)


def tables_of(link: Link) -> StepTables:
    if "gpu" not in link.prepared:
        link.prepared["gpu"] = StepTables(link)
    return link.prepared["gpu"]
