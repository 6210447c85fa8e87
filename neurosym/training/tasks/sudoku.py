"""Visual sudoku: 4 by 4 puzzles whose given digits are MNIST images."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from neurosym.distributions.constrained import ConstrainedBernoulli
from neurosym.logic.constraint import Constraint
from neurosym.training.config import Config, ModelConfig
from neurosym.training.convolutions import EachImage, Reader
from neurosym.training.distortion import Changes
from neurosym.training.images import SIDE, VALIDATION_IMAGES, load_images
from neurosym.training.run import RuleTask
from neurosym.training.task import Layout, Problem, Split

RULES = """
output cell[0..3, 0..3]: 1..4
forall r in 0..3: all_different(cell[r, c] for c in 0..3)
forall c in 0..3: all_different(cell[r, c] for r in 0..3)
forall r, c in {0, 2}: all_different(cell[r, c], cell[r, c + 1], cell[r + 1, c], cell[r + 1, c + 1])
"""
_DIGITS, _CELLS = 4, 16
_FEWEST_GIVENS = 4  # No puzzle with fewer has one solution.
_SCORED_PUZZLES = 1_000
_EPOCH = 100  # solved puzzles, by repetition
_CHANGES = Changes(affine=0.15, bend=0.15)


@dataclass
class SudokuData:
    """Puzzles with one solution. Training, validation and test puzzles share no image.

    Args:
        givens: Cells that show a digit. The others are black.
        solved: Training puzzles that come with their solution. The seed picks them.
        unlabelled: Those that come without.
    """

    givens: int = 8
    solved: int = 2
    unlabelled: int = 3_000

    def __post_init__(self) -> None:
        if not _FEWEST_GIVENS <= self.givens <= _CELLS:
            raise ValueError(f"data.givens must be from {_FEWEST_GIVENS} to {_CELLS}, got {self.givens}")
        if self.solved < 1:
            raise ValueError("data.solved must be positive, as the rules cannot tell which digit is which")


class Givens(EachImage):
    """A black cell says nothing: its digits are equally likely, and the rules fill it in."""

    def forward(self, rows: Tensor) -> Tensor:
        is_given = rows.flatten(2).amax(2, keepdim=True) > 0
        return (super().forward(rows).unflatten(1, (_CELLS, -1)) * is_given).flatten(1)


class Sudoku(RuleTask):
    """Solve a puzzle from the images of its cells, having seen few solutions."""

    sections: ClassVar = {"data": SudokuData, **RuleTask.sections}
    defaults: ClassVar = {
        "method": "semantic_loss",
        "model.channels": [16, 32, 64],
        "model.hidden": [128],
        "model.init_bias": False,
        "loss.decode": True,
        "trainer.epochs": 12,
        "trainer.batch_size": 2,
        "trainer.lr": 0.01,
        "trainer.weight_decay": 0.1,
    }
    method_defaults: ClassVar = {
        # A board is already likely once a few givens are read rightly, so its likelihood soon stops teaching
        # the others. Regularisation keeps it from that, and the entropy lets unlabelled puzzles teach too.
        "spl": {"model.dropout": 0.5, "loss.entropy": 0.3, "trainer.lr": 0.002, "trainer.weight_decay": 3.0}
    }

    def load(self, config: Config) -> Problem:
        data, rules = config.data, Constraint.parse(RULES)
        logits = torch.zeros(rules.width)
        boards = ConstrainedBernoulli(rules, logits).topk(rules.model_count())[0]
        images, classes = load_images("mnist")
        first, last = slice(-VALIDATION_IMAGES), slice(-VALIDATION_IMAGES, None)

        def puzzles(pictures: Tensor, digits: Tensor, count: int, seed: int) -> Split:
            return _puzzles(boards, pictures, digits, count, data.givens, torch.Generator().manual_seed(seed))

        valid = puzzles(images[last], classes[last], _SCORED_PUZZLES, 0)
        test = puzzles(*load_images("mnist", train=False), _SCORED_PUZZLES, 1)
        whole = puzzles(images[first], classes[first], data.solved + data.unlabelled, 2 + config.seed)
        return Problem(
            Layout([_CELLS, SIDE, SIDE]),
            rules,
            whole.take(range(data.solved)),
            valid,
            test,
            epoch_rows=[*range(data.solved)] * max(_EPOCH // data.solved, 1),
            unlabelled=whole.x[data.solved :],
            changes=_CHANGES,
            images_per_row=_CELLS,
        )

    def network(self, config: ModelConfig, shape: list[int], width: int) -> nn.Module:
        if width != _CELLS * _DIGITS:
            raise ValueError("the sudoku network needs model.q=independent and one component")
        return Givens(Reader(config, _DIGITS))

    def metrics(
        self, split: Split, outputs: list[str], states: Tensor, probabilities: Tensor, consistent: Tensor
    ) -> dict[str, float]:
        assert split.extra is not None
        return {"givens_accuracy": (states == split.y)[split.extra].double().mean().item()}


def _puzzles(
    boards: Tensor, images: Tensor, classes: Tensor, count: int, givens: int, generator: torch.Generator
) -> Split:
    """`boards` has every solution, as positions of digits. `extra` says which cells are given."""
    y = boards[torch.randint(len(boards), (count,), generator=generator)]
    is_given, waiting = torch.zeros(count, _CELLS, dtype=torch.bool), torch.arange(count)
    while len(waiting):
        is_given[waiting] = torch.rand(len(waiting), _CELLS, generator=generator).argsort(1) < givens
        fitting = ((y[waiting, None] == boards) | ~is_given[waiting, None]).all(2)
        waiting = waiting[fitting.sum(1) > 1]
    x = images.new_zeros(count, _CELLS, SIDE, SIDE)
    for position in range(_DIGITS):
        own, cells = images[classes == position + 1], is_given & (y == position)
        x[cells] = own[torch.randint(len(own), (int(cells.sum()),), generator=generator)]
    return Split(x, y.float(), is_given)


TASK = Sudoku()
