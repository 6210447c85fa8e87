"""The settings that all tasks share. Each task adds a `data` section, and its own defaults."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import yaml

Method = Literal["independent", "decoded", "semantic_loss", "spl"]
LoggerName = Literal["csv", "tensorboard", "wandb", "mlflow"]


@dataclass
class ModelConfig:
    """The network and its head.

    Args:
        hidden: Widths of the hidden layers.
        channels: Widths of convolutions: three or none for MNIST's images, and any number for `terrain`.
        dropout: Dropout after each hidden layer.
        noise: Standard deviation of the noise added to the scaled features in training.
        q: The SPL's distribution: by default `local` for a tree of labels, and otherwise `independent`.
            `parents` needs a hierarchy, and compiles nothing to train.
        components: Mixture components.
        replicas: Copies of the circuit's nodes, for `q=local`.
        latents: Hidden states, for `q=hidden_tree`.
        ensemble: Networks to train side by side and average.
        calibrate: For `q=parents`: fit each label's probability to its frequency in the training rows.
        trees: For a hierarchy: random trees that give a third of each probability.
        init_bias: Start the last bias at the label frequencies.
        class_path: Your own `nn.Module`, built as `Class(in_features, out_features, **init_args)`.
        init_args: Its further arguments.
    """

    hidden: list[int] = field(default_factory=lambda: [256, 256])
    channels: list[int] = field(default_factory=list)
    dropout: float = 0.0
    noise: float = 0.0
    q: Literal["independent", "local", "hidden_tree", "parents"] | None = None
    components: int = 1
    replicas: int = 1
    latents: int = 4
    ensemble: int = 1
    calibrate: bool = False
    trees: int = 0
    init_bias: bool = True
    class_path: str | None = None
    init_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive(ensemble=self.ensemble, hidden=min(self.hidden, default=1))
        require_positive(channels=min(self.channels, default=1))


@dataclass
class LossConfig:
    """Terms beside the supervised loss, which is summed over a row's outputs.

    Args:
        semantic: Full weight of the semantic loss, for that method. By default it sets its own scale.
        ramp: The share of the training over which that weight rises from zero.
        labelled: Keep the labels of only so many training rows, which the seed picks. Nothing is refitted.
        unlabelled_ratio: Unlabelled rows in a step for each labelled one, if there are any.
        views: With 2, an unlabelled row passes the network's noise twice, and must get the same labels.
        balance: With two views, also keep the labels about as frequent as in the labelled rows.
        decode: Let the `semantic_loss` method predict the likeliest valid labels, as `decoded` does.
        entropy: Weight of the entropy given the constraint, for any method.
        in_parts: For rules too large to compile: approximate the loss in parts, and decode with MaxSAT.
    """

    semantic: float | None = None
    ramp: float = 0.5
    labelled: int | None = None
    unlabelled_ratio: int = 4
    views: Literal[1, 2] = 1
    balance: bool = True
    decode: bool = False
    entropy: float = 0.0
    in_parts: bool = False

    def __post_init__(self) -> None:
        if self.labelled is not None:
            require_positive(labelled=self.labelled)
        if self.views == 2 and (self.in_parts or not self.unlabelled_ratio):
            raise ValueError("loss.views=2 needs a loss.unlabelled_ratio above 0, and no loss.in_parts")


@dataclass
class TrainerConfig:
    """AdamW with a one-cycle schedule, or with early stopping.

    Args:
        epochs: Passes over the labelled training rows.
        batch_size: Labelled rows in each step, over all devices together.
        lr: The peak learning rate.
        weight_decay: AdamW's decay.
        refit: Train on the validation rows too, once the settings are chosen.
        test: Score the test rows. Turn it off while choosing settings.
        accelerator: `auto` takes a GPU if there is one.
        devices: Processes for data-parallel training, over all machines together.
        precision: Lightning's precision.
        patience: Stop after this many epochs without a lower validation loss, and keep the best weights.
        loggers: Where the learning curve goes.
    """

    epochs: int = 50
    batch_size: int = 128
    lr: float = 3e-3
    weight_decay: float = 0.01
    refit: bool = False
    test: bool = True
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: int = 1
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true"
    patience: int | None = None
    loggers: list[LoggerName] = field(default_factory=lambda: ["csv"])

    def __post_init__(self) -> None:
        require_positive(epochs=self.epochs, batch_size=self.batch_size, lr=self.lr, devices=self.devices)
        if self.patience is not None:
            require_positive(patience=self.patience)


@dataclass
class Config:
    task: str
    data: Any
    method: Method = "spl"
    seed: int = 0
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    search: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.loss.in_parts and (self.method == "spl" or self.loss.entropy):
            raise ValueError("loss.in_parts goes with --method=semantic_loss, and without loss.entropy")
        if self.loss.labelled is not None:  # A refit would add the labels of all validation rows.
            self.trainer = replace(self.trainer, refit=False)

    @property
    def decodes(self) -> bool:
        """Whether a network without a layer predicts its likeliest valid labels."""
        is_asked = self.method == "semantic_loss" and self.loss.decode
        return is_asked or self.method == "decoded" or self.loss.in_parts

    @property
    def uses_unlabelled(self) -> bool:
        has_term = self.method == "semantic_loss" or self.loss.entropy != 0
        return has_term and self.loss.unlabelled_ratio > 0

    @classmethod
    def of(cls, values: Mapping[str, Any], sections: Mapping[str, type]) -> "Config":
        """From plain values, given the dataclass of each section."""
        return cls(
            **{key: sections[key](**value) if key in sections else value for key, value in values.items()}
        )

    def to_yaml(self, sections: Mapping[str, type]) -> str:
        """A file that reads back as the same config, for a task with these sections."""
        kept = {"task", "seed", *sections, *(("method", "search") if "loss" in sections else ())}
        return yaml.safe_dump(
            {key: value for key, value in asdict(self).items() if key in kept}, sort_keys=False
        )

    def with_settings(self, settings: Mapping[str, Any]) -> "Config":
        """A copy with these `model`, `loss` and `trainer` settings, by dotted key, and without a search."""
        config = replace(self, search=[])
        for key, value in settings.items():
            section, _, name = key.partition(".")
            if section not in ("model", "loss", "trainer") or not hasattr(getattr(self, section), name):
                raise ValueError(f"search: {key!r} is not a model, loss or trainer setting")
            config = replace(config, **{section: replace(getattr(config, section), **{name: value})})
        return config


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, got {value}")


def filled_settings(section: ModelConfig | TrainerConfig, blanks: Mapping[str, object]) -> dict[str, Any]:
    """The section's settings, with `blanks` for those that are `None`."""
    given = {name: value for name, value in asdict(section).items() if value is not None}
    return {**blanks, **given}
