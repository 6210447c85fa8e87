"""Cheapest paths across pictured terrain, after the Warcraft task (Vlastelica et al., 2020)."""

from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor, nn

from neurosym.errors import FormatError
from neurosym.formats.binary_tables import read_array
from neurosym.logic.builders.paths import cell_path
from neurosym.training.config import Config, ModelConfig
from neurosym.training.run import RuleTask
from neurosym.training.task import Layout, Problem, Split

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TILE = 8  # pixels on a cell's side
COSTS = np.array([0.8, 1.2, 5.3, 7.7, 9.2])
_COLORS = np.array([[150, 120, 70], [90, 140, 60], [50, 105, 55], [50, 90, 150], [120, 115, 110]])
_TEXTURES = 8  # for each kind of terrain
_DILATIONS = (1, 2, 4)  # Three convolutions then reach seven cells each way.


@dataclass
class TerrainData:
    """Generated maps, split 80/10/10, or the published ones.

    Args:
        size: Cells on a side of a generated map.
        maps: How many to generate.
        unlabelled: Further maps to generate without a path.
        folder: A folder with `{train,val,test}_{maps,shortest_paths,vertex_weights}.npy`.
    """

    size: int = 12
    maps: int = 10_000
    unlabelled: int = 0
    folder: str | None = None


class CellNetwork(nn.Module):
    """From images `(rows, height, width, 3)` with values 0 to 255, to some values for each cell.

    Without `context`, a cell sees only its own pixels. That suits the SPL: with more, it learns how the
    labels break ties between equally cheap paths, at the expense of the costs. The other methods have to
    find the path themselves, through convolutions of those widths.
    """

    def __init__(self, hidden: list[int], context: list[int], channels: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, width in zip([3, *hidden], hidden, strict=False):
            convolution = nn.Conv2d(before, width, 1) if layers else nn.Conv2d(before, width, TILE, TILE)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        for (before, width), step in zip(pairwise([hidden[-1], *context]), cycle(_DILATIONS)):
            convolution = nn.Conv2d(before, width, 3, padding=step, dilation=step, bias=False)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d([*hidden, *context][-1], channels, 1), nn.Flatten())

    def forward(self, images: Tensor) -> Tensor:
        # Path likelihoods are sharp, so the logits have to grow large quickly.
        return 10 * self.layers(images.permute(0, 3, 1, 2).to(torch.get_default_dtype()) / 128 - 1)


