"""The passes in plain torch. They define the semantics, and serve every device.

Each fills its `(nodes, rows)` tensor in place. Shares are `(edges, rows)`.
"""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from neurosym.engine.backend import on_device
from neurosym.engine.schedule import Schedule

#: What a node makes of its edges.
Pooling = Literal["sum", "max", "draw"]


def runs(schedule: Schedule, device: torch.device) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each run of like nodes: the nodes, their edges, and the factors `(nodes, arity, 3)`."""
    edges, node, edge = on_device(schedule, "edges", device), schedule.one + 1, 0
    for arity, count in schedule.runs.tolist():
        span = slice(edge, edge + arity * count)
        if arity:
            yield slice(node, node + count), span, edges[span].view(count, arity, 3)
        node, edge = node + count, span.stop


def upward(schedule: Schedule, values: Tensor, pooling: Pooling) -> Tensor:
    """Log-values of the inner nodes. Returns the shares: one-hot for "max" and "draw"."""
    shares = values.new_zeros(len(schedule.edges), values.shape[1])
    for nodes, edges, factors in runs(schedule, values.device):
        terms = values[factors].sum(2)
        values[nodes] = terms.amax(1) if pooling == "max" else terms.logsumexp(1)
        share = terms.softmax(1).nan_to_num(0.0)
        if pooling == "sum":
            shares[edges] = share.flatten(0, 1)
            continue
        if pooling == "draw":  # The edge whose exponential clock rings first.
            terms = (share / torch.empty_like(share).exponential_()).where(share > 0, -1)
        shares[edges].view_as(terms).scatter_(1, terms.argmax(1, keepdim=True), 1)
    return shares


def average(schedule: Schedule, shares: Tensor, tangents: Tensor) -> None:
    """Each inner node gets the mean, by share, of the sums of its edges' three factors."""
    for nodes, edges, factors in runs(schedule, shares.device):
        terms = tangents[factors].sum(2)
        tangents[nodes] = (shares[edges].view_as(terms) * terms).sum(1)


def downward(schedule: Schedule, shares: Tensor, flows: Tensor, sources: Tensor | None) -> None:
    """Each edge adds its share of its node's flow, plus its source, to its three factors."""
    for nodes, edges, factors in reversed(list(runs(schedule, shares.device))):
        sent = flows[nodes].repeat_interleave(factors.shape[1], 0) * shares[edges]
        if sources is not None:
            sent += sources[edges]
        for receivers in factors.flatten(0, 1).T:
            flows.index_add_(0, receivers, sent)
