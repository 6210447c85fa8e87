"""The distribution of a `TaxonomyLayer`: each label may be on only once all its parents are."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import embedding_bag

from neurosym import engine
from neurosym.circuit import Circuit, Limits
from neurosym.circuit.circuit import new_key
from neurosym.compiler.formula import Formula
from neurosym.compiler.ordering import NARROW, eliminate
from neurosym.distributions.circuit_distribution import CircuitDistribution
from neurosym.distributions.encoding import Outputs
from neurosym.distributions.parameters import Parameters
from neurosym.distributions.softmaxes import bounded
from neurosym.distributions.solutions import states_if_any
from neurosym.engine.backend import log_sigmoid
from neurosym.engine.constants import computed, is_exporting
from neurosym.engine.dispatch import is_portable
from neurosym.engine.gathering import added_up, sums_of
from neurosym.errors import IntractableError
from neurosym.frames import Values
from neurosym.logic.builders.hierarchies import Taxonomy
from neurosym.logic.constraint import Constraint
from neurosym.logic.rules import Rules
from neurosym.tensors import is_traced
from neurosym.variables import Variables

MAX_ANCESTORS = 50_000_000
_THRESHOLDS = (0.15, 0.3, 0.45, 0.6, 0.8, 1.0)


class _Sums(nn.Module):
    """For each label, the sum of the values of a list of labels."""

    members: Tensor
    offsets: Tensor

    def __init__(self, lists: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self._members, self._counts = np.fromiter(chain(*lists), np.int64), np.array(list(map(len, lists)))
        offsets = self._counts.cumsum() - self._counts
        self.register_buffer("members", torch.from_numpy(self._members), persistent=False)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if not values.numel():
            return values
        by_label = values.reshape(-1, values.shape[-1]).T.contiguous()
        if is_exporting() and is_portable():  # In ONNX, `embedding_bag` is a loop over the labels.
            count = len(self._counts)
            owners, members = (
                np.arange(count, dtype=np.int32).repeat(self._counts),
                self._members.astype(np.int32),
            )
            totals = added_up(by_label, sums_of(owners, members, count, padding=count))
        else:
            totals = embedding_bag(self.members, by_label, self.offsets, mode="sum")
        return totals.T.reshape(values.shape)


class Ancestry(nn.Module):
    """A taxonomy's sums over each label's parents and ancestors and, only if a query asks, its circuit.

    That has a second variable for each label: that it is off though all its parents are on.
    """

    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        self.taxonomy = taxonomy
        lineages, total = list[set[int]](), 0
        for label, above in enumerate(taxonomy.parents):
            lineages.append({label}.union(*(lineages[parent] for parent in above)))
            if (total := total + len(lineages[-1])) > MAX_ANCESTORS:
                raise ValueError(
                    f"the labels have over {MAX_ANCESTORS:,} ancestors in all; use neurosym.hierarchy"
                )
        self.over_parents = _Sums(taxonomy.parents)
        self.over_lineage = _Sums([sorted(lineage) for lineage in lineages])
        declined = [f"\0{name} declined" for name in taxonomy.outputs]
        self.encoding = Outputs(Variables(taxonomy.outputs, declined))
        self.key = new_key(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.key = new_key(self)

    @cached_property
    def is_narrow(self) -> bool:
        """Whether the circuit is sure to be small."""
        families = [[label, *above] for label, above in enumerate(self.taxonomy.parents)]
        return all(len(near) < NARROW for _, near in eliminate(len(families), families, Limits()))

    @cached_property
    def circuit(self) -> Circuit:
        if not self.is_narrow:
            raise IntractableError(
                "this query needs a circuit, and the hierarchy is too entangled for one. log_prob of "
                "known labels, mean, entropy(), sample() and decode() work on it"
            )
        count = len(self.taxonomy.outputs)
        formula = Formula(2 * count)
        formula.rules = formula.include(self.taxonomy.formula, range(count))
        for label, above in enumerate(self.taxonomy.parents):
            is_declined = formula.all_of([-label - 1, *(parent + 1 for parent in above)])
            formula.rules.append(("", formula.count(1, 1, [-is_declined, count + label + 1])))
        return Constraint.compile(Rules(formula, self.encoding.variables), quiet=True).circuit


def _leaves(logits: Tensor) -> engine.Factors:
    """A label that is on, or declined, has that probability. All other leaves are 1."""
    when_true = log_sigmoid(torch.cat([logits, -logits], -1))
    return engine.Factors(torch.stack([torch.zeros_like(when_true), when_true], -1).flatten(-2))


class TaxonomyDistribution(CircuitDistribution):
    """The queries that have a closed form use it. The others are those of any circuit."""

    def __init__(self, ancestry: Ancestry, logits: Tensor) -> None:
        self.ancestry, self.encoding, self.logits = ancestry, ancestry.encoding, bounded(logits)
        self._like, self._rows, self._normalized = logits, tuple(logits.shape[:-1]), True
        Distribution.__init__(self, logits.shape[:-1], logits.shape[-1:], validate_args=False)

    @property
    def circuit(self) -> Circuit:  # type: ignore[override]
        return computed(self.ancestry, "circuit")

    @property
    def parameters(self) -> Parameters:  # type: ignore[override]
        return Parameters.of(self.logits, _leaves, None, None)

    @property
    def has_exact_mode(self) -> bool:
        return computed(self.ancestry, "is_narrow")

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "TaxonomyDistribution":  # type: ignore[override]
        return TaxonomyDistribution(self.ancestry, self.logits.expand(*batch_shape, -1))

    def log_prob(self, value: Values) -> Tensor:
        labels = self.variables.labels(value, "the value")
        if self._may_lack(labels):
            return super().log_prob(labels)
        labels = labels.to(self.logits)
        free = self.ancestry.over_parents(1 - labels) == 0
        of_choices = log_sigmoid(self.logits * (2 * labels - 1))
        return (of_choices * free).sum(-1).masked_fill((labels > free).any(-1), -math.inf)

    def _may_lack(self, labels: Tensor) -> bool:
        """Unknown labels need the circuit. A GPU is not asked: it gets the circuit if there is one."""
        if is_traced():
            return False
        return self.has_exact_mode if labels.is_cuda else bool(labels.sum().isnan())

    def scores(self, candidates: Tensor) -> Tensor:
        return self.log_prob(candidates)

    @property
    def mean(self) -> Tensor:
        return self.ancestry.over_lineage(log_sigmoid(self.logits)).exp()

    def entropy(self) -> Tensor:
        log_on, log_off = log_sigmoid(self.logits), log_sigmoid(-self.logits)
        reached = (self.ancestry.over_lineage(log_on) - log_on).exp()
        return -(reached * (log_on.exp() * log_on + log_off.exp() * log_off)).sum(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:  # type: ignore[override]
        logits = self.logits.detach()
        chances = logits.sigmoid().nan_to_num(0).expand(*sample_shape, *logits.shape)
        return states_if_any(self._closed(chances.bernoulli() > 0), logits.sum(-1))

    def _searched_states(self) -> Tensor:
        """Cuts of the marginals at several thresholds. All are valid."""
        mean = self.mean.detach()
        cuts = torch.stack([self._closed(mean > threshold) for threshold in _THRESHOLDS])
        return states_if_any(cuts, self.logits.detach().sum(-1))

    def _closed(self, wanted: Tensor) -> Tensor:
        """The wanted labels whose ancestors are all wanted too."""
        return (self.ancestry.over_lineage((~wanted).to(self.logits)) == 0).to(self.logits)

    def __repr__(self) -> str:
        return f"TaxonomyDistribution(labels={self.event_shape[0]}, batch_shape={tuple(self.batch_shape)})"
