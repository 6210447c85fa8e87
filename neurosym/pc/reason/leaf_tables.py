"""A generative tree in arrays. Known features lead to few of its leaves, and only those are evaluated."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurosym.circuit.jit import jit
from neurosym.pc.learn.statistics import Array
from neurosym.pc.reason.boxes import Tree, leaves_of
from neurosym.pc.reason.histograms import Histogram

CHUNKS = 8  # steps in the histogram of a feature within a leaf
UNKNOWN = CHUNKS  # the chunk of a missing value


class LeafTables(NamedTuple):
    """Within a leaf, a feature's density is its `Histogram` times a factor for each chunk."""

    lefts: Array  # by node
    rights: Array
    features: Array
    thresholds: Array
    leaves: Array  # a node's number among the leaves, or -1
    log_priors: Array  # (leaves,)
    log_factors: Array  # (leaves, features, chunks + 1), with 0 for `UNKNOWN`
    classes: Array  # (leaves, classes), their probabilities


def leaf_tables(
    structure: Tree, x: Array, chunks: Array, histograms: Sequence[Histogram], ends: Array, pseudocount: float
) -> LeafTables:
    """From the rows `x` and their `chunks`. `ends` `(features, chunks + 1)` has the `cdf` at their bounds."""
    nodes, boxes = map(list, zip(*leaves_of(structure), strict=True))
    leaves, width = np.full(structure.node_count, -1), len(histograms)
    leaves[nodes] = np.arange(len(nodes))
    bounds = np.full((width, len(nodes), 2), [-math.inf, math.inf])
    for leaf, box in enumerate(boxes):
        for feature, own in box.items():
            bounds[feature, leaf] = own
    shares = np.stack([histogram.cdf(own) for histogram, own in zip(histograms, bounds, strict=True)], 1)
    masses = np.diff(np.clip(ends, shares[..., :1], shares[..., 1:]))  # of each chunk within each box

    reached = leaves[structure.apply(x)]
    cells = (reached[:, None] * width + np.arange(width)) * (CHUNKS + 1) + chunks
    counts = np.bincount(cells[reached >= 0].ravel(), minlength=len(nodes) * width * (CHUNKS + 1))
    counts = (counts.reshape(len(nodes), width, -1)[..., :CHUNKS] + pseudocount) * (masses > 0)
    log_factors = np.zeros((len(nodes), width, CHUNKS + 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        log_factors[..., :CHUNKS] = np.log(counts / counts.sum(2, keepdims=True) / masses)
    sizes = structure.weighted_n_node_samples[nodes]
    return LeafTables(
        lefts=structure.children_left.copy(),  # Contiguous arrays share one compiled kernel.
        rights=structure.children_right.copy(),
        features=structure.feature.copy(),
        thresholds=structure.threshold.copy(),
        leaves=leaves,
        log_priors=np.log(sizes / sizes.sum()),
        log_factors=np.nan_to_num(log_factors),  # No value lies in a chunk that has no mass.
        classes=structure.value[nodes, 0],
    )


@jit
def posteriors(tables: LeafTables, x: Array, chunks: Array, log_factors: Array, classes: Array) -> None:
    """Fill in each row's log-density less that of the histograms, and its class probabilities."""
    pending = np.empty(len(tables.lefts), np.int64)
    for row in range(len(x)):
        pending[0], count, peak, total = 0, 1, -math.inf, 0.0
        classes[row] = 0
        while count:
            count -= 1
            node = pending[count]
            while tables.lefts[node] >= 0:
                value, threshold = x[row, tables.features[node]], tables.thresholds[node]
                if math.isnan(value) and threshold < math.inf:
                    pending[count] = tables.rights[node]
                    count += 1
                node = tables.rights[node] if value > threshold else tables.lefts[node]
            leaf = tables.leaves[node]
            log_joint = tables.log_priors[leaf]
            for feature in range(x.shape[1]):
                log_joint += tables.log_factors[leaf, feature, chunks[row, feature]]
            # The sums are held relative to the largest term so far.
            kept, added = 1.0, math.exp(min(log_joint - peak, 0))
            if log_joint > peak:
                kept, peak = math.exp(peak - log_joint), log_joint
            total = kept * total + added
            for label in range(classes.shape[1]):
                classes[row, label] = kept * classes[row, label] + added * tables.classes[leaf, label]
        log_factors[row] = peak + math.log(total)
        for label in range(classes.shape[1]):
            classes[row, label] /= total
