"""A correction for the marginals of a `TaxonomyLayer`."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from neurosym.engine.scanning import scan
from neurosym.logic.builders.hierarchies import Taxonomy

_PSEUDOCOUNT = 0.5


class Calibration(nn.Module):
    """Scales each label's odds towards its frequency in the training rows, and caps it at its parents'.

    The layer takes a label's parents as independent. They mostly come together, so its marginals are too low.
    """

    odds: Tensor
    links: Tensor
    levels: Tensor

    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        depths: list[int] = []
        for above in taxonomy.parents:
            depths.append(1 + max((depths[parent] for parent in above), default=0))
        # Each label is also linked to itself, so there are links even without parents.
        links = [(label, each) for label, above in enumerate(taxonomy.parents) for each in (label, *above)]
        self.register_buffer("odds", torch.ones(len(depths)))
        self.register_buffer("links", torch.tensor(links), persistent=False)
        self.register_buffer("levels", torch.arange(max(depths)), persistent=False)

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From marginals and labels, each `(rows, labels)`."""
        sums = self.odds.new_zeros(3, len(self.odds))
        for marginals, labels in batches:
            known = ~labels.isnan()
            sums += torch.stack([known.sum(0), labels.nansum(0), marginals.where(known, 0).sum(0)])
        rows, counts = sums[0], sums[1:]
        observed, expected = (counts + _PSEUDOCOUNT) / (rows - counts + _PSEUDOCOUNT)
        self.odds.copy_(observed / expected)

    def forward(self, marginals: Tensor) -> Tensor:
        on = marginals * self.odds
        by_label = (on / (on + (1 - marginals))).T.contiguous()
        return scan(_capped, [by_label], [self.levels], [self.links])[0].T


def _capped(by_label: Tensor, level: Tensor, links: Tensor) -> list[Tensor]:
    """Each label's values, `(labels, rows)`, become at most its parents'."""
    labels, parents = links.unbind(1)
    of_parents = by_label[parents]
    return [by_label.scatter_reduce(0, labels[:, None].expand_as(of_parents), of_parents, "amin")]
