"""Shortest paths on grids with missing edges (Xu et al., 2018)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, shortest_path
from torch import Tensor

from neurosym.errors import FormatError
from neurosym.files import PathLike
from neurosym.formats.delimited import read_rows
from neurosym.logic.builders.paths import grid_edges, grid_path
from neurosym.training.config import Config
from neurosym.training.datasets import fetch
from neurosym.training.run import RuleTask
from neurosym.training.task import Problem, Split, flat_split, numeric_layout

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PAIRS_PER_GRID = 5
_UNLABELLED_PER_EXAMPLE, _MOST_UNLABELLED = 14, 42_000
#: Removed edges, the two endpoints, and the edges of the path.
Example = tuple[list[int], list[int], list[int]]
_FOR_THE_PLAIN_NETWORK = {"model.hidden": [128, 128, 128], "trainer.epochs": 150, "trainer.weight_decay": 0.3}


@dataclass
class GridData:
    """Split 60/20/20 into training, validation and test rows.

    Args:
        rows: Rows of nodes.
        cols: Columns of nodes.
        examples: How many to generate, each with a third of the edges removed.
        file: Read examples instead: a path, or `paper` for the published 4 by 4 set.
        evidence: Whether the rule also forbids the missing edges. By default it does, except with a file.
        unlabelled: Grids to generate without a path. By default 14 for each example, up to 42,000;
            with a file, none.
    """

    rows: int = 4
    cols: int = 4
    examples: int = 3000
    file: str | None = None
    evidence: bool | None = None
    unlabelled: int | None = None


class Grid(RuleTask):
    """Predict a shortest path from the edges that are present and the two endpoints."""

    sections: ClassVar = {"data": GridData, **RuleTask.sections}
    defaults: ClassVar = {
        "model.hidden": [128, 128],
        "model.dropout": 0.1,
        "trainer.epochs": 60,
        "trainer.batch_size": 64,
        "trainer.lr": 0.01,
        "trainer.weight_decay": 0.1,
    }
    method_defaults: ClassVar = {
        "independent": _FOR_THE_PLAIN_NETWORK,
        "decoded": _FOR_THE_PLAIN_NETWORK,
        "semantic_loss": {
            "model.hidden": [128, 128, 128],
            "model.dropout": 0.0,
            "loss.unlabelled_ratio": 6,
            "trainer.epochs": 100,
            "trainer.batch_size": 40,
        },
    }

    def load(self, config: Config) -> Problem:
        data = config.data
        constraint = grid_path(data.rows, data.cols)
        edges, nodes = len(constraint.outputs), len(constraint.inputs)
        if data.file is None:
            examples = generate(data.rows, data.cols, data.examples)
        else:
            examples = read_examples(
                fetch("grid", "test.data") if data.file == "paper" else data.file, edges, nodes
            )
        x, y = np.zeros((len(examples), edges + nodes)), np.zeros((len(examples), edges))
        x[:, :edges] = 1
        for row, (removed, ends, path) in enumerate(examples):
            x[row, removed], x[row, [edges + end for end in ends]], y[row, path] = 0, 1, 1
        is_generated = data.file is None
        evidence = is_generated if data.evidence is None else data.evidence
        layout = numeric_layout(
            constraint.names,
            given=list(range(edges, edges + nodes)),
            allowed=list(range(edges * evidence)),
        )
        train, valid, test = flat_split(x, y).cut(0.6, 0.8)
        usual = min(_UNLABELLED_PER_EXAMPLE * len(x), _MOST_UNLABELLED) if is_generated else 0
        count = usual if data.unlabelled is None else data.unlabelled
        unlabelled = _other_than(unsolved(data.rows, data.cols, count), valid.join(test).x[:].numpy())
        return Problem(layout, constraint, train, valid, test, unlabelled=torch.from_numpy(unlabelled))

    def metrics(
        self, split: Split, outputs: list[str], states: Tensor, probabilities: Tensor, consistent: Tensor
    ) -> dict[str, float]:
        open_edges = (states <= split.x[:, : len(outputs)]).all(1)
        return {
            "optimal": (consistent & open_edges & (states.sum(1) == split.y.sum(1))).double().mean().item()
        }

    def draw(self, axes: "Axes", config: Config, x: Tensor, state: Tensor) -> None:
        cols, edges = config.data.cols, np.array(grid_edges(config.data.rows, config.data.cols))
        for edge, present, on in zip(edges, x.tolist(), state.tolist(), strict=False):
            if present or on:
                color = "0.8" if not on else "C0" if present else "C3"
                axes.plot(edge % cols, -(edge // cols), color=color, linewidth=4 if on else 1.5)
        ends = np.flatnonzero(x[len(edges) :])
        axes.plot(ends % cols, -(ends // cols), "ko")


def generate(rows: int, cols: int, count: int) -> list[Example]:
    rng, edges, nodes = np.random.default_rng(0), np.array(grid_edges(rows, cols)), rows * cols
    numbers = {frozenset(edge): number for number, edge in enumerate(edges.tolist())}
    examples: list[Example] = []
    while len(examples) < count:
        removed = rng.choice(len(edges), len(edges) // 3, replace=False)
        kept = np.delete(edges, removed, 0)
        graph = csr_array((np.ones(len(kept)), kept.T.astype(np.int32)), (nodes, nodes))
        before = shortest_path(graph, directed=False, return_predecessors=True)[1]
        for source, target in rng.permutation(np.argwhere(np.triu(before >= 0, 1)))[
            :_PAIRS_PER_GRID
        ].tolist():
            path, node = [], target
            while node != source:
                path.append(numbers[frozenset((node, node := int(before[source, node])))])
            examples.append((removed.tolist(), [source, target], path))
    return examples[:count]


def unsolved(rows: int, cols: int, count: int) -> NDArray[np.float32]:
    """The features of grids like those of `generate`: the present edges, and two endpoints that they join."""
    rng, edges, nodes = np.random.default_rng(1), np.array(grid_edges(rows, cols)), rows * cols
    present = rng.permuted(np.tile(np.arange(len(edges)) >= len(edges) // 3, (count, 1)), axis=1)
    grids, kept = np.nonzero(present)
    links = (edges[kept] + nodes * grids[:, None]).T.astype(np.int32)  # All grids are parts of one graph.
    graph = csr_array((np.ones(len(kept)), links), (count * nodes, count * nodes))
    regions = connected_components(graph, directed=False)[1].reshape(count, nodes)
    ends, waiting = np.zeros((count, nodes), bool), np.arange(count)
    while len(waiting):
        source, target = rng.integers(nodes, size=(2, len(waiting)))
        joined = (source != target) & (regions[waiting, source] == regions[waiting, target])
        ends[waiting[joined], source[joined]] = ends[waiting[joined], target[joined]] = True
        waiting = waiting[~joined]
    return np.hstack([present, ends], dtype=np.float32)


def _other_than(rows: NDArray[np.float32], held_out: NDArray[np.float32]) -> NDArray[np.float32]:
    """Small grids repeat, and training must not see those that it is scored on."""
    taken = {row.tobytes() for row in held_out}
    return rows[np.array([row.tobytes() not in taken for row in rows], bool)]


def read_examples(path: PathLike, edges: int, nodes: int) -> list[Example]:
    """Lines of `removed edges,endpoints,path[,other paths]`, with numbers joined by `-`."""

    def numbers(field: str, limit: int) -> list[int]:
        values = [int(word) for word in field.split("-")] if field.strip() else []
        if max(values, default=0) >= limit:
            raise ValueError(f"{max(values)} is outside a grid of {nodes} nodes and {edges} edges")
        return values

    def example(cells: list[str]) -> Example:
        removed, ends, first, *_ = cells
        gone, endpoints, used = numbers(removed, edges), numbers(ends, nodes), numbers(first, edges)
        if len(endpoints) != 2 or endpoints[0] == endpoints[1]:
            raise ValueError(f"{ends!r} is not two different nodes")
        if closed := set(gone) & set(used):
            raise ValueError(f"the path takes the removed edge {min(closed)}")
        return gone, endpoints, used

    examples = []
    for line, cells in read_rows(path):
        try:
            examples.append(example(cells))
        except ValueError as error:
            raise FormatError.at(path, line, f"expected 'removed edges,endpoints,path' ({error})") from None
    if not examples:
        raise FormatError(f"{path}: no examples found")
    return examples


TASK = Grid()
