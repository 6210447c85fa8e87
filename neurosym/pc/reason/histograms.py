"""A feature's density over the whole line, which spreads out the steps of a generative forest's leaves."""

import math

import numpy as np

from neurosym.circuit.jit import jit
from neurosym.pc.learn.statistics import Array

_PIECES = 32


def quantile_cuts(column: Array, pieces: int) -> Array:
    """Up to `pieces - 1` cuts with about as many values between them, each halfway between two values."""
    known = column[np.isfinite(column)].astype(float)
    if not len(known):
        return known
    distinct = np.unique(known)
    below = np.searchsorted(distinct, np.quantile(known, np.arange(1, pieces) / pieces, method="lower"))
    # A largest value that fills a piece gets its cut on the other side.
    return np.unique(_halfway(distinct)[np.minimum(below + 1, len(distinct) - 1)])


def _halfway(distinct: Array) -> Array:
    """The bounds of a cell around each value. The outer cells are as wide as their neighbours are far."""
    first_gap, last_gap = np.diff(distinct)[[0, -1]] if len(distinct) > 1 else (1, 1)
    padded = np.concatenate([[distinct[0] - first_gap], distinct, [distinct[-1] + last_gap]])
    return (padded[:-1] + padded[1:]) / 2


@jit
def pieces_of(cuts: Array, x: Array) -> Array:
    """How many cuts lie below each value. For a few cuts, counting is far quicker than a search."""
    pieces = np.zeros(len(x), np.uint32)
    for cut in cuts:
        for place in range(len(x)):
            pieces[place] += x[place] > cut
    return pieces


class Histogram:
    """Even between quantiles. At a distance `t` past either end, it falls as `1 / (scale + t) ** 2`."""

    def __init__(self, column: Array, pseudocount: float) -> None:
        known = column[np.isfinite(column)].astype(float)
        bounds = _halfway(np.unique(known) if len(known) else np.zeros(1))
        self._edges = np.unique([bounds[0], *quantile_cuts(known, _PIECES), bounds[-1]])
        self._scale = self._edges[-1] - self._edges[0]
        counts = np.bincount(np.searchsorted(self._edges, known), minlength=len(self._edges) + 1)
        self._masses = (counts + pseudocount) / (counts + pseudocount).sum()  # The outer two are the tails'.
        widths = np.concatenate([[self._scale], np.diff(self._edges), [self._scale]])
        self._levels = np.log(self._masses / widths)

    def cdf(self, x: Array) -> Array:
        inner = np.interp(x, self._edges, self._masses.cumsum()[:-1])
        tail = np.where(x < self._edges[0], -self._masses[0], self._masses[-1])
        return inner + tail * (1 - self._scale / (self._scale + _beyond(self._edges, x)))

    def log_density(self, x: Array) -> Array:
        """0 for a missing value, which is summed out."""
        return _log_density(self._edges, self._levels, self._scale, x)


@jit
def _beyond(edges: Array, x: Array) -> Array:
    """The distance past the nearer end, or 0 between the ends."""
    return np.maximum(np.maximum(edges[0] - x, x - edges[-1]), 0)


@jit
def _log_density(edges: Array, levels: Array, scale: float, x: Array) -> Array:
    logs = levels[pieces_of(edges, x)]
    for place, distance in enumerate(_beyond(edges, x)):
        if math.isnan(distance):
            logs[place] = 0
        elif distance > 0:
            logs[place] -= 2 * math.log1p(distance / scale)
    return logs
