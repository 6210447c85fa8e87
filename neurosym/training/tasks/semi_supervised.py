"""Few labels, and a rule on the unlabelled images (after Xu et al., 2018)."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from neurosym.logic.builders.counting import exactly
from neurosym.training.backbones import mlp
from neurosym.training.config import Config, ModelConfig
from neurosym.training.convolutions import FromBytes, Reader
from neurosym.training.distortion import Changes
from neurosym.training.images import SIDE, VALIDATION_IMAGES, load_images
from neurosym.training.run import RuleTask
from neurosym.training.task import Layout, Problem, Split

_EPOCH = 12_500  # labelled images, by repetition. Four unlabelled ones for each make 50,000.
_CHANGES = {
    "mnist": Changes(affine=0.2, bend=0.17, hole=0.2, stroke=0.35),
    "fashion-mnist": Changes(affine=0.06, bend=0.04, hole=0.5, light=0.2, mirror=True),
}


@dataclass
class ImageData:
    """50,000 training images, of which the seed picks the labelled ones, and 10,000 for validation.

    Args:
        name: The dataset.
        labels: How many are labelled, equally for each class; `null` for all.
    """

    name: Literal["mnist", "fashion-mnist"] = "mnist"
    labels: int | None = 100


class SemiSupervised(RuleTask):
    """Classify images from few labels, under the rule that two views of an image have the same one label."""

    sections: ClassVar = {"data": ImageData, **RuleTask.sections}
    defaults: ClassVar = {
        "method": "semantic_loss",
        "model.channels": [16, 32, 64],
        "model.hidden": [128],
        "loss.views": 2,
        "trainer.epochs": 10,
        "trainer.batch_size": 16,
        "trainer.lr": 0.01,
        "trainer.weight_decay": 0.1,
    }
    # A way of writing that no label shows may start in the wrong class, and takes long to leave it.
    method_defaults: ClassVar = {"semantic_loss": {"trainer.epochs": 25}}
    objective = "accuracy"

    def load(self, config: Config) -> Problem:
        (images, classes), (test_images, test_classes) = (
            load_images(config.data.name, train) for train in (True, False)
        )
        size, labels = len(images) - VALIDATION_IMAGES, config.data.labels
        whole, chosen = Split(images, torch.eye(10)[classes]), torch.arange(size)
        if labels is not None:
            if labels % 10 or not 0 < labels <= 40_000:
                raise ValueError(f"data.labels must be a multiple of 10 up to 40,000, or null; got {labels}")
            order = torch.randperm(size)
            chosen = torch.cat([order[classes[order] == digit][: labels // 10] for digit in range(10)])
        return Problem(
            Layout([SIDE, SIDE]),
            exactly(1, list("0123456789")),
            whole.take(chosen),
            whole.take(range(size, len(images))),
            Split(test_images, torch.eye(10)[test_classes]),
            epoch_rows=[*range(len(chosen))] * max(_EPOCH // len(chosen), 1),
            unlabelled=images[:size],
            changes=_CHANGES[config.data.name],
        )

    def network(self, config: ModelConfig, shape: list[int], width: int) -> nn.Module:
        if config.channels:
            return Reader(config, width)
        return nn.Sequential(FromBytes(), *mlp(config, math.prod(shape), width, batch_norm=True))

    def metrics(
        self, split: Split, outputs: list[str], states: Tensor, probabilities: Tensor, consistent: Tensor
    ) -> dict[str, float]:
        return {"accuracy": (probabilities.argmax(1) == split.y.argmax(1)).double().mean().item()}


TASK = SemiSupervised()
