"""Wide circuits on region graphs. They come with random parameters, to be fitted by `fit_em` or gradients."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from neurosym.circuit.builder import balanced
from neurosym.circuit.dense import DenseCircuit, Kind, Region
from neurosym.pc.model import ProbabilisticCircuit
from neurosym.pc.statistics import Data, chow_liu_tree, mutual_information
from neurosym.pc.trees import States
from neurosym.pc.variables import Domain


class _Regions(list[Region]):
    def add(self, kind: Kind, parts: Any) -> int:
        self.append((kind, parts))
        return len(self) - 1

    def multiply(self, regions: Sequence[int]) -> int:
        return balanced(regions, lambda a, b: self.add("product", [[a, b]]))

    def inputs(self, variables: Sequence[int]) -> int:
        return self.multiply([self.add("input", int(variable)) for variable in variables])

    def model(self, table: Data, units: int) -> ProbabilisticCircuit:
        if self[-1][0] == "product":
            self.add("sum", [[len(self) - 1]])
        states = table.states.copy()
        states[table.continuous] = units
        circuit = DenseCircuit(states, units, self)
        logits, gaussians = 2 * torch.rand(circuit.num_weights), torch.zeros(2, circuit.one)
        start = torch.zeros(circuit.one)
        for variable, column in enumerate(table.values.T):
            known, leaves = column[~np.isnan(column)], torch.from_numpy(circuit.leaf_variables == variable)
            if variable in table.continuous:
                gaussians[0, leaves] = torch.tensor(
                    np.quantile(known, (np.arange(units) + 0.5) / units), dtype=torch.float32
                )
                gaussians[1, leaves] = float(np.log(known.std() / units**0.5 or 1))
            else:
                start[leaves] = (
                    torch.tensor(np.bincount(known.astype(int), minlength=states[variable]) + 1.0)
                    .log()
                    .float()
                )
        for step in circuit.steps:
            block = logits[step.weights].view(step.shape)
            if step.kind == "input":
                block += start[torch.from_numpy(step.sources).long()][:, None]
            elif step.kind in ("sum", "hadamard") and step.shape[1:] == (units, units):
                # Random transitions forget their parent's state within a few levels, and EM then stalls.
                block += float(np.log(units)) * torch.eye(units)
        return ProbabilisticCircuit(
            circuit,
            circuit.groups,
            logits,
            Domain(table.names, None, table.continuous),
            gaussians if table.continuous else None,
        )


def hclt(
    data: Any, latents: int = 16, *, states: States = None, continuous: Sequence[int] = ()
) -> ProbabilisticCircuit:
    """A hidden Chow-Liu tree (Liu and Van den Broeck, 2021): each variable hangs off a hidden one."""
    table, regions, tops = Data(data, states, continuous), _Regions(), dict[int, int]()
    order, children = chow_liu_tree(mutual_information(table.levels()))
    for variable in reversed(order):
        own, below = regions.add("input", variable), [tops[child] for child in children[variable]]
        tops[variable] = (
            regions.add("hadamard", [[own, regions.multiply(below)]])
            if below
            else regions.add("sum", [[own]])
        )
    return regions.model(table, latents)


def rat_spn(
    data: Any,
    units: int = 8,
    *,
    depth: int = 3,
    repetitions: int = 4,
    states: States = None,
    continuous: Sequence[int] = (),
    seed: int = 0,
) -> ProbabilisticCircuit:
    """Random balanced splits of the variables (Peharz et al., 2019), as einsum layers."""
    table, regions, rng = Data(data, states, continuous), _Regions(), np.random.default_rng(seed)

    def halves(variables: Any, level: int) -> list[int]:
        return [
            regions.add("kronecker", [halves(part, level + 1)])
            if level < depth and len(part) > 1
            else regions.inputs(part)
            for part in np.array_split(variables, 2)
        ]

    if len(table.names) == 1:
        regions.inputs([0])
    else:
        regions.add("kronecker", [halves(rng.permutation(len(table.names)), 1) for _ in range(repetitions)])
    return regions.model(table, units)


def poon_domingos(
    data: Any,
    shape: tuple[int, int],
    units: int = 8,
    *,
    patch: int = 7,
    states: States = None,
    continuous: Sequence[int] = (),
) -> ProbabilisticCircuit:
    """Every horizontal and vertical cut of an image, down to squares of `patch` pixels (Poon and Domingos, 2011)."""
    table, regions = Data(data, states, continuous), _Regions()
    if shape[0] * shape[1] != len(table.names) or patch < 1:
        raise ValueError(
            f"an image of shape {shape}, in patches of {patch}, does not fit {len(table.names)} variables"
        )
    pixels = np.arange(len(table.names)).reshape(shape)

    @cache
    def box(top: int, bottom: int, left: int, right: int) -> int:
        cuts = [
            [box(top, at, left, right), box(at, bottom, left, right)]
            for at in range(top + patch, bottom, patch)
        ]
        cuts += [
            [box(top, bottom, left, at), box(top, bottom, at, right)]
            for at in range(left + patch, right, patch)
        ]
        return (
            regions.add("kronecker", cuts)
            if cuts
            else regions.inputs(pixels[top:bottom, left:right].ravel().tolist())
        )

    box(0, shape[0], 0, shape[1])
    return regions.model(table, units)
