"""Multi-digit addition: reading MNIST digits from the sums of numbers alone (Manhaeve et al., 2018)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from neurosym.logic.constraint import Constraint
from neurosym.training.config import Config, ModelConfig
from neurosym.training.convolutions import EachImage, Reader
from neurosym.training.distortion import Changes
from neurosym.training.images import SIDE, VALIDATION_IMAGES, load_images
from neurosym.training.module import RuleModule
from neurosym.training.run import RuleTask
from neurosym.training.tabular.problems import TableTrainer
from neurosym.training.task import Layout, Problem, Split

DIGITS = "output a[1..{n}], b[1..{n}]: 0..9"  # from the left
SUM = """
input s[0..{n}]: 0..9
hidden carry[0..{n}]: 0..1
carry[{n}] = 0 and carry[0] = s[0]
forall i in 1..{n}: a[i] + b[i] + carry[i] = s[i] + 10 * carry[i - 1]
"""
_IMAGES_IN_A_STEP = 128
#: Twice the epochs read a few more digits, in twice the time. That was only validated on short numbers.
_EPOCHS, _EPOCHS_IF_SHORT, _SHORT = 15, 30, 4
_IMAGES_TO_JUDGE_BY = 1_000
_EPOCHS_TO_SETTLE = 2
_STUCK = 0.5  # nats for each place. Half of them right is ln 2, and a network that reads well is under 0.1.
_CHANGES = Changes(affine=0.09, bend=0.09)


@dataclass
class AdditionData:
    """MNIST's images, each used once, as pairs of numbers. A sixth of the training pairs is for validation.

    Args:
        digits: Of each number.
    """

    digits: int = 4

    def __post_init__(self) -> None:
        if not 0 < 2 * self.digits <= VALIDATION_IMAGES:
            raise ValueError(f"data.digits must be from 1 to {VALIDATION_IMAGES // 2}, got {self.digits}")


@dataclass
class AdditionTrainer(TableTrainer):
    """AdamW with a one-cycle schedule.

    Args:
        epochs: Passes over the sums. By default 30 for numbers of up to 4 digits, and otherwise 15.
        batch_size: Sums in each step. By default, as many as have 128 images, or one.
        refit: Train on the validation sums too, as the published protocol does.
    """


class Digits(EachImage):
    """Its outputs may stand for the digits from 0 on, or from 5 on."""

    order: Tensor

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self.register_buffer("order", torch.arange(10))

    def forward(self, rows: Tensor) -> Tensor:
        return super().forward(rows).unflatten(1, (-1, 10)).index_select(2, self.order).flatten(1)

    def turn(self) -> None:
        self.order.copy_(self.order.roll(5))

    def smooth(self) -> None:
        """Keep only the slowest wave of the logits round the circle of digits, which has one peak."""
        last, angles = self.reader.head[-1], torch.arange(10, device=self.order.device) * (math.tau / 10)
        projection = (angles[:, None] - angles).cos() / 5
        for values in last.parameters():
            values.copy_(projection @ values)


class BetterReading(pl.Callback):
    """Before each epoch, leads a network out of the readings that fit long sums halfway.

    Reading each digit `d` as `d + 5`, modulo 10, gets all but the carries right. Reading it as `d - k` or
    `d + k` by chance gets half of the places right. No gradient leads out of either. Only the training sums
    are used to tell.
    """

    def __init__(self, train: Split) -> None:
        self._sums = train.take(range(min(math.ceil(_IMAGES_TO_JUDGE_BY / train.y.shape[1]), len(train.y))))

    @torch.no_grad()
    def on_train_epoch_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        assert isinstance(module, RuleModule)
        sums = module.transfer_batch_to_device(self._sums, module.device, 0)
        can_start_over = _EPOCHS_TO_SETTLE <= module.current_epoch <= module.config.trainer.epochs // 2
        for network in (member for member in module.members if isinstance(member, Digits)):
            loss = _turn_if_better(network, module, sums)
            if loss > _STUCK and can_start_over:
                network.smooth()
                _turn_if_better(network, module, sums)


def _turn_if_better(network: Digits, module: RuleModule, sums: Split) -> float:
    """Returns the loss for each place of the sums."""
    assert module.rule_loss is not None
    logits = network.eval()(sums.x).float()
    network.train()
    turned = logits.unflatten(1, (-1, 10)).roll(5, 2).flatten(1)
    loss, if_turned = (module.rule_loss(each, sums).item() for each in (logits, turned))
    if if_turned < loss:
        network.turn()
    return min(loss, if_turned) / (sums.y.shape[1] // 2)


class Addition(RuleTask):
    """Read the digits of two numbers, having learnt from nothing but their sums."""

    sections: ClassVar = {"data": AdditionData, **RuleTask.sections, "trainer": AdditionTrainer}
    defaults: ClassVar = {
        "method": "semantic_loss",
        "model.channels": [32, 48, 96],
        "model.hidden": [128],
        "model.init_bias": False,
        "loss.ramp": 0.0,
        "trainer.lr": 0.01,
        "trainer.weight_decay": 0.1,
        "trainer.refit": True,
    }
    methods: ClassVar = ("semantic_loss",)
    objective = "sum_accuracy"

    def load(self, config: Config) -> Problem:
        if config.loss.views != 1:
            raise ValueError("the addition task has one view of each sum")
        digits = config.data.digits
        whole, test = (_pairs(*load_images("mnist", train), digits) for train in (True, False))
        rows, held_out = torch.arange(len(whole.y)), VALIDATION_IMAGES // (2 * digits)
        return Problem(
            Layout([2 * digits, SIDE, SIDE]),
            Constraint.parse(DIGITS.format(n=digits)),
            whole.take(rows[:-held_out]),
            whole.take(rows[-held_out:]),
            test,
            clues=Constraint.parse((DIGITS + SUM).format(n=digits)),
            changes=_CHANGES,
            images_per_row=2 * digits,
        )

    def settled(self, config: Config, problem: Problem) -> Config:
        assert isinstance(config.trainer, AdditionTrainer)
        sums = max(_IMAGES_IN_A_STEP // problem.images_per_row, 1)
        epochs = _EPOCHS_IF_SHORT if config.data.digits <= _SHORT else _EPOCHS
        return replace(config, trainer=config.trainer.filled(batch_size=sums, epochs=epochs))

    def network(self, config: ModelConfig, shape: list[int], width: int) -> nn.Module:
        return Digits(Reader(config, width // shape[0], shifts=True))

    def callbacks(self, train: Split) -> list[pl.Callback]:
        return [BetterReading(train)]

    def metrics(
        self, split: Split, outputs: list[str], states: Tensor, probabilities: Tensor, consistent: Tensor
    ) -> dict[str, float]:
        assert split.extra is not None
        sums, digits = split.extra.tensor_split([-len(outputs)], 1)
        return {
            "sum_accuracy": (add(states) == sums).all(1).double().mean().item(),
            "digit_accuracy": (states == digits).double().mean().item(),
        }


def add(digits: Tensor) -> Tensor:
    """From two numbers side by side, `(rows, 2 * n)`, to the digits of their sum, `(rows, n + 1)`."""
    sums = nn.functional.pad(torch.add(*digits.chunk(2, 1)), [1, 0])
    for place in range(sums.shape[1] - 1, 0, -1):
        sums[:, place - 1] += sums[:, place] // 10
    return sums % 10


def _pairs(images: Tensor, classes: Tensor, digits: int) -> Split:
    """No label is known. `extra` has the sum, and then the true digits, which only the scores read."""
    used = len(images) - len(images) % (2 * digits)
    true = classes[:used].view(-1, 2 * digits).float()
    x = images[:used].view(-1, 2 * digits, SIDE, SIDE)
    return Split(x, torch.full_like(true, math.nan), torch.cat([add(true), true], 1))


TASK = Addition()
