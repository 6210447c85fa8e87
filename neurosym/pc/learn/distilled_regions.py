"""A dense model's first weights, when clusters of embeddings pick the unit of each region."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit.circuit import first_leaves
from neurosym.circuit.dense import DenseCircuit
from neurosym.frames import Values
from neurosym.pc.densities import RealValues
from neurosym.pc.learn.clusters import clusters_of, pair_logits
from neurosym.pc.model import ProbabilisticCircuit
from neurosym.tensors import widen

Parts: TypeAlias = Tensor | np.ndarray | Sequence[int] | Mapping[str, int]
_ROWS_AT_ONCE = 1 << 14


def start_regions(
    model: ProbabilisticCircuit, data: Values, embeddings: Tensor, parts: Parts | None, rng: torch.Generator
) -> None:
    """Sets the logits. `embeddings` are `(rows, width)` or `(rows, parts, width)`."""
    circuit, leaves = cast(DenseCircuit, model.circuit), _likeliest_leaves(model, data)
    if embeddings.dim() not in (2, 3) or len(embeddings) != len(leaves):
        raise ValueError(
            f"the embeddings have shape {tuple(embeddings.shape)}, but must be ({len(leaves)}, width) "
            f"or ({len(leaves)}, parts, width)"
        )
    by_part = embeddings[None] if embeddings.dim() == 2 else embeddings.transpose(0, 1)
    owners = _parts_of_regions(circuit, _parts_of_variables(model, parts, len(by_part)))
    clusters = {part: clusters_of(by_part[part], circuit.units, rng) for part in sorted(set(owners))}
    units = [*(clusters[part] for part in owners[:-1]), torch.zeros(len(leaves), dtype=torch.long)]
    for (kind, below), own, block in zip(circuit.regions, units, circuit.blocks(model.logits), strict=True):
        if kind == "product":
            continue
        if kind == "input":
            choices = [leaves[:, below]]
        elif kind == "kronecker":
            choices = [units[left] * circuit.units + units[right] for left, right in below]
        else:
            choices = [units[children[0]] for children in below]
        for chosen, logits in zip(choices, block.chunk(len(choices), 1), strict=True):
            logits.copy_(pair_logits(own, chosen, (len(logits), logits.shape[1]), rng))


def _likeliest_leaves(model: ProbabilisticCircuit, data: Values) -> Tensor:
    """`(rows, variables)`: each state, or the leaf that suits a real value best; -1 for a gap."""
    encoding, sizes = model.encoding(), model.circuit.cardinalities
    values = encoding.evidence(data, widen(model.logits))
    if values.dim() != 2 or not len(values):
        raise ValueError(f"data must have shape (rows, variables), got {tuple(values.shape)}")
    leaves, firsts = values.clone(), first_leaves(sizes)
    if isinstance(encoding, RealValues):
        for own, piece in zip(leaves.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE), strict=True):
            logs = encoding.leaf_logs(piece)
            for variable in model.continuous:
                own[:, variable] = logs.narrow(1, int(firsts[variable]), int(sizes[variable])).argmax(1)
    return leaves.masked_fill_(values.isnan(), -1).int().cpu()


def _parts_of_variables(model: ProbabilisticCircuit, parts: Parts | None, count: int) -> list[int]:
    names = model.names
    if parts is None:
        if count not in (1, len(names)):
            raise ValueError(f"the embeddings have {count} parts for {len(names)} variables: pass `parts`")
        return [variable % count for variable in range(len(names))]
    if hasattr(parts, "keys"):  # a dict or a Series
        named = dict(cast(Mapping[str, int], parts))
        if missing := [name for name in names if name not in named]:
            raise ValueError(f"`parts` lacks {len(missing)} variables, such as {missing[:5]}")
        parts = [named[name] for name in names]
    numbers = np.asarray(parts).ravel()
    if len(numbers) != len(names) or not np.isin(numbers, np.arange(count)).all():
        raise ValueError(f"`parts` must give each of {len(names)} variables a part from 0 to {count - 1}")
    return numbers.astype(int).tolist()


def _parts_of_regions(circuit: DenseCircuit, of_variables: list[int]) -> list[int]:
    """The part whose cluster picks each region's unit: that of its first variable, or of its sibling's."""
    owners: list[int] = []
    for kind, below in circuit.regions:
        owners.append(of_variables[below] if kind == "input" else owners[below[0][0]])
    of_first_variables = owners.copy()
    for region, (kind, below) in reversed(list(enumerate(circuit.regions))):
        if kind not in ("hadamard", "product"):
            continue
        for left, right in below:  # They are multiplied unit by unit.
            shared = owners[region] if kind == "product" else of_first_variables[left]
            owners[left] = owners[right] = shared
    return owners
