"""Clusters of embeddings, and the logits that follow from how often they occur together."""

import warnings

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

_SAMPLED_FOR_A_CLUSTER = 100  # embeddings that k-means is fitted on
_ROUNDS = 20  # of k-means
_DOUBT = 0.05  # the share of each distribution that ignores the clusters, so that EM can move away from them
_NOISE = 0.1  # on each logit, which sets apart the states that got no cluster


def clusters_of(points: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`(points,)` from `(points, width)`."""
    array = points.float().numpy()
    if not np.isfinite(array).all():
        raise ValueError("the embeddings hold NaN or infinity")
    sample = array[torch.randperm(len(array), generator=rng)[: _SAMPLED_FOR_A_CLUSTER * count].numpy()]
    seed = int(torch.randint(2**31, (), generator=rng))
    k_means = KMeans(min(count, len(sample)), n_init=1, max_iter=_ROUNDS, random_state=seed)
    with warnings.catch_warnings():  # A blank corner of an image has fewer distinct points than clusters.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return torch.from_numpy(k_means.fit(sample).predict(array)).long()


def pair_logits(givens: Tensor, outcomes: Tensor, shape: tuple[int, int], rng: torch.Generator) -> Tensor:
    """`(givens, outcomes)`: the log-frequencies of pairs, a little blurred. Negative outcomes are unknown."""
    pairs = (givens * shape[1] + outcomes)[outcomes >= 0]
    counts = pairs.bincount(minlength=shape[0] * shape[1]).view(shape).double()
    pooled = counts.sum(0) + 1
    blurred = counts + (1 + _DOUBT * counts.sum(1, keepdim=True)) * pooled / pooled.sum()
    return blurred.log() + _NOISE * torch.rand(shape, generator=rng)
