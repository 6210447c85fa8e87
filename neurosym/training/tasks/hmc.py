"""Hierarchical multi-label classification (Vens et al., 2008)."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision

from neurosym.errors import FormatError
from neurosym.formats.arff import read_arff
from neurosym.logic.builders.hierarchies import Taxonomy, hierarchy
from neurosym.training.config import Config, ModelConfig, filled_settings
from neurosym.training.datasets import fetch, own_files, published
from neurosym.training.features import encode
from neurosym.training.run import RuleTask
from neurosym.training.schema import infer_schema, is_id, report
from neurosym.training.task import Layout, Problem, Split
from neurosym.training.unlabelled import report_unlabelled

#: The Gene Ontology's roots, which nearly every gene has.
UNSCORED = {"GO0003674", "GO0005575", "GO0008150"}
_FOR_TREES = {"hidden": [512, 512], "dropout": 0.7, "noise": 0.5, "q": "local", "trees": 0}
#: The Gene Ontology has thousands of labels, so a narrow last layer also saves time.
_FOR_DAGS = {"hidden": [512, 512, 256], "dropout": 0.6, "noise": 0.4, "q": "parents", "trees": 200}


@dataclass
class HmcData:
    """Clus ARFF files. Without a validation file, 15% of the training rows serve.

    Args:
        name: A published set, such as eisen_FUN (the default), spo_GO, Diatoms, Enron or ImCLEF07A.
        train: Your own training file, in place of a name.
        valid: Your own validation file.
        test: Your own test file.
        unlabelled: A file of further rows, whose labels are not read.
        exclusive: Allow at most one of any siblings.
    """

    name: str | None = None
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    unlabelled: str | None = None
    exclusive: bool = False


@dataclass
class HmcModel(ModelConfig):
    """The network and its head. What is left blank follows from whether the labels are a tree or a DAG.

    Args:
        hidden: Widths of the hidden layers. By default [512, 512], or [512, 512, 256] for a DAG.
        dropout: Dropout after each hidden layer. By default 0.7, or 0.6 for a DAG.
        noise: Standard deviation of the noise on the scaled features. By default 0.5, or 0.4 for a DAG.
        trees: Random trees that give a third of each probability. By default none, or 200 for a DAG.
    """

    hidden: list[int] | None = None  # type: ignore[assignment]
    dropout: float | None = None  # type: ignore[assignment]
    noise: float | None = None  # type: ignore[assignment]
    trees: int | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.filled()

    def filled(self, **blanks: object) -> ModelConfig:
        return ModelConfig(**filled_settings(self, blanks))


class Hmc(RuleTask):
    """Predict labels that respect a tree or a DAG. `model.q` is `local` for trees and `parents` for DAGs.

    The default search is for trees only.
    """

    sections: ClassVar = {"data": HmcData, **RuleTask.sections, "model": HmcModel}
    defaults: ClassVar = {
        "model.calibrate": True,
        "trainer.epochs": 80,
        "trainer.lr": 2e-3,
        "trainer.refit": True,
        "loss.semantic": 0.1,
        # Noisy sets, such as the yeast ones, need far more regularisation than clean ones.
        "search": [{}, {"model.dropout": 0.3, "model.noise": 0.3}],
    }
    objective = "auprc"

    def load(self, config: Config) -> Problem:
        files = {split: read_arff(path) for split, path in _paths(config.data).items()}
        first, exclusive = files["train"], config.data.exclusive
        taxonomy = Taxonomy(first.parents, exclusive)
        table = first.features
        for file in files.values():
            if any(
                set(file.parents.get(label, above)) != set(above) for label, above in first.parents.items()
            ):
                raise FormatError(
                    f"{file.features.source}: its hierarchy differs from that of {table.source}"
                )
        ids = [name for name in table.frame.columns if is_id(table, name)]
        schema = infer_schema(table, [name for name in table.frame.columns if name not in ids])
        report(table, schema, label=taxonomy.outputs, id=ids)
        splits = {
            name: Split(encode(file.features, schema), torch.from_numpy(file.label_matrix(taxonomy.outputs)))
            for name, file in files.items()
        }
        train, valid = (splits["train"], splits["valid"]) if "valid" in splits else splits["train"].cut(0.85)
        layout = Layout([train.x.shape[1]], schema, parents=None if exclusive else first.parents, ids=ids)
        layout.nonempty = bool(train.y.any(1).all())
        self._settle(config, taxonomy, layout)
        unlabelled = encode(read_arff(path).features, schema) if (path := config.data.unlabelled) else None
        report_unlabelled(config, unlabelled)
        return Problem(
            layout,
            taxonomy,
            train,
            valid,
            splits.get("test", valid.take([])),
            unlabelled=unlabelled,
            compile=lambda: hierarchy(first.parents, exclusive=exclusive),
        )

    def _settle(self, config: Config, taxonomy: Taxonomy, layout: Layout) -> None:
        """In place, so that the run's `config.yaml` has the values."""
        if isinstance(config.model, HmcModel):
            blanks = _FOR_TREES if taxonomy.is_tree else _FOR_DAGS
            config.model = config.model.filled(**(blanks if layout.suits_trees else blanks | {"trees": 0}))
        if not taxonomy.is_tree and config.search == self.defaults["search"]:
            config.search = []

    def metrics(
        self, split: Split, outputs: list[str], states: Tensor, probabilities: Tensor, consistent: Tensor
    ) -> dict[str, float]:
        scored = torch.tensor([name not in UNSCORED for name in outputs]) & ~split.y.isnan()
        return {
            "auprc": binary_average_precision(
                probabilities[scored], split.y[scored].long(), validate_args=False
            ).item()
        }


def _paths(data: HmcData) -> dict[str, Path]:
    if own := own_files(data):
        return own
    sets: dict[str, dict[str, str]] = {}
    for file in published("hmc"):
        if parts := re.match(r"(.+?)(?:_corr)?[._](train|valid|test)", file, re.IGNORECASE):
            sets.setdefault(parts[1], {})[parts[2].lower()] = file
    if (name := data.name or "eisen_FUN") not in sets:
        raise ValueError(f"data.name: unknown set {name!r}; the sets are {', '.join(sets)}")
    return {split: fetch("hmc", file) for split, file in sets[name].items()}


TASK = Hmc()
