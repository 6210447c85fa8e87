"""The edges of a chain's step in the orders that its kernels read them, so that every sum is a gather.

The end of a sequence is one more position, with one more state. Its edges lead back to node 0, so the walks
in both directions begin there.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from neurosym.circuit import FALSE
from neurosym.circuit.chain import Link
from neurosym.circuit.circuit import Wide

LARGEST_TILE = 4096
EDGES_PER_WARP = 128
_MOST_WARPS, _THREADS_PER_WARP = 16, 32


class Tile(NamedTuple):
    """What a program works on at once: a few edges each of some groups. Both are powers of two."""

    groups: int
    width: int

    @property
    def constants(self) -> dict[str, int]:
        warps = min(max(self.groups * self.width // EDGES_PER_WARP, 1), _MOST_WARPS)
        return {"GROUPS": self.groups, "WIDTH": self.width, "num_warps": warps}

    def visits(self, sizes: Wide) -> int:
        """How many tiles cover groups of these sizes."""
        largest = np.maximum.reduceat(sizes, np.arange(0, len(sizes), self.groups))
        return int(np.ceil(largest / self.width).sum())


def _power_of_two(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()


def _best_tile(*orders: Wide) -> Tile:
    """The smallest of those that need the fewest visits, given the sizes of each order's groups."""
    sides = [1 << bits for bits in range(LARGEST_TILE.bit_length())]
    tiles = [Tile(groups, width) for groups in sides for width in sides if groups * width <= LARGEST_TILE]
    return min(tiles, key=lambda tile: (sum(map(tile.visits, orders)), tile.groups * tile.width, tile.width))


def _whole_axis(length: int, most_others: int, elements: int) -> tuple[int, int]:
    """The sides of a tile that takes in all of one axis."""
    whole = _power_of_two(length)
    return whole, min(_power_of_two(most_others), max(elements // whole, 1))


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
        self.walk_tile = _best_tile(by_source, by_target)
        self.leaf_tile = Tile(*_whole_axis(self.num_states, by_state.max(), LARGEST_TILE))
        width = min(_power_of_two(by_weight.max()), _THREADS_PER_WARP)
        self.weight_tile = Tile(min(_power_of_two(link.num_weights), 4 * EDGES_PER_WARP // width), width)
        self.read_tile = Tile(*_whole_axis(self.num_states, LARGEST_TILE, 4 * EDGES_PER_WARP)[::-1])
        self.path_tile = Tile(*_whole_axis(by_source.max(), LARGEST_TILE, _THREADS_PER_WARP)[::-1])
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
