"""A `DenseCircuit` as integer arrays, which say where its kernels read and write.

The kernels work in one table, which has a column for each row of the batch. A region has lines of it for
the terms that its weights mix, for its units' outputs, and for the flows of both.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from neurosym.circuit.circuit import first_leaves
from neurosym.circuit.dense import DenseCircuit, Step

NONE = -1
_MOST_WEIGHTS = 2**31 - 1  # of one region, since offsets within it have 32 bits


class Record(NamedTuple):
    """A region. The fields from `terms` to `sent` are first lines."""

    weights: int  # the place of the first one
    units: int  # 0 for a product, whose outputs are its terms
    width: int
    terms: int
    outputs: int
    shift: int  # what the log-outputs are relative to, and in the next line the lowest of them
    flows: int  # of the outputs
    sent: int  # the flows of the terms
    first_sum: int  # Each sum makes a stretch of the terms.
    end_sum: int
    flow_sum: int  # `NONE` if the flows are just what one parent sent
    variable: int


class Source(NamedTuple):
    """Line `i` of a sum takes `line + i * step`, and the line `shift` unless that is `NONE`."""

    line: int
    step: int
    shift: int = NONE


class Sum(NamedTuple):
    target: int
    length: int
    first_source: int
    end_source: int


class DenseProgram:
    """The first lines hold the evidence if it `looks_up`, and else the leaves and later their flows.

    One block of threads walks a chain of regions. The chains of one stage need only earlier stages, so a
    tree takes a few launches however deep it is.
    """

    def __init__(self, circuit: DenseCircuit, looks_up: bool) -> None:
        self.looks_up, self._units = looks_up, circuit.units
        self.prepared: dict[Hashable, Any] = {}
        self.num_lines = circuit.num_variables if looks_up else circuit.one
        self._sums, self._sources = list[Sum](), list[Source]()
        self._records = dict[int, Record]()
        self._children = dict[int, list[int]]()
        self._uses: list[list[Source]] = [[] for _ in circuit.regions]  # where each region's flows come from
        self._leaf_uses: list[list[Source]] = [[] for _ in circuit.cardinalities]
        self._add_regions(circuit)
        self.root = self._records[len(circuit.regions) - 1]

        looked_up = [region for region in self._records if region not in self._children]
        for region in self._children:
            self._add_flows(region)
        first = len(self._sums)
        for region in looked_up:
            self._add_flows(region)
        if not looks_up:
            places = zip(first_leaves(circuit.cardinalities), circuit.cardinalities, strict=True)
            for (leaf, states), uses in zip(places, self._leaf_uses, strict=True):
                self._add_sum(int(leaf), int(states), uses)
        #: The sums that end the way down: the flows of the leaves, or of the regions that are looked up.
        self.last_sums = range(first, len(self._sums))

        stages = _stages(self._children)
        chains = [chain for stage in stages for chain in stage]
        records = [self._records[region] for chain in (*chains, looked_up) for region in chain]
        self.stages = [range(*ends) for ends in pairwise(np.cumsum([0, *map(len, stages)]).tolist())]
        self.chains = np.cumsum([0, *map(len, chains)], dtype=np.int32)  # the first record of each
        self.chained, self.looked_up = range(len(self._children)), range(len(self._children), len(records))
        self.records = np.array(records, np.int64)
        self.sums, self.sources = np.array(self._sums, np.int64), np.array(self._sources, np.int64)
        self.width = max((records[at].width for at in self.chained), default=0)
        self.states = max((records[at].width for at in self.looked_up), default=0)
        #: Whether each node's weights start at a multiple of four, so that four can be loaded at once.
        self.is_aligned = all(step.shape[2] % 4 == 0 for step in circuit.steps)

    def _lines(self, count: int) -> int:
        self.num_lines += count
        return self.num_lines - count

    def _add_sum(self, target: int, length: int, sources: list[Source]) -> None:
        self._sums.append(Sum(target, length, len(self._sources), len(self._sources) + len(sources)))
        self._sources += sources

    def _add_regions(self, circuit: DenseCircuit) -> None:
        """A product that only one region uses, unit by unit, becomes part of that region's terms."""
        inner = [step for step in circuit.steps if step.kind != "input"]
        parents = Counter(child for step in inner for child in step.sources.ravel().tolist())
        paired = {child for step in inner if step.kind == "kronecker" for child in step.sources.flat}
        folded = dict[int, list[int]]()
        for region, step, member in _members(circuit):
            if step.kind == "input":
                self._add_input(region, step, member)
                continue
            parts = [
                [factor for child in part for factor in folded.pop(child, [child])]
                for part in step.sources[member].tolist()
            ]
            if step.kind == "product" and parents[region] == 1 and region not in paired:
                folded[region] = parts[0]
            else:
                self._add_inner(region, step, member, parts)

    def _record(self, step: Step, member: int, has_terms: bool) -> Record:
        _, units, width = step.shape
        if units * width > _MOST_WEIGHTS:
            raise ValueError(f"a region has {units * width:,} weights, and a GPU takes {_MOST_WEIGHTS:,}")
        if step.kind == "product":
            terms = outputs = self._lines(units)
            sent = flows = self._lines(units)
            weights, units, width, shift = 0, 0, units, NONE
        else:
            weights, outputs, flows = step.weights.start + member * units * width, self._lines(units), NONE
            terms, sent, shift = (self._lines(count) if has_terms else NONE for count in (width, width, 2))
        first = len(self._sums)
        return Record(weights, units, width, terms, outputs, shift, flows, sent, first, first, NONE, NONE)

    def _add_input(self, region: int, step: Step, member: int) -> None:
        record, variable = self._record(step, member, not self.looks_up), int(step.variables[member])
        if not self.looks_up:
            self._add_sum(record.terms, record.width, [Source(int(step.sources[member, 0]), 1)])
            self._leaf_uses[variable].append(Source(record.sent, 1))
            self._children[region] = []
        self._records[region] = record._replace(end_sum=len(self._sums), variable=variable)

    def _add_inner(self, region: int, step: Step, member: int, parts: list[list[int]]) -> None:
        record, units, place = self._record(step, member, True), self._units, 0
        for part in parts:
            sources = [Source(self._records[child].outputs, 1, self._records[child].shift) for child in part]
            if step.kind != "kronecker":
                self._add_sum(record.terms + place, units, sources)
                for child in part:
                    self._uses[child].append(Source(record.sent + place, 1))
                place += units
                continue
            left, right = sources
            for unit in range(units):
                stretch = place + unit * units
                self._add_sum(record.terms + stretch, units, [Source(left.line + unit, 0, left.shift), right])
                self._uses[part[0]].append(Source(record.sent + place + unit, units))
                self._uses[part[1]].append(Source(record.sent + stretch, 1))
            place += units**2
        self._children[region] = [child for part in parts for child in part]
        self._records[region] = record._replace(end_sum=len(self._sums))

    def _add_flows(self, region: int) -> None:
        record, uses = self._records[region], self._uses[region]
        if record is self.root:
            record = self.root = record._replace(flows=self._lines(1))
        elif len(uses) == 1 and record.flows == NONE:
            record = record._replace(flows=uses[0].line)
        else:
            flows = self._lines(self._units) if record.flows == NONE else record.flows
            record = record._replace(flows=flows, flow_sum=len(self._sums))
            self._add_sum(flows, self._units, uses)
        self._records[region] = record


