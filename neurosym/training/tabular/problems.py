"""What the `custom` task and the estimators share: features, held-out rows, and how long to train."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from neurosym.errors import FormatError
from neurosym.formats.tables import Table
from neurosym.logic.builders.hierarchies import Taxonomy
from neurosym.training.backbones import has_terms
from neurosym.training.config import Config, ModelConfig, TrainerConfig, filled_settings
from neurosym.training.features import Features
from neurosym.training.schema import Choice, Schema, infer_schema
from neurosym.training.tabular.forms import LabelSets, OnePath
from neurosym.training.tabular.labelling import Labels
from neurosym.training.task import Layout, Problem, Split
from neurosym.training.words.pretrained import PretrainedEncoder

HIDDEN, DROPOUT, LR = tuple(ModelConfig().hidden), 0.3, TrainerConfig.lr
HELD_OUT = 0.15  # of the training rows, for each of the tables that is not given
FEWEST_TO_STOP_ON = 40  # The loss of fewer validation rows is mostly noise.
_MOST_HELD_OUT = 20_000
_LONG_TABLE = 100_000  # A few epochs of so many rows do not overfit.
_STEPS_IN_AN_EPOCH, _STEPS_IN_AN_EPOCH_OF_TEXT, _BATCH_SIZES = 64, 32, (32, 1024)
#: Steps in all, where nothing stops early.
_STEPS_FOR_FEW_ROWS, _STEPS_FOR_MANY_ROWS = 200, 3_000
#: Steps at most, where early stopping may end sooner. A text's terms are learnt quickly, and cost the most.
_MOST_STEPS, _MOST_STEPS_WITH_TERMS, _MOST_STEPS_FOR_TEXT_ALONE = 6_400, 800, 270
_PATIENT_STEPS, _EPOCHS = 200, (4, 200)


@dataclass
class TableTrainer(TrainerConfig):
    """AdamW. What is left blank follows from the number of rows.

    Args:
        epochs: Passes over the training rows. By default, early stopping decides.
        batch_size: Rows in each step.
        refit: Train again with the validation rows, once early stopping has found the number of epochs.
    """

    epochs: int | None = None  # type: ignore[assignment]
    batch_size: int | None = None  # type: ignore[assignment]
    refit: bool | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.filled(epochs=1, batch_size=1)

    def filled(self, **blanks: object) -> TrainerConfig:
        return TrainerConfig(**filled_settings(self, blanks))


def settled(config: Config, problem: Problem) -> Config:
    trainer, model = config.trainer, config.model
    assert isinstance(trainer, TableTrainer)
    is_entangled = isinstance(problem.rules, Taxonomy) and not problem.rules.is_tree
    if model.q is None and problem.layout.form and is_entangled:
        model = replace(model, q="parents")
    return replace(config, model=model, trainer=_schedule(trainer, problem))


def _schedule(trainer: TableTrainer, problem: Problem) -> TrainerConfig:
    rows, features = len(problem.train.x), (problem.layout.schema or {}).values()
    steps, steps_in_an_epoch = _MOST_STEPS, _STEPS_IN_AN_EPOCH
    is_text_alone = all(feature.terms is not None and not feature.encoded for feature in features)
    if is_text_alone and isinstance(problem.layout.form, OnePath):  # Sets of labels gain by more steps.
        steps, steps_in_an_epoch = _MOST_STEPS_FOR_TEXT_ALONE, _STEPS_IN_AN_EPOCH_OF_TEXT
    elif any(has_terms(feature) for feature in features):
        steps = _MOST_STEPS_WITH_TERMS
    batch_size = trainer.batch_size or int(np.clip(rows // steps_in_an_epoch, *_BATCH_SIZES))

    def epochs_of(steps: int) -> int:
        return int(np.clip(steps // max(math.ceil(rows / batch_size), 1), *_EPOCHS))

    patience = trainer.patience
    if trainer.epochs is None and patience is None:
        if rows > _LONG_TABLE:
            steps = _STEPS_FOR_MANY_ROWS
        elif (~problem.valid.y.isnan()).any(1).sum() < FEWEST_TO_STOP_ON:
            steps = _STEPS_FOR_FEW_ROWS
        else:
            patience = epochs_of(_PATIENT_STEPS)
    refit = patience is not None and rows <= _LONG_TABLE
    return trainer.filled(batch_size=batch_size, epochs=epochs_of(steps), patience=patience, refit=refit)


def feature_schema(
    table: Table,
    names: Iterable[str],
    kinds: Mapping[str, Choice],
    day_first: bool | None,
    encoder: PretrainedEncoder | None,
) -> Schema:
    """`infer_schema`, and what more a classifier can use: that a value is missing, weekdays, and vectors."""
    schema = infer_schema(table, names, kinds, day_first)
    for name, feature in schema.items():
        # In a short table, even a few words that never repeat are text.
        is_phrases = len(feature.values) == len(table) and any(" " in value for value in feature.values)
        if is_phrases and name not in kinds:
            feature = schema[name] = infer_schema(table, [name], {name: "text"})[name]
        if feature.kind in ("number", "date"):
            is_date = feature.kind == "date"
            values = table.dates(name, feature.day_first) if is_date else table.numbers(name)
            schema[name] = replace(feature, cycles=is_date, gaps=bool(np.isnan(values).any()))
        elif encoder and feature.terms:
            schema[name] = replace(feature, encoded=encoder.width)
    if encoder and not any(feature.encoded for feature in schema.values()):
        raise FormatError(f"{table.source}: no column is text, for the encoder to read; list one in `kinds`")
    return schema


def table_problem(
    features: Mapping[str, Features], labels: Labels, schema: Schema, held_out: Iterable[str]
) -> Problem:
    """`features` has `train`, and perhaps `valid` and `test`. Those `held_out` are cut from `train`."""
    splits = {name: Split(x, y) for (name, x), y in zip(features.items(), labels.states, strict=True)}
    whole, missing = splits["train"], list(held_out)
    if labels.form and not (is_known := ~whole.y[:, 0].isnan()).all():
        whole = whole.take(torch.where(is_known)[0])
    share = min(HELD_OUT, _MOST_HELD_OUT / max(len(whole.x), 1))
    parts = whole.cut(*(1 - share * count for count in range(len(missing), 0, -1))) if missing else [whole]
    splits |= dict(zip(["train", *missing], parts, strict=True))
    layout = Layout([whole.x.shape[1]], schema, list(range(len(labels.rules.inputs))))
    layout.parents, layout.form = labels.parents, labels.form
    layout.nonempty = isinstance(labels.form, LabelSets) and bool(whole.y.any(1).all())
    train, valid, test = (splits.get(name) or whole.take([]) for name in ("train", "valid", "test"))
    return Problem(layout, labels.rules, train, valid, test, compile=labels.compile)
