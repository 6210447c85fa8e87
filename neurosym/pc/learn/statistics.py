"""What structure learners measure in the data."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
from torch import Tensor

Array = NDArray[Any]
MAX_STATES = 4096
# A sparse product pays from this many levels in all, if less than this share of the cells is above 0.
_WIDE, _SPARSE = 4096, 0.25


def mutual_information(codes: Array) -> Array:
    """Between all pairs of columns, in nats, over the rows where neither is -1."""
    width, levels = codes.shape[1], int(codes.max(initial=0)) + 1
    is_sparse = levels * width >= _WIDE and (codes > 0).mean() < _SPARSE and codes.min() >= 0
    joint = _sparse_pairs(codes, levels) if is_sparse else _pairs(codes, levels)
    joint = joint.view(levels, width, levels, width)
    joint = joint / joint.sum((0, 2), keepdim=True).clamp(min=1)
    apart = joint.sum(0, keepdim=True) * joint.sum(2, keepdim=True)
    return torch.xlogy(joint, joint / apart.clamp(min=1e-30)).sum((0, 2)).double().numpy()


def _pairs(codes: Array, levels: int) -> Tensor:
    """How often each level of each column meets each other one, `(levels * width, levels * width)`."""
    joint = torch.zeros(levels * codes.shape[1], levels * codes.shape[1], dtype=torch.float32)
    for piece in torch.from_numpy(np.ascontiguousarray(codes)).split(8192):
        hot = (piece[:, None] == torch.arange(levels)[:, None]).flatten(1).float()
        joint.addmm_(hot.T, hot)
    return joint


def _sparse_pairs(codes: Array, levels: int) -> Tensor:
    """The same for complete rows that are mostly 0. The pairs with a 0 are what the others leave."""
    width, (rows, columns) = codes.shape[1], codes.nonzero()
    places = codes[rows, columns].astype(int) * width + columns
    hot = csr_array((np.ones(len(rows), np.float32), (rows, places)), (len(codes), levels * width))
    joint = torch.from_numpy((hot.T @ hot).toarray("C"))
    singles = joint.diagonal().clone().view(levels, width)
    singles[0] = len(codes) - singles.sum(0)
    pairs = joint.view(levels, width, levels, width)
    pairs[1:, :, 0] = singles[1:, :, None] - pairs[1:].sum(2)
    pairs[0] = singles - pairs.sum(0)
    return joint


def chow_liu_tree(information: Array) -> tuple[list[int], list[list[int]]]:
    """The maximum spanning tree, rooted at its centre: its nodes, parents first, and their children."""
    tree = minimum_spanning_tree(np.triu(information.max() + 1 - information, 1))
    far = breadth_first_order(tree, 0, directed=False)[0][-1]
    order, parents = breadth_first_order(tree, far, directed=False)
    longest = [order[-1]]
    while longest[-1] != far:
        longest.append(parents[longest[-1]])
    order, parents = breadth_first_order(tree, longest[len(longest) // 2], directed=False)
    children: list[list[int]] = [[] for _ in order]
    for node in order[1:].tolist():
        children[parents[node]].append(node)
    return order.tolist(), children
