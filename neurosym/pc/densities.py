"""How a model's values reach its circuit: as states, or as the densities of a real variable's leaves."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from neurosym import engine
from neurosym.circuit import AnyCircuit
from neurosym.distributions.encoding import Encoding
from neurosym.frames import Values
from neurosym.pc.reals import correlated, singles
from neurosym.pc.reals.leaves import Group, Leaves
from neurosym.tensors import is_traced, widen
from neurosym.variables import Variables

_ELEMENTS_AT_ONCE = 1 << 22


class StateValues(Encoding):
    """A value is a state's position. Its `mean` is the expected position."""

    def __init__(self, circuit: AnyCircuit, variables: Variables) -> None:
        self.circuit, self.variables = circuit, variables

    def _array(self, name: str, like: Tensor) -> Tensor:
        return engine.on_device(self.circuit, name, like.device)

    def evidence(self, value: Values, like: Tensor, partial: bool = False) -> Tensor:
        columns = self.variables.output_columns
        positions = widen(columns.tensor(value, "the data", partial).detach())
        return columns.checked(positions, "the data").to(like)

    def values(self, states: Tensor, evidence: Tensor | None, draw: bool) -> Tensor:
        return states

    def mean(self, leaves: Tensor, evidence: Tensor | None) -> Tensor:
        terms = (leaves * self._array("leaf_states", leaves)).reshape(-1, self.circuit.one)
        if leaves.is_cuda and not is_traced():  # `index_add` would add in no fixed order.
            lengths = self._array("cardinalities", leaves)
            means = torch.segment_reduce(terms.T, "sum", lengths=lengths, unsafe=True).T
        else:
            zeros = terms.new_zeros(terms.shape[0], self.circuit.num_variables)
            means = zeros.index_add(1, self._array("leaf_variables", leaves).long(), terms)
        return _unless_known(means.reshape(*leaves.shape[:-1], self.circuit.num_variables), evidence)