class Terrain(RuleTask):
    """Predict the cells of the cheapest corner-to-corner path from an image of the map."""

    sections: ClassVar = {"data": TerrainData, **RuleTask.sections}
    defaults: ClassVar = {
        "model.hidden": [64, 32],
        "model.init_bias": False,
        "trainer.epochs": 8,
        "trainer.batch_size": 32,
        "trainer.lr": 0.03,
        "trainer.weight_decay": 0.0,
        "loss.semantic": 0.1,
    }
    method_defaults: ClassVar = {
        method: {"model.channels": [32] * 6, "trainer.lr": 0.01}
        for method in ("independent", "decoded", "semantic_loss")
    }

    def load(self, config: Config) -> Problem:
        data = config.data
        if data.folder and data.unlabelled:
            raise ValueError(
                "data.unlabelled is for generated maps; loss.labelled hides the paths of some others"
            )
        unlabelled = None
        if data.folder is None:
            splits = _split(*generate(data.size, data.maps)).cut(0.8, 0.9)
            if data.unlabelled:
                unlabelled = torch.from_numpy(generate(data.size, data.unlabelled, seed=1)[0])
        else:
            splits = [_read(Path(data.folder), name) for name in ("train", "val", "test")]
        shape = list(splits[0].x.shape[1:])
        return Problem(
            Layout(shape), cell_path(shape[0] // TILE, shape[1] // TILE), *splits, unlabelled=unlabelled
        )

    def network(self, config: ModelConfig, shape: list[int], width: int) -> nn.Module:
        channels, rest = divmod(width, shape[0] * shape[1] // TILE**2)
        if rest or not config.hidden:
            raise ValueError(
                "the terrain network needs a hidden layer, model.q=independent and one component"
            )
        return CellNetwork(config.hidden, config.channels, channels)

    def metrics(
        self, split: Split, outputs: list[str], states: Tensor, probabilities: Tensor, consistent: Tensor
    ) -> dict[str, float]:
        assert split.extra is not None
        excess = ((states - split.y).double() * split.extra).sum(1)
        return {"optimal": (consistent & (excess < 1e-4)).double().mean().item()}

    def draw(self, axes: "Axes", config: Config, x: Tensor, state: Tensor) -> None:
        axes.imshow(x.numpy().astype(np.uint8))
        rows, cols = (np.argwhere(state.view(len(x) // TILE, -1).numpy()).T + 0.5) * TILE - 0.5
        axes.plot(cols, rows, "o", color="white", markeredgecolor="black", markersize=4.5)


def generate(size: int, count: int, seed: int = 0) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Images, paths and costs. A cell shows one of its terrain's textures, under noise and varied light."""
    rng = np.random.default_rng(0)
    textures = _COLORS[:, None, None, None] + 40 * gaussian_filter(
        rng.normal(size=(len(COSTS), _TEXTURES, TILE, TILE, 1)), 0.6, axes=(2, 3)
    )
    if seed:  # Other maps have the same textures.
        rng = np.random.default_rng(seed)
    fields = gaussian_filter(rng.normal(size=(count, len(COSTS), size, size)), 1.2, axes=(2, 3))
    kinds = fields.argmax(1)
    images = np.empty((count, size * TILE, size * TILE, 3), np.uint8)
    for image, cells in zip(images, kinds, strict=True):
        tiles = textures[cells, rng.integers(_TEXTURES, size=cells.shape)].swapaxes(1, 2).reshape(image.shape)
        image[:] = (tiles * rng.uniform(0.8, 1.2) + rng.integers(-16, 17, image.shape, np.int8)).clip(0, 255)
    return images, cheapest_paths(COSTS[kinds]), COSTS[kinds]


def cheapest_paths(costs: NDArray[Any]) -> NDArray[Any]:
    """For costs `(maps, size, size)`, the cells of a cheapest path of king's moves between the corners."""
    cells = np.indices(costs.shape[1:]).reshape(2, -1).T
    graph = csr_array(np.abs(cells[:, None] - cells).max(-1) == 1, dtype=float)
    paths = np.zeros((len(costs), len(cells)), np.uint8)
    for path, flat in zip(paths, costs.reshape(paths.shape), strict=True):
        graph.data = flat[graph.indices]
        before, cell = dijkstra(graph, indices=0, return_predecessors=True)[1], len(cells) - 1
        while cell >= 0:
            path[cell], cell = 1, before[cell]
    return paths.reshape(costs.shape)


def _split(images: NDArray[Any], paths: NDArray[Any], costs: NDArray[Any]) -> Split:
    return Split(
        torch.from_numpy(images),
        torch.from_numpy(paths).flatten(1).float(),
        torch.from_numpy(costs).flatten(1).double(),
    )


def _read(folder: Path, name: str) -> Split:
    def load(kind: str) -> NDArray[Any]:
        pieces = sorted(folder.glob(f"{name}_{kind}_part*.npy"), key=lambda path: (len(path.name), path.name))
        return np.concatenate([read_array(path) for path in pieces or [folder / f"{name}_{kind}.npy"]])

    images, paths, costs = map(load, ("maps", "shortest_paths", "vertex_weights"))
    if (
        paths.ndim != 3
        or paths.shape != costs.shape
        or images.shape != (len(paths), *(TILE * n for n in paths.shape[1:]), 3)
    ):
        raise FormatError(
            f"{folder}: the {name} maps {images.shape}, paths {paths.shape} and weights {costs.shape} "
            f"do not describe the same cells of {TILE} by {TILE} pixels"
        )
    return _split(images, paths, costs)


TASK = Terrain()
