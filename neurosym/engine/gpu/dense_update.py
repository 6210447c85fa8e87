"""EM's update of many weights, in one pass over them."""

import triton
import triton.language as tl
from torch import Tensor

from neurosym.engine.gpu.launching import INFINITY, launch
from neurosym.engine.gpu.taming import NEVER

_BLOCK = 2048  # weights
_MOST_EDGES = 512


@triton.jit
def _weights_and_counts(
    logs: tl.tensor, flows: tl.tensor, exist: tl.tensor, pseudocount: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    own = tl.load(logs, exist, -INFINITY)
    return tl.exp(own), tl.load(flows, exist, 0.0) + tl.where(own > -NEVER, pseudocount, 0.0)


@triton.jit(do_not_specialize=["count"])
def _blend(
    logs: tl.tensor,
    flows: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    pseudocount: tl.tensor,
    step: tl.tensor,
    NODES: tl.constexpr,
    EDGES: tl.constexpr,
) -> None:
    nodes = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)[:, None]
    totals = tl.zeros((NODES, 1), tl.float32)
    for first in range(0, size, EDGES):
        edges = first + tl.arange(0, EDGES)[None, :]
        places, exist = nodes * size + edges, (nodes < count) & (edges < size)
        _, counts = _weights_and_counts(logs + places, flows + places, exist, pseudocount)
        totals += tl.sum(counts, 1, keep_dims=True)
    for first in range(0, size, EDGES):
        edges = first + tl.arange(0, EDGES)[None, :]
        places, exist = nodes * size + edges, (nodes < count) & (edges < size)
        old, counts = _weights_and_counts(logs + places, flows + places, exist, pseudocount)
        frequencies = tl.where(totals == 0, old, counts / totals)
        tl.store(logs + places, tl.log((1 - step) * old + step * frequencies), exist)


def blend(logs: Tensor, flows: Tensor, pseudocount: float, step: float) -> None:
    """Move float32 log-weights `(nodes, edges)` by `step` towards the frequencies in `flows`, in place.

    Each edge that is not zero or masked gets the `pseudocount`. A node without counts stays as it is.
    """
    count, size = logs.shape
    edges = min(triton.next_power_of_2(size), _MOST_EDGES)
    nodes = _BLOCK // edges
    grid = (triton.cdiv(count, nodes),)
    launch(_blend, grid, logs, flows, count, size, float(pseudocount), float(step), NODES=nodes, EDGES=edges)