def _members(circuit: DenseCircuit) -> Iterator[tuple[int, Step, int]]:
    """Each region, with its step and its place in that, children first."""
    for step in circuit.steps:
        for member in range(step.shape[0]):
            yield step.regions.start + member, step, member


def _longest(stage: int) -> int:
    """A stage lasts as long as its longest chain, and the first ones have the most short chains."""
    return 3 + stage


def _stages(children: dict[int, list[int]]) -> list[list[list[int]]]:
    """Each stage's chains, longest first. A region extends a chain if its other children are done by then."""
    stages, stage_of = list[list[list[int]]](), dict[int, int]()
    ending_in = dict[int, list[int]]()
    for region, own in children.items():
        stage = max((stage_of.get(child, -1) for child in own), default=-1)
        latest = {child for child in own if stage_of.get(child) == stage}
        chain = ending_in.pop(latest.pop(), None) if len(latest) == 1 else None
        if chain is None or len(chain) >= _longest(stage):
            stage, chain = stage + 1, []
            if stage == len(stages):
                stages.append([])
            stages[stage].append(chain)
        chain.append(region)
        stage_of[region], ending_in[region] = stage, chain
    return [sorted(chains, key=len, reverse=True) for chains in stages]


def program_of(circuit: DenseCircuit, looks_up: bool) -> DenseProgram:
    if (DenseProgram, looks_up) not in circuit.prepared:
        circuit.prepared[DenseProgram, looks_up] = DenseProgram(circuit, looks_up)
    return circuit.prepared[DenseProgram, looks_up]
