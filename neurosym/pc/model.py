"""`ProbabilisticCircuit`: a circuit with its own parameters."""

import hashlib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.linalg import cholesky

from neurosym import engine
from neurosym.circuit import NO_WEIGHT, AnyCircuit, Circuit
from neurosym.circuit.pruning import pruned
from neurosym.circuit.relabelling import moved_leaves, rearranged
from neurosym.circuit.weighting import Groups, with_local_weights
from neurosym.distributions.circuit_distribution import CircuitDistribution
from neurosym.distributions.parameters import Parameters
from neurosym.distributions.softmaxes import joined_runs
from neurosym.distributions.solutions import require_solution
from neurosym.errors import IntractableError, UnsatisfiableError
from neurosym.files import PathLike, write_file
from neurosym.formats import archive
from neurosym.frames import Values
from neurosym.pc.bayes.evidence import (
    SoftEvidence,
    discrete_numbers,
    joined,
    log_likelihoods,
    require_possible,
)
from neurosym.pc.densities import RealValues, StateValues
from neurosym.pc.reals.leaves import Group, Leaves
from neurosym.states import Discrete, State
from neurosym.tensors import widen
from neurosym.variables import Variables, numbered_variables

if TYPE_CHECKING:
    from pandas import DataFrame


_FLOAT32_OFFSET = 1e3  # scales from zero, past which float32 is too coarse for a Gaussian's values


