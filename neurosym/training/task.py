"""What a task provides: its data, its rules, its network and its own metrics."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from neurosym.formats.numerals import Mark
from neurosym.logic.constraint import Constraint
from neurosym.logic.rules import Rules
from neurosym.training.backbones import mlp
from neurosym.training.config import Config, LossConfig, Method, ModelConfig, TrainerConfig
from neurosym.training.distortion import Changes
from neurosym.training.features import Features, select, stack
from neurosym.training.schema import Feature, Schema, stored_feature
from neurosym.training.tabular.forms import LabelForm, stored_form

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pytorch_lightning import Callback

    from neurosym.training.words.pretrained import PretrainedEncoder


class Split(NamedTuple):
    """Features; labels `(rows, outputs)` with NaN for unknown; and what the task's own metrics need."""

    x: Features
    y: Tensor
    extra: Tensor | None = None

    def take(self, numbers: ArrayLike) -> "Split":
        rows = torch.as_tensor(numbers, dtype=torch.long)
        return Split(select(self.x, rows), self.y[rows], None if self.extra is None else self.extra[rows])

    def join(self, other: "Split") -> "Split":
        extra = None if self.extra is None or other.extra is None else torch.cat([self.extra, other.extra])
        return Split(stack([self.x, other.x]), torch.cat([self.y, other.y]), extra)

    def cut(self, *fractions: float) -> list["Split"]:
        """Parts that end at these fractions of a fixed shuffle, and the rest."""
        order = np.random.RandomState(0).permutation(len(self.x))
        return [self.take(part) for part in np.split(order, [int(end * len(order)) for end in fractions])]


@dataclass
class Layout:
    """What a checkpoint needs, beside the config and the rules, to read new rows."""

    shape: list[int]
    schema: Schema | None = None  # for tables, whose features are then scaled
    given: list[int] = field(default_factory=list)  # the features that are the constraint's inputs
    allowed: list[int] = field(default_factory=list)  # for each output, a feature without which it is off
    parents: dict[str, list[str]] | None = None  # if the rules are a plain hierarchy
    nonempty: bool = False  # whether the SPL avoids predicting no label at all
    ids: list[str] = field(default_factory=list)  # the columns that predictions repeat
    decimal: Mark | None = None  # for numbers that a table leaves in doubt
    encoder: dict[str, Any] | None = None  # all but the weights of the model that reads the texts
    form: LabelForm | None = None  # how the labels were written, if not as the rules' outputs

    def __post_init__(self) -> None:
        if self.schema is not None:
            self.schema = {name: stored_feature(feature) for name, feature in self.schema.items()}
        if isinstance(self.form, dict):
            self.form = stored_form(self.form)

    def inputs_in(self, x: Features) -> Tensor | None:
        return _columns(x, self.given) if self.given else None

    def forbidden_in(self, x: Features) -> Tensor:
        """For each output, whether it must be off. Only for a layout with `allowed`."""
        return _columns(x, self.allowed) == 0

    @property
    def suits_trees(self) -> bool:
        return self.parents is not None and not self.sparse_width

    @property
    def sparse_width(self) -> int:
        """How many features end a row that are sparse, and are not scaled."""
        return sum(feature.sparse_width for feature in (self.schema or {}).values())


def _columns(x: Features, positions: list[int]) -> Tensor:
    """A slice if they are neighbours, as a list would be uploaded to a GPU in each step."""
    first, end = positions[0], positions[-1] + 1
    return x[:, first:end] if positions == list(range(first, end)) else x[:, positions]


@dataclass
class Problem:
    layout: Layout
    rules: Constraint | Rules
    train: Split
    valid: Split
    test: Split
    _: KW_ONLY
    compile: Callable[[], Constraint] | None = None  # for `Rules`, if there is a faster way than CNF
    epoch_rows: Sequence[int] | None = None  # the training rows of one epoch, if some repeat
    unlabelled: Features | None = None
    clues: Constraint | None = None  # for training alone: a rule whose inputs start each row's `extra`
    changes: Changes | None = None  # for images in training
    images_per_row: int = 1  # if the network reads them one by one
    encoder: "PretrainedEncoder | None" = None  # that has read the texts, and that predictions need


class Task:
    #: The dataclass of each section of the config.
    sections: ClassVar[dict[str, type]] = {"model": ModelConfig, "loss": LossConfig, "trainer": TrainerConfig}
    #: Settings that differ from the dataclasses' own, by dotted key.
    defaults: ClassVar[dict[str, Any]] = {}
    #: Those that differ again for one method.
    method_defaults: ClassVar[dict[Method, dict[str, Any]]] = {}
    #: The methods that can learn it.
    methods: ClassVar[tuple[Method, ...]] = get_args(Method)

    #: The metric that a search maximises.
    objective = "exact_match"

    def run(self, config: Config, out: Path) -> dict[str, Any]:
        """Write `config.yaml`, a model and `metrics.json` into `out`. Returns the metrics."""
        raise NotImplementedError

    def load(self, config: Config) -> Problem:
        raise NotImplementedError

    def settled(self, config: Config, problem: Problem) -> Config:
        """With a value for each setting that was left to the data."""
        return config

    def network(self, config: ModelConfig, shape: list[int], width: int) -> nn.Module:
        """From a batch of features to `width` values for each row."""
        return mlp(config, int(np.prod(shape)), width)

    def callbacks(self, train: Split) -> list["Callback"]:
        """What more happens in a training on these rows."""
        return []

    def metrics(
        self, split: Split, outputs: list[str], states: Tensor, probabilities: Tensor, consistent: Tensor
    ) -> dict[str, float]:
        return {}

    def draw(self, axes: "Axes", config: Config, x: Tensor, state: Tensor) -> None:
        """Show one row's labels or prediction on matplotlib axes."""
        raise NotImplementedError


def flat_split(x: ArrayLike, y: ArrayLike) -> Split:
    return Split(*(torch.tensor(np.asarray(values), dtype=torch.float32).flatten(1) for values in (x, y)))


def numeric_layout(names: Sequence[str], **rest: Any) -> Layout:
    return Layout([len(names)], dict.fromkeys(names, Feature()), **rest)
