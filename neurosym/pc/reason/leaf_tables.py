"""A generative tree in arrays. Known features lead to few of its leaves, and only those are evaluated."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from neurosym.circuit.jit import jit
from neurosym.pc.learn.statistics import Array
from neurosym.pc.reason.boxes import Tree, leaves_of
from neurosym.pc.reason.histograms import Histogram

CHUNKS = 8  # steps in the histogram of a feature within a leaf
UNKNOWN = 0  # the cell of a missing value; the others are the chunks of each feature in turn
MOST_ROWS = 8192  # at once, so that they stay in the cache
# These allocate nothing, so their many slices need no reference counting.
_kernel = partial(jit, _nrt=False, forceinline=True)


class LeafTables(NamedTuple):
    """Within a leaf, a feature's density is its `Histogram` times a factor for each chunk."""

    depth: int
    lefts: Array  # by node
    rights: Array
    features: Array
    thresholds: Array
    leaves: Array  # a node's number among the leaves, or -1
    log_priors: Array  # (leaves,)
    log_factors: Array  # (leaves, cells), with 0 for `UNKNOWN`
    classes: Array  # (leaves, classes), their probabilities


class Sums(NamedTuple):
    """Over the leaves that each row reaches, of their densities divided by that of the histograms."""

    peaks: Array  # (rows,), the log of the largest term, which the sums are relative to
    totals: Array  # (rows,)
    classes: Array  # (rows, classes), the parts of the totals; or (rows, 0), if they are not wanted


def summed(trees: Sequence[LeafTables], columns: Array, cells: Array, classes: int) -> Sums:
    """Over all these trees, for up to `MOST_ROWS` rows."""
    count = len(cells)
    sums = Sums(np.full(count, -math.inf), np.zeros(count), np.zeros((count, classes)))
    levels = 1 + max(tables.depth for tables in trees)  # At most one node waits for each.
    pending = np.empty((levels, 3), np.int64)  # a stack of nodes, each with its start and end in `rows`
    rows = np.empty(levels * count, np.uint32)
    for tables in trees:
        _add_tree(tables, columns, cells, sums, rows, pending)
    return sums


def leaf_tables(
    structure: Tree,
    x: Array,
    cells: Array,
    histograms: Sequence[Histogram],
    ends: list[Array],
    pseudocount: float,
) -> LeafTables:
    """From the rows `x` and their `cells`. `ends` has each feature's `cdf` at the bounds of its chunks."""
    nodes, boxes = map(list, zip(*leaves_of(structure), strict=True))
    leaves, width = np.full(structure.node_count, -1), len(histograms)
    leaves[nodes] = np.arange(len(nodes))
    bounds = np.full((width, len(nodes), 2), [-math.inf, math.inf])
    for leaf, box in enumerate(boxes):
        for feature, own in box.items():
            bounds[feature, leaf] = own
    shares = [histogram.cdf(own) for histogram, own in zip(histograms, bounds, strict=True)]
    of_features = [np.diff(own.clip(box[:, :1], box[:, 1:])) for own, box in zip(ends, shares, strict=True)]
    masses = np.concatenate(of_features, 1)  # of each chunk within each box

    reached, num_cells = leaves[structure.apply(x)], 1 + masses.shape[1]
    places = reached[:, None] * num_cells + cells
    counts = np.bincount(places[reached >= 0].ravel(), minlength=len(nodes) * num_cells)
    counts = (counts.reshape(-1, num_cells)[:, 1:] + pseudocount) * (masses > 0)
    chunks = np.array([len(own) - 1 for own in ends])  # of each feature
    totals = np.add.reduceat(counts, chunks.cumsum() - chunks, 1).repeat(chunks, 1)
    log_factors = np.zeros((len(nodes), num_cells))
    with np.errstate(divide="ignore", invalid="ignore"):
        log_factors[:, 1:] = np.log(counts / totals / masses)
    sizes = structure.weighted_n_node_samples[nodes]
    return LeafTables(
        depth=structure.max_depth,
        lefts=structure.children_left.copy(),  # Contiguous arrays share one compiled kernel.
        rights=structure.children_right.copy(),
        features=structure.feature.copy(),
        thresholds=structure.threshold.copy(),
        leaves=leaves,
        log_priors=np.log(sizes / sizes.sum()),
        log_factors=np.nan_to_num(log_factors),  # No value lies in a chunk that has no mass.
        classes=structure.value[nodes, 0],
    )


@_kernel
def _add_tree(
    tables: LeafTables, columns: Array, cells: Array, sums: Sums, rows: Array, pending: Array
) -> None:
    """Add the leaves that each row reaches to its `sums`.

    The rows go down together, and each node deals out its own. One row at a time, the processor would
    often guess a turn wrongly, and would jump about among the leaves' factors.
    """
    for row in range(len(cells)):
        rows[row] = row
    pending[0] = 0, 0, len(cells)
    waiting = 1
    while waiting:
        waiting -= 1
        node, start, end = pending[waiting]
        if tables.lefts[node] < 0:
            _add_leaf(tables, tables.leaves[node], rows[start:end], cells, sums)
            continue
        column = columns[tables.features[node]]
        lefts, rights = _deal(column, tables.thresholds[node], rows[start:end], rows[end:])
        pending[waiting] = tables.lefts[node], start, start + lefts
        waiting += int(lefts > 0)
        pending[waiting] = tables.rights[node], end, end + rights
        waiting += int(rights > 0)


@_kernel
def _deal(column: Array, threshold: float, rows: Array, right_rows: Array) -> tuple[np.int64, np.int64]:
    """Keep the `rows` that go left, list those that go right, and count both. A gap goes both ways."""
    if threshold == math.inf:  # Only missing values go right, and those are summed out.
        return np.int64(len(rows)), np.int64(0)
    lefts = rights = np.uint64(0)  # Unsigned indices spare numba's test for negative ones.
    for place in range(len(rows)):
        row = rows[place]
        value = column[row]
        rows[lefts] = right_rows[rights] = row  # It stays only where the count moves on.
        lefts += np.uint64(not value > threshold)
        rights += np.uint64(not value <= threshold)
    return np.int64(lefts), np.int64(rights)


@_kernel
def _add_leaf(tables: LeafTables, leaf: int, rows: Array, cells: Array, sums: Sums) -> None:
    peaks, totals, classes = sums
    log_prior, log_factors = tables.log_priors[leaf], tables.log_factors[leaf]
    for row in rows:
        log_joint = log_prior
        for feature in range(cells.shape[1]):
            log_joint += log_factors[cells[row, feature]]
        kept, added = 1.0, 1.0
        if log_joint <= peaks[row]:
            added = math.exp(log_joint - peaks[row])
        else:
            kept = math.exp(peaks[row] - log_joint) if totals[row] else 0.0
            peaks[row] = log_joint
        totals[row] = kept * totals[row] + added
        for label in range(classes.shape[1]):
            classes[row, label] = kept * classes[row, label] + added * tables.classes[leaf, label]