class ProbabilisticCircuit(nn.Module):
    """`model()` is its distribution, and `model(evidence)` the same given values, as a tensor or by name.

    `soft` evidence multiplies the probability of each state of some variables by a likelihood.
    The circuit's weights are softmaxes of `logits` within consecutive `groups`, so its total is always 1.
    With real variables, `leaves` says what their states stand for. Their values are in float64, unless all
    are plain Gaussians. If one of those lies too far from zero for float32, the whole model is in float64.
    """

    def __init__(
        self,
        circuit: AnyCircuit,
        groups: Groups,
        logits: Tensor,
        variables: Variables | None = None,
        leaves: Leaves | None = None,
    ) -> None:
        super().__init__()
        if not sum(size * count for size, count in groups) == len(logits) == circuit.num_weights:
            raise ValueError(f"{len(logits)} logits in groups of {groups} do not fit {circuit}")
        self.circuit, self.groups = circuit, groups
        self.variables = variables or numbered_variables(circuit.cardinalities.tolist())
        self.continuous = self.variables.output_columns.reals
        differ = np.flatnonzero(circuit.cardinalities != self.variables.sizes).tolist()
        if not {*differ} <= {*self.continuous} or bool(self.continuous) != (leaves is not None):
            raise ValueError(f"the variables, their states or their Gaussians do not fit {circuit}")
        is_plain = leaves is not None and leaves.are_plain
        if leaves is not None and len(leaves.means) != circuit.one:
            raise ValueError(f"{len(leaves.means)} Gaussians do not fit {circuit}")
        if leaves and is_plain and (leaves.means.abs() > _FLOAT32_OFFSET * leaves.log_scales.exp()).any():
            logits = logits.double()
        self.logits = nn.Parameter(logits)

        def parameter(values: Tensor) -> nn.Parameter:
            return nn.Parameter(
                values.to(logits.device, logits.dtype if is_plain else torch.float64, copy=True)
            )

        # Bounds and warps are no buffers, since `.float()` would round them.
        self._shapes = leaves and leaves.each(lambda field: field.detach().cpu().clone())
        self._is_plain = is_plain
        self.means = None if leaves is None else parameter(leaves.means)
        self.log_scales = None if leaves is None else parameter(leaves.log_scales)
        correlated = () if leaves is None else leaves.groups
        self.group_means = nn.ParameterList(parameter(group.means) for group in correlated)
        self.group_roots = nn.ParameterList(parameter(cholesky(group.covariances)) for group in correlated)

    @classmethod
    def from_edges(
        cls,
        circuit: Circuit,
        log_weights: Tensor,
        variables: Variables | None = None,
        leaves: Leaves | None = None,
    ) -> "ProbabilisticCircuit":
        """From a log-weight for each edge, normalised within each node. Edges of zero weight are dropped."""
        kept = (log_weights > -math.inf).numpy(force=True)
        if not kept.all():
            circuit = pruned(circuit.with_edge_weights(), kept)
            log_weights = log_weights[torch.tensor(circuit.columns).long()]
        circuit, groups = with_local_weights(circuit)
        edges = np.argsort(circuit.columns, kind="stable")[circuit.size - circuit.num_weights :]
        return cls(circuit, groups, log_weights.detach()[torch.from_numpy(edges)], variables, leaves)

    @classmethod
    def normalizing(
        cls,
        circuit: AnyCircuit,
        log_weights: Tensor,
        variables: Variables | None = None,
        leaves: Leaves | None = None,
        dtype: torch.dtype | None = None,
    ) -> "ProbabilisticCircuit":
        """The model in proportion to a circuit with any non-negative weights, given by column."""
        edges = circuit.expanded()
        factors = engine.Factors(None, per_edge(edges, log_weights.detach().double())[None])
        total, _, flows = engine.flows(edges.with_edge_weights(), factors, engine.WEIGHTS)
        if total == -math.inf:
            raise UnsatisfiableError("every state has probability zero")
        return cls.from_edges(edges, flows[0].log().to(dtype or log_weights.dtype), variables, leaves)

    @property
    def names(self) -> list[str]:
        return self.variables.names

    @property
    def states(self) -> dict[str, list[State] | None]:
        """Each variable's states in order, or `None` if it is real."""
        return self.variables.states

    @property
    def leaves(self) -> Leaves | None:
        """What the real variables' states stand for, with today's parameters."""
        if self._shapes is None or self.means is None or self.log_scales is None:
            return None
        like = widen(self.means) if self._is_plain else self.means.double()
        shapes = self._shapes.each(lambda field: field.to(like if field.is_floating_point() else like.device))
        groups = tuple(
            Group(group.leaves, means.to(like), roots.to(like) @ roots.to(like).mT)
            for group, means, roots in zip(shapes.groups, self.group_means, self.group_roots, strict=True)
        )
        return shapes._replace(means=like, log_scales=self.log_scales.to(like), groups=groups)

    def encode(self, table: Values) -> Tensor:
        """Positions and reals `(..., variables)` from a dict or DataFrame. Missing values become NaN."""
        return self.variables.encode(table)

    def frame(self, x: Values) -> "DataFrame":
        """A DataFrame of the states and reals in `x`, `(..., variables)` flattened."""
        return self.variables.frame(x)

    def forward(
        self, evidence: "Values | None" = None, *, soft: SoftEvidence | None = None
    ) -> CircuitDistribution:
        weights = self.log_weights()
        if len(weights):
            factors = engine.Factors(weights=weights)
        else:  # Empty evidence tells the engine the dtype and the device.
            factors = engine.Factors(evidence=weights.new_full((self.circuit.num_variables,), math.nan))
        if soft:
            if self.continuous:
                raise IntractableError("soft evidence needs a model whose variables are all discrete")
            logs = log_likelihoods(self.variables, soft)
            leaves = joined(logs, self.variables, range(self.circuit.num_variables))
            factors = factors._replace(leaves=leaves.to(weights))
        dist = CircuitDistribution(self.circuit, self.encoding(), Parameters(factors), normalized=not soft)
        return dist if evidence is None else dist.condition(evidence)

    def encoding(self) -> StateValues:
        if (leaves := self.leaves) is None:
            return StateValues(self.circuit, self.variables)
        return RealValues(self.circuit, self.variables, leaves)

    def log_weights(self) -> Tensor:
        return log_softmaxes(widen(self.logits), self.groups)

    def over(self, variables: Variables) -> "ProbabilisticCircuit":
        """The same distribution, with the order of variables and states that `variables` has."""
        if self.variables.same_columns(variables):
            return self
        match = self.variables.match(variables, whole=True)
        sizes, leaves = self.circuit.cardinalities[np.argsort(match.columns)], self.leaves
        if leaves is not None:
            places = torch.from_numpy(moved_leaves(self.circuit.cardinalities, match, sizes))
            leaves = leaves.reordered(places.argsort())
        circuit = self.circuit if match.is_identity else rearranged(self.circuit.expanded(), match, sizes)
        return ProbabilisticCircuit(circuit, self.groups, self.logits.detach().clone(), variables, leaves)

    def marginals(
        self,
        evidence: "Values | None" = None,
        of: Iterable[str] | None = None,
        *,
        soft: SoftEvidence | None = None,
    ) -> dict[str, Tensor]:
        """The probabilities `(*batch, states)` of each discrete variable, or of those in `of`, by name."""
        leaves = self(evidence, soft=soft).leaf_probabilities()
        require_possible(leaves.detach().sum(-1) == 0)
        parts = zip(
            self.variables.domains.items(), leaves.split(self.circuit.cardinalities.tolist(), -1), strict=True
        )
        found = {name: part for (name, domain), part in parts if isinstance(domain, Discrete)}
        if of is None:
            return found
        return {self.names[v]: found[self.names[v]] for v in discrete_numbers(self.variables, of)}

    def mpe(
        self, evidence: "Values | None" = None, *, soft: SoftEvidence | None = None
    ) -> dict[str, State] | list[dict[str, State]]:
        """The exact most probable explanation, as `{name: state}`, or a list of them for a batch."""
        dist = self(evidence, soft=soft)
        best = dist.mode
        if best.is_cuda:  # There, `mode` only marks a row without any state.
            require_solution(best, dist.log_partition)
        rows = self.frame(best).to_dict("records")
        return rows if best.dim() > 1 else rows[0]

    def impute(self, frame: "DataFrame", *, draw: bool = False, seed: int = 0) -> "DataFrame":
        """The frame with the gaps in this model's columns filled, and nothing else changed.

        Given the rest of its row, a gap gets its likeliest state or its mean, or with `draw` a sample.
        Every filled row is possible under the model, so it obeys the rules that the model was constrained by.
        """
        from neurosym.pc.imputation import imputed  # It loads pandas.

        return imputed(self, self.variables, frame, draw, seed)

    def save(self, path: PathLike) -> None:
        fields = {
            "circuit": self.circuit,
            "groups": self.groups,
            "logits": widen(self.logits).numpy(force=True),
            "variables": self.variables.to_json(),
        }
        leaves = self.leaves
        fields |= {"gaussians": None} if leaves is None else leaves.to_fields()
        write_file(path, archive.pack("probabilistic circuit", fields))

    def get_extra_state(self) -> Tensor:
        fingerprint = bytes.fromhex(self.circuit.fingerprint)
        if self._shapes is not None and not self._is_plain:
            fingerprint = hashlib.sha256(fingerprint + self._shapes.shape_bytes()).digest()
        return torch.tensor(list(fingerprint), dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        stored = state.get(f"{prefix}_extra_state")
        if stored is not None and not torch.equal(stored.cpu(), self.get_extra_state()):
            raise ValueError(
                "these parameters belong to another circuit; `save` and `pc.load` keep the structure too"
            )
        super()._load_from_state_dict(state, prefix, *rest)

    def set_extra_state(self, state: Tensor) -> None:
        """The circuit was compared before any parameter was overwritten."""

    def extra_repr(self) -> str:
        return repr(self.circuit)


def load(path: PathLike) -> ProbabilisticCircuit:
    """A model that `ProbabilisticCircuit.save` wrote."""
    with archive.unpacked(Path(path).read_bytes(), "probabilistic circuit", os.fspath(path)) as fields:
        groups, variables = tuple(map(tuple, fields["groups"])), Variables.from_json(fields["variables"])
        leaves = None if fields["gaussians"] is None else Leaves.from_fields(fields)
        return ProbabilisticCircuit(
            fields["circuit"], groups, torch.tensor(fields["logits"]), variables, leaves
        )


def per_edge(circuit: Circuit, by_column: Tensor) -> Tensor:
    """Log-weights `(..., edges)` from those of the columns."""
    columns = np.where(circuit.columns == NO_WEIGHT, by_column.shape[-1], circuit.columns)
    return nn.functional.pad(by_column, (0, 1))[..., torch.from_numpy(columns).long()]


def split_groups(values: Tensor, groups: Groups) -> list[Tensor]:
    """Each stretch of the last axis as a view `(..., groups, size)`."""
    parts = values.split([size * count for size, count in groups], -1)
    return [part.unflatten(-1, (count, size)) for part, (size, count) in zip(parts, groups, strict=True)]


def joined_groups(groups: Groups) -> Groups:
    """With neighbours of one size as one stretch. A deep circuit has a stretch for each level."""
    return tuple(joined_runs(groups))


def log_softmaxes(logits: Tensor, groups: Groups) -> Tensor:
    if not groups:
        return logits
    parts = split_groups(logits, joined_groups(groups))
    return torch.cat([part.log_softmax(-1).flatten() for part in parts])
