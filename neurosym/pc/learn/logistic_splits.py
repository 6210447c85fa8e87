"""Choosing a logistic circuit's splits, each of which joins one more variable to a conjunction."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from neurosym.pc.learn.logistic_flows import Conjunction
from neurosym.pc.learn.logistic_layout import Layout

_SCORED_ROWS = 20_000
_PRIOR_ROWS = 10  # added to a split's spread, so that one with few rows on a side cannot win by chance
_TINY = 1e-6


def admit_splits(
    layout: Layout,
    conjunctions: Sequence[Conjunction],
    x: Tensor,
    gradient: Tensor,
    count: int,
    threshold: float,
) -> list[Conjunction]:
    """Up to `count` new conjunctions, by their gain for their price. `gradient` is `(rows, outputs)`.

    Each must pass a score test at `threshold`.
    """
    scored = slice(0, None, -(-len(x) // _SCORED_ROWS))
    by_place, by_variable = x[scored][:, layout.order], x[scored].T.contiguous().numpy()
    one_and_gradient = pad(gradient[scored], (1, 0), value=1)
    parents, variables, merits = [], [], []
    for conjunction, places, widened in layout.options(conjunctions):
        flows = by_variable[list(conjunction)].prod(0)
        rows = torch.from_numpy(np.flatnonzero(flows > 0))
        weighted = one_and_gradient.index_select(0, rows) * torch.from_numpy(flows)[rows, None]
        window = by_place[:, places[0] : places[-1] + 1].index_select(0, rows)
        gains = _gains(weighted, window, threshold).numpy()[places - places[0]]
        # Far variables use up the blocks between them, and long conjunctions fit noise.
        prices = np.sqrt(1 + widened) * len(conjunction) ** 2
        parents += [conjunction] * len(places)
        variables += layout.order[places].tolist()
        merits += (gains / prices).tolist()
    tried, admitted = set(conjunctions), list[Conjunction]()
    for best in np.argsort(merits, kind="stable")[::-1]:
        if len(admitted) == count or merits[best] <= 0:
            break
        longer = tuple(sorted([*parents[best], variables[best]]))
        if longer not in tried and layout.admit(longer):
            admitted.append(longer)
        tried.add(longer)
    return admitted


def _gains(weighted: Tensor, values: Tensor, threshold: float) -> Tensor:
    """For each variable in `values`, how far the mean gradients lie apart on the two sides of a split.

    `weighted` has each row's flow, and then the flow times its gradient.
    """
    whole, where_on = weighted.sum(0), (weighted.T @ values).T
    share = where_on[:, 0] / (whole[0] + _TINY)
    pulls = (where_on[:, 1:] - share[:, None] * whole[1:]).square().sum(1)
    spread = whole[0] * share * (1 - share)
    gains = pulls / (spread + _PRIOR_ROWS)
    if not threshold:
        return gains
    pulls_by_chance = weighted[:, 1:].square().sum(1) @ (values - share).square()
    return gains * (pulls > threshold * pulls_by_chance)