class RealValues(StateValues):
    """The states of the real variables are `leaves`. Values come and go in the dtype of those."""

    def __init__(self, circuit: AnyCircuit, variables: Variables, leaves: Leaves) -> None:
        super().__init__(circuit, variables)
        self.leaves, self._owners = leaves, self._array("leaf_variables", leaves.means).long()
        self._is_real = torch.zeros(circuit.num_variables, dtype=torch.bool, device=leaves.means.device)
        self._is_real[variables.output_columns.reals] = True
        #: The leaves of real variables that are in no group.
        self.is_single = self._is_real[self._owners] & ~leaves.is_grouped

    def evidence(self, value: Values, like: Tensor, partial: bool = False) -> Tensor:
        return super().evidence(value, self.leaves.means, partial)

    def _rows(self, evidence: Tensor | None, batch: Sequence[int] | None = None) -> Tensor:
        """`(rows, variables)`: a row for each of the `batch`, if there is one."""
        x = self.leaves.means.new_full(self._is_real.shape, math.nan)
        x = x if evidence is None else evidence.to(x)
        return (x if batch is None else x.expand(*batch, -1)).reshape(-1, len(self._is_real))

    def _conditioned(self, group: Group, x: Tensor) -> correlated.Conditioned:
        return correlated.Conditioned(self.leaves, group, x[:, self._owners[group.leaves[0]]])

    def factors(self, factors: engine.Factors, peaks: bool) -> engine.Factors:
        evidence, like = factors.evidence, self.leaves.means if factors.weights is None else factors.weights
        logs = self.leaf_logs(self._rows(evidence), peaks).to(like)
        if evidence is None:
            return engine.Factors(logs[0], factors.weights)
        of_states = evidence.masked_fill(self._is_real, math.nan).to(like)
        return engine.Factors(logs.view(*evidence.shape[:-1], logs.shape[1]), factors.weights, of_states)

    def leaf_logs(self, x: Tensor, peaks: bool = False) -> Tensor:
        """`(rows, leaves)` at the values `(rows, variables)`, with 0 for discrete and unknown ones."""
        leaves, owners = self.leaves, self._owners
        is_curve = self.is_single & ~leaves.is_spike
        spikes = (self.is_single & leaves.is_spike).nonzero()[:, 0]
        at_spikes = x[:, owners[spikes]]
        hits = at_spikes == leaves.low[spikes]
        has_no_density = torch.zeros_like(x).index_add(1, owners[spikes], hits.to(x)) > 0
        parts = [(spikes, torch.zeros_like(at_spikes).masked_fill(~hits & ~at_spikes.isnan(), -math.inf))]

        smooth = (is_curve & (leaves.step == 0)).nonzero()[:, 0]
        densities = singles.log_values_or_gaps(leaves.take(smooth), x[:, owners[smooth]], peaks)
        parts.append((smooth, densities.masked_fill(has_no_density[:, owners[smooth]], -math.inf)))
        is_rounded = is_curve & (leaves.step > 0)
        for variable in owners[is_rounded].unique().tolist():  # Whole numbers repeat, and each costs much.
            own = (is_rounded & (owners == variable)).nonzero()[:, 0]
            column = x[:, variable].nan_to_num(-math.inf, math.inf)  # To `unique`, no two NaNs are equal.
            distinct, places = column.unique(return_inverse=True)
            distinct = distinct.masked_fill(distinct == -math.inf, math.nan)[:, None]
            parts.append((own, singles.log_values_or_gaps(leaves.take(own), distinct, peaks)[places]))
        for group in leaves.groups:
            densities = self._conditioned(group, x).log_masses(peaks) - correlated.log_totals(leaves, group)
            # Only in a mixture may one of the group's variables have spikes, which another model gave it.
            is_at_spike = has_no_density[:, owners[group.leaves[0]]].any(1, keepdim=True)
            parts.append((group.leaves[:, 0], densities.masked_fill(is_at_spike, -math.inf)))
        places, values = zip(*parts, strict=True)
        return x.new_zeros(len(x), self.circuit.one).index_copy_(1, torch.cat(places), torch.cat(values, 1))

    @torch.no_grad()
    def values(self, states: Tensor, evidence: Tensor | None, draw: bool) -> Tensor:
        cardinalities, x = self._array("cardinalities", states), self._rows(evidence, states.shape[:-1])
        result = states.reshape(x.shape).to(x, copy=True)
        picked = result.long() + cardinalities.cumsum(0) - cardinalities
        is_alone = self.is_single[picked] & x.isnan()
        result[is_alone] = (singles.draws if draw else singles.peaks)(self.leaves.take(picked[is_alone]))
        for group in self.leaves.groups:
            variables = self._owners[group.leaves[0]]
            for piece in torch.arange(len(x), device=x.device).split(_rows_at_once(group)):
                rows, components = (picked[piece, variables[0], None] == group.leaves[:, 0]).nonzero().T
                values = self._conditioned(group, x[piece]).values(rows, components, draw)
                result[piece[rows, None], variables] = values
        return _unless_known(result, x).view(states.shape)

    def mean(self, leaves: Tensor, evidence: Tensor | None) -> Tensor:
        x = self._rows(evidence, leaves.shape[:-1])
        shares = leaves.reshape(-1, self.circuit.one).to(x)
        totals = torch.zeros_like(x).index_add(1, self._owners, shares)
        of_states = self._array("leaf_states", x).to(x).masked_fill(self._is_real[self._owners], 0)
        alone = self.is_single.nonzero()[:, 0]
        of_leaves = of_states.index_put((alone,), singles.means(self.leaves.take(alone)))
        result = torch.zeros_like(x).index_add(1, self._owners, shares * of_leaves)
        for group in self.leaves.groups:
            pieces = (part.split(_rows_at_once(group)) for part in (x, shares[:, group.leaves[:, 0]]))
            means = [self._conditioned(group, rows).means(own) for rows, own in zip(*pieces, strict=True)]
            result = result.index_add(1, self._owners[group.leaves[0]], torch.cat(means))
        # Shares in float32 add up to nearly 1, and the difference would shift a timestamp by minutes.
        result = result / totals.where(totals > 0, 1)
        return _unless_known(result, x).view(*leaves.shape[:-1], x.shape[1])


def _rows_at_once(group: Group) -> int:
    return 1 + _ELEMENTS_AT_ONCE // group.means.numel()


def _unless_known(values: Tensor, evidence: Tensor | None) -> Tensor:
    return values if evidence is None else values.where(evidence.isnan(), evidence)
