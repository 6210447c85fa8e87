"""New models from old ones: mixtures, pruning and growing."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit import NO_WEIGHT, AnyCircuit
from neurosym.circuit.circuit import first_leaves
from neurosym.circuit.dense import DenseCircuit
from neurosym.circuit.product import union
from neurosym.circuit.weighting import replicate
from neurosym.frames import Values
from neurosym.pc import dense_transforms
from neurosym.pc.learn.fitting import CountedRows, expected_counts
from neurosym.pc.model import ProbabilisticCircuit, per_edge, split_groups
from neurosym.pc.reals.leaves import Leaves


@torch.no_grad()
def mixture(
    models: Sequence[ProbabilisticCircuit], weights: Sequence[float] | None = None
) -> ProbabilisticCircuit:
    """The weighted average of models over the same variables. `fit_em` then tunes it as a whole."""
    first = models[0]
    models = [model.over(first.variables) for model in models]
    shares = torch.ones(len(models)) if weights is None else torch.tensor(weights)
    if shares.shape != (len(models),) or shares.min() < 0 or not shares.sum() > 0:
        raise ValueError(f"a mixture of {len(models)} models needs as many non-negative weights, not all 0")
    widest = max((model.logits for model in models), key=lambda logits: logits.element_size())
    if dense_transforms.can_mix(models):
        return dense_transforms.mixed(models, (shares / shares.sum()).log().to(widest))
    # The members share discrete leaves, and each keeps its own Gaussians.
    circuits = [model.circuit.expanded() for model in models]
    sizes = np.array([circuit.cardinalities for circuit in circuits])
    is_real = np.isin(np.arange(sizes.shape[1]), first.continuous)
    states = np.where(is_real, sizes.sum(0), sizes[0])
    firsts = first_leaves(states) + (sizes.cumsum(0) - sizes) * is_real
    leaves = [
        own[circuit.leaf_variables] + circuit.leaf_states
        for own, circuit in zip(firsts, circuits, strict=True)
    ]
    reals = [own for model in models if (own := model.leaves) is not None]
    # Where members share a discrete leaf, it does not matter whose entry is kept.
    order = torch.from_numpy(np.unique(np.concatenate(leaves), return_index=True)[1])
    joined = Leaves.joined(reals).reordered(order) if reals else None
    steps = [own.step[first_leaves(size)] for own, size in zip(reals, sizes, strict=False)]
    if any((own != steps[0]).any() for own in steps):
        raise ValueError("the models must agree on which real variables are whole numbers")
    parts = [*(model.log_weights() for model in models), shares.log()]
    logs = torch.cat([part.to(widest) for part in parts])
    circuit = union(circuits, states, leaves)
    return ProbabilisticCircuit.normalizing(circuit, logs, first.variables, joined)


def _local(model: ProbabilisticCircuit) -> ProbabilisticCircuit:
    """The same distribution, with a weight of its own on each edge that is a choice."""
    return ProbabilisticCircuit.normalizing(model.circuit, model.log_weights(), model.variables, model.leaves)


@torch.no_grad()
def prune(model: ProbabilisticCircuit, data: Values, fraction: float = 0.75) -> ProbabilisticCircuit:
    """Drop that fraction of the choices between inner nodes which carries least flow (Dang et al., 2022).

    Each node keeps its best edge, and edges to leaves stay, so that no state loses all its probability.
    A dense model stays dense, which is far faster: its dropped edges get weights of 0, which EM keeps.
    """
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be between 0 and 1, got {fraction}")
    model = model if isinstance(model.circuit, DenseCircuit) else _local(model)
    circuit, logs, rows = model.circuit, model.log_weights().clone(), CountedRows(model, data)
    flows = expected_counts(model, logs, rows.values, rows.counts).flows
    candidates = (_is_inner(circuit).to(logs.device) & (logs > -math.inf)).nonzero()[:, 0]
    is_dropped = torch.zeros_like(logs, dtype=torch.bool)
    is_dropped[candidates[flows[candidates].argsort(stable=True)[: int(fraction * len(candidates))]]] = True
    flows[logs == -math.inf] = -1  # An edge that is gone is not the best, even of a node without flow.
    for dropped, own in zip(*(split_groups(each, model.groups) for each in (is_dropped, flows)), strict=True):
        dropped.scatter_(-1, own.argmax(-1, keepdim=True), False)
    logs[is_dropped] = -math.inf
    if isinstance(circuit, DenseCircuit):
        return ProbabilisticCircuit(circuit, model.groups, logs, model.variables, model.leaves)
    edges = circuit.expanded()
    return ProbabilisticCircuit.from_edges(edges, per_edge(edges, logs), model.variables, model.leaves)


def _is_inner(circuit: AnyCircuit) -> Tensor:
    """For each weight, whether its edge has no leaf."""
    is_inner = np.zeros(circuit.num_weights, bool)
    if isinstance(circuit, DenseCircuit):
        for step in circuit.steps:
            is_inner[step.weights] = step.kind != "input"
    else:
        edges = circuit.expanded()
        has_no_leaf = np.minimum(edges.left, edges.right) >= edges.one
        is_inner[edges.columns[has_no_leaf & (edges.columns != NO_WEIGHT)]] = True
    return torch.from_numpy(is_inner)


@torch.no_grad()
def grow(model: ProbabilisticCircuit, noise: float = 0.3) -> ProbabilisticCircuit:
    """Two copies of each node, with noise on their log-weights, for EM to tell apart."""
    if isinstance(model.circuit, DenseCircuit):
        dense, logs = dense_transforms.doubled(model.circuit, model.log_weights())
        logs += noise * torch.randn_like(logs)
        return ProbabilisticCircuit(dense, dense.groups, logs, model.variables, model.leaves)
    model = _local(model)
    circuit = replicate(model.circuit.expanded(), 2)
    logs = per_edge(circuit, model.log_weights())
    return ProbabilisticCircuit.from_edges(
        circuit, logs + noise * torch.randn_like(logs), model.variables, model.leaves
    )
