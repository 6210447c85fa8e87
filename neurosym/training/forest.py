"""Extremely randomised trees (Geurts et al., 2006), whose leaves hold the label sets of training rows."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from neurosym.engine.scanning import scan

_FEATURES_TRIED = 0.3  # of all, for each split
_FEWEST_IN_A_LEAF = 3
_VOTERS = 6  # rows that a leaf keeps; a smaller one repeats some
_TARGETS = 64  # Splits are chosen on so many random sums of the labels (Joly et al., 2014).


class Forest(nn.Module):
    """Each label's share among the training rows that lie in a row's leaves. No child's exceeds a parent's.

    scikit-learn grows the trees. They are kept as tensors, so that they load without pickle, and export.
    """

    #: `(nodes,)`: a row goes right if this feature is above this threshold.
    features: Tensor
    thresholds: Tensor
    #: `(nodes, 2)`: left and right. A leaf leads to itself.
    branches: Tensor
    #: `(nodes, voters)`: each leaf's training rows.
    voters: Tensor
    #: `(training rows, most labels)`: the positions of a row's labels, and then `width`.
    label_sets: Tensor
    #: `(trees,)` and `(depth,)`
    roots: Tensor
    levels: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        for name in ("features", "thresholds", "branches", "voters", "label_sets", "roots", "levels"):
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_stored_shapes)

    @property
    def is_grown(self) -> bool:
        return len(self.roots) > 0

    def grow(self, x: Tensor, y: Tensor, count: int, seed: int) -> None:
        """From features `(rows, features)` and labels `(rows, width)`, on the CPU."""
        from sklearn.ensemble import ExtraTreesRegressor

        is_known = ~y.isnan().any(1)
        if not is_known.any():
            raise ValueError("model.trees needs training rows all of whose labels are known")
        x, y = x[is_known], y[is_known].float()
        targets = y.numpy()
        if self.width > _TARGETS:
            targets = targets @ np.random.default_rng(seed).standard_normal((self.width, _TARGETS), "float32")
        grown = ExtraTreesRegressor(
            count, max_features=_FEATURES_TRIED, min_samples_leaf=_FEWEST_IN_A_LEAF, random_state=seed
        ).fit(x.numpy(), targets.squeeze(1) if self.width == 1 else targets)

        trees = [each.tree_ for each in grown.estimators_]
        sizes = np.array([tree.node_count for tree in trees])
        roots, nodes = sizes.cumsum() - sizes, np.arange(sizes.sum())
        branches = np.concatenate([np.stack([tree.children_left, tree.children_right], 1) for tree in trees])
        branches = np.where(branches < 0, nodes[:, None], branches + roots.repeat(sizes)[:, None])
        features = np.concatenate([tree.feature for tree in trees]).clip(0)  # A leaf's is negative.
        # Each set ends in `width`, so that none is empty.
        label_sets = [row.nonzero()[:, 0] for row in pad(y, [0, 1], value=1)]

        def stored(values: Tensor | NDArray[np.generic], dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.as_tensor(values, dtype=dtype, device=self.roots.device)

        self.features = stored(features)
        self.thresholds = stored(np.concatenate([tree.threshold for tree in trees]), torch.float32)
        self.branches = stored(branches)
        self.voters = stored(_voters(grown.apply(x.numpy()) + roots, len(nodes), seed))
        self.label_sets = stored(pad_sequence(label_sets, batch_first=True, padding_value=self.width))
        self.levels = stored(np.arange(1 + max(tree.max_depth for tree in trees)))
        self.roots = stored(roots)

    def forward(self, x: Tensor) -> Tensor:
        """From features `(rows, features)` to shares `(rows, width)`."""
        x = x.float()
        starts = self.roots.long().expand(x.shape[0], -1).contiguous()
        (leaves,) = scan(
            _descend, [starts], [self.levels], [x, self.features, self.thresholds, self.branches]
        )
        no_votes = x.new_zeros(x.shape[0], self.width + 1)
        (votes,) = scan(_vote, [no_votes], [leaves.T.contiguous()], [self.voters, self.label_sets])
        return votes[:, :-1] / (len(self.roots) * self.voters.shape[1])


def _descend(
    nodes: Tensor, level: Tensor, x: Tensor, features: Tensor, thresholds: Tensor, branches: Tensor
) -> list[Tensor]:
    """One step from `nodes`, `(rows, trees)`."""
    goes_right = x.gather(1, features[nodes].long()) > thresholds[nodes]
    left, right = branches[nodes].long().unbind(2)
    return [torch.where(goes_right, right, left)]


def _vote(votes: Tensor, leaves: Tensor, voters: Tensor, label_sets: Tensor) -> list[Tensor]:
    """Adds the labels in one tree's `leaves`, `(rows,)`."""
    labels = label_sets[voters[leaves].long()].flatten(1).long()
    return [votes.scatter_add(1, labels, torch.ones_like(labels, dtype=votes.dtype))]


def _voters(leaves: NDArray[np.int64], nodes: int, seed: int) -> NDArray[np.int64]:
    """`(nodes, voters)`, from each training row's leaf in each tree, `(rows, trees)`."""
    rows, trees = leaves.shape
    shuffled = np.random.default_rng(seed).permutation(rows * trees)  # Each tree keeps other rows.
    by_leaf = shuffled[leaves.ravel()[shuffled].argsort(kind="stable")] // trees
    counts = np.bincount(leaves.ravel(), minlength=nodes)[:, None]
    firsts = counts.cumsum(0) - counts
    return by_leaf[np.where(counts > 0, firsts + np.arange(_VOTERS) % counts.clip(1), 0)]


def _take_stored_shapes(forest: Forest, state: Mapping[str, Tensor], prefix: str, *rest: object) -> None:
    for name, own in list(forest.named_buffers()):
        setattr(forest, name, torch.empty_like(state.get(prefix + name, own), device=own.device))
