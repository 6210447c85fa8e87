"""Mixing and growing dense models as region graphs, so that they keep running on matrix products."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from neurosym.circuit.dense import DenseCircuit, Region
from neurosym.pc.model import ProbabilisticCircuit


def can_mix(models: Sequence[ProbabilisticCircuit]) -> bool:
    """Whether all are dense and discrete, with as many units and one kind of root."""
    circuits = [model.circuit for model in models if isinstance(model.circuit, DenseCircuit)]
    if len(circuits) < len(models) or models[0].continuous:
        return False
    (_, root_kind), *others = {(circuit.units, circuit.regions[-1][0]) for circuit in circuits}
    return not others and root_kind != "input"


def mixed(models: Sequence[ProbabilisticCircuit], log_shares: Tensor) -> ProbabilisticCircuit:
    """The members' regions side by side, under one root that has the partitions of all their roots."""
    members = [cast(DenseCircuit, model.circuit) for model in models]
    regions, root_partitions = list[Region](), list[list[int]]()
    blocks, root_blocks = list[Tensor](), list[Tensor]()
    for model, member, log_share in zip(models, members, log_shares, strict=True):
        *below, (root_kind, partitions) = [_shifted(region, len(regions)) for region in member.regions]
        *blocks_below, root_block = member.blocks(model.log_weights().to(log_shares))
        regions += below
        root_partitions += partitions
        blocks += blocks_below
        root_blocks.append(root_block + log_share)
    circuit = DenseCircuit(
        members[0].cardinalities, members[0].units, [*regions, (root_kind, root_partitions)]
    )
    logs = log_shares.new_empty(circuit.num_weights)
    for target, block in zip(circuit.blocks(logs), [*blocks, torch.cat(root_blocks, 1)], strict=True):
        target.copy_(block)
    return ProbabilisticCircuit(circuit, circuit.groups, logs, models[0].variables)


def _shifted(region: Region, offset: int) -> Region:
    kind, parts = region
    return region if kind == "input" else (kind, [[child + offset for child in part] for part in parts])


def doubled(circuit: DenseCircuit, log_weights: Tensor) -> tuple[DenseCircuit, Tensor]:
    """Twice the units, and logits for the same distribution: each edge leads to both copies of a child."""
    wider = DenseCircuit(circuit.cardinalities, 2 * circuit.units, circuit.regions)
    logits = log_weights.new_empty(wider.num_weights)
    for step, wide_step in zip(circuit.steps, wider.steps, strict=True):
        if step.kind == "product":
            continue
        block = log_weights[step.weights].view(step.shape)
        if step.kind == "kronecker":
            block = block.unflatten(2, (-1, circuit.units)).repeat_interleave(2, 2).flatten(2)
        if step.kind != "input":
            block = block.repeat_interleave(2, 2)
        copies = wide_step.shape[1] // step.shape[1]  # The root stays one node.
        logits[wide_step.weights] = block.repeat_interleave(copies, 1).flatten()
    return wider, logits
