"""The user's own table and rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from neurosym.errors import FormatError
from neurosym.formats.binary_tables import binary_format
from neurosym.formats.numerals import Mark
from neurosym.formats.tables import Table
from neurosym.formats.taxonomies import read_taxonomy
from neurosym.logic.builders.hierarchies import Taxonomy, hierarchy
from neurosym.logic.constraint import Constraint
from neurosym.logic.loading import read_constraint, read_rules
from neurosym.logic.rules import Rules
from neurosym.training.config import Config
from neurosym.training.features import Features, encode, select, stack
from neurosym.training.ranks import accelerator, is_first
from neurosym.training.run import RuleTask
from neurosym.training.schema import Choice, Feature, Schema, is_id, names_rows, report
from neurosym.training.tabular import declaring, problems
from neurosym.training.tabular.embedding import text_encoder
from neurosym.training.tabular.forms import LabelForm, LabelSets, storable
from neurosym.training.tabular.labelling import Labels, hierarchy_labels
from neurosym.training.tabular.progress import counted, showing_progress
from neurosym.training.task import Problem
from neurosym.training.unlabelled import report_unlabelled
from neurosym.training.words.pretrained import PretrainedEncoder

_ROWS_AT_ONCE = 20_000
_MARKS: dict[str | None, Mark] = {"point": ".", "comma": ","}
Tables = dict[str, Table]  # by split


@dataclass
class CustomData:
    """Tables in CSV, Parquet, NPZ or ARFF. The columns that are not labels are features.

    A list of one column needs no brackets.

    Args:
        rules: Any file that `neurosym compile` takes. The columns that it names are labels.
        train: The training table. Blank labels are unknown, and a row without any is unlabelled.
        valid: The validation table; by default, 15% of the training rows.
        test: The test table; by default, another 15% of them.
        unlabelled: A table of further rows. It needs no label columns, and none is read.
        inputs: Columns that the rules mention, and that are known for each row.
        labels: Without rules: a column for each level from the top, or one of paths or of lists.
            With rules: further label columns, which no rule mentions.
        taxonomy: A file with the parents of `labels`; by default they come from the labels themselves.
        multilabel: Whether a cell such as `a|b` is two labels and not one path, if the column misleads.
        encoder: A Hugging Face model or its folder, which reads the columns of text.
        ignore: Columns that are neither labels nor features.
        kinds: What a column is, where its values mislead, such as `{zip: category}`.
        decimal: The decimal mark, for a table that leaves it in doubt.
        day_first: Whether 01/02/2024 is in February, for a column that leaves it in doubt.
        exclusive: For a taxonomy, allow at most one of any siblings.
        complete: For a taxonomy, a label that is on has a child that is on.
    """

    rules: str | None = None
    train: str | None = None
    valid: str | None = None
    test: str | None = None
    unlabelled: str | None = None
    inputs: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    taxonomy: str | None = None
    multilabel: bool | None = None
    encoder: str | None = None
    ignore: list[str] = field(default_factory=list)
    kinds: dict[str, Choice] = field(default_factory=dict)
    decimal: Literal["point", "comma"] | None = None
    day_first: bool | None = None
    exclusive: bool = False
    complete: bool = False


class Custom(RuleTask):
    """Train on your own table, under your own rules or the hierarchy of its labels."""

    sections: ClassVar = {"data": CustomData, **RuleTask.sections, "trainer": problems.TableTrainer}
    defaults: ClassVar = {"model.dropout": problems.DROPOUT}

    def load(self, config: Config) -> Problem:
        data = config.data
        if not (data.train and (data.rules or data.labels)):
            raise ValueError("the custom task needs --data.train, and --data.labels or --data.rules")
        with showing_progress(is_first(config)):
            tables, labels = _under_rules(data) if data.rules else _under_a_hierarchy(data)
            encoder = text_encoder(data.encoder, accelerator(config)) if data.encoder else None
            schema, ids = _columns(tables["train"], labels, data, encoder)
            if data.unlabelled:
                tables["unlabelled"] = _table(data.unlabelled, list(schema), data)
            features = {
                split: encode(tables.pop(split), schema, labels.rules.input_columns, encoder)
                for split in list(tables)
            }
        unlabelled = _take_unlabelled(features, labels)
        report_unlabelled(config, unlabelled)
        held_out = [split for split in ("valid", "test") if split not in features]
        problem = problems.table_problem(features, labels, schema, held_out)
        problem.layout.ids, problem.layout.decimal, problem.encoder = ids, _MARKS.get(data.decimal), encoder
        problem.unlabelled = unlabelled
        return problem

    def settled(self, config: Config, problem: Problem) -> Config:
        return problems.settled(config, problem)


def _tables(data: CustomData, expected: Sequence[str]) -> Tables:
    paths = {split: getattr(data, split) for split in ("train", "valid", "test")}
    return {split: _table(path, expected, data) for split, path in paths.items() if path}


def _table(path: str, expected: Sequence[str], data: CustomData) -> Table:
    if binary_format(path):
        table = Table.read(path, expected)
    else:
        table = Table.joined(counted(Table.pieces(path, expected, _ROWS_AT_ONCE), f"reading {path}"))
    if not len(table):
        raise FormatError(f"{table.source}: no rows follow the header")
    table.decimal = _MARKS.get(data.decimal)
    return table


def _take_unlabelled(features: dict[str, Features], labels: Labels) -> Features | None:
    """Removes and returns the unlabelled table, and the training rows without a label unless all are so."""
    parts = [features.pop("unlabelled")] if "unlabelled" in features else []
    is_blank = labels.states[0].isnan().all(1)
    if is_blank.any() and not is_blank.all():
        blank, known = torch.where(is_blank)[0], torch.where(~is_blank)[0]
        parts.append(select(features["train"], blank))
        features["train"], labels.states[0] = select(features["train"], known), labels.states[0][known]
    return stack(parts) if parts else None


def _under_a_hierarchy(data: CustomData) -> tuple[Tables, Labels]:
    if unused := [name for name in ("inputs", "exclusive", "complete") if getattr(data, name)]:
        raise ValueError(f"data.{unused[0]} goes with data.rules")
    taxonomy = Taxonomy(read_taxonomy(data.taxonomy)) if data.taxonomy else None
    tables = _tables(data, data.labels)
    tables["train"].names_of(data.labels)
    if data.multilabel is not False and declaring.hold_truths(tables["train"], data.labels):
        rules = None if taxonomy is None else hierarchy(taxonomy.links())
        outputs = list(dict.fromkeys([*data.labels, *(rules.outputs if rules is not None else ())]))
        return tables, _rule_labels(declaring.with_columns(rules, outputs, [], [*tables.values()]), tables)
    labels = hierarchy_labels([*tables.values()], data.labels, taxonomy, data.multilabel)
    assert labels.form is not None
    labels.form = storable(labels.form)
    trained = _labels_used(labels.states[0], labels.form)
    for table, states in zip(tables.values(), labels.states, strict=True):
        if (own := _labels_used(states, labels.form)) and own.isdisjoint(trained):
            example = labels.form.answers[min(own)]
            raise FormatError(f"{table.source}: none of its labels, such as {example}, is in {data.train}")
    return tables, labels


def _labels_used(states: Tensor, form: LabelForm) -> set[int]:
    if isinstance(form, LabelSets):
        return set(torch.where((states == 1).any(0))[0].tolist())
    return set(states[~states[:, -1].isnan(), -1].long().unique().tolist())


def _under_rules(data: CustomData) -> tuple[Tables, Labels]:
    assert data.rules is not None
    if unused := [name for name in ("taxonomy", "multilabel") if getattr(data, name) is not None]:
        raise ValueError(f"data.{unused[0]} is for labels without data.rules")
    source = (data.rules, data.inputs, data.exclusive, data.complete)
    tables: Tables = {}

    def tables_with(names: list[str]) -> declaring.Sources:
        tables.update(_tables(data, [*names, *data.labels]))
        return declaring.Sources([*tables.values()], [*tables.values()], data.inputs)

    try:
        written = read_rules(*source) or read_constraint(*source)
    except FormatError as error:
        written = declaring.mended(data.rules, error, tables_with)
    tables = tables or _tables(data, [*written.names, *data.labels])
    outputs = list(dict.fromkeys([*written.outputs, *data.labels]))
    rules = declaring.with_columns(written, outputs, written.inputs, [*tables.values()])
    labels = _rule_labels(rules, tables)
    if isinstance(written, Taxonomy):
        labels.compile = lambda: read_constraint(*source).over(rules)
        if not (data.exclusive or data.complete or data.labels):
            labels.parents = written.links()
    return tables, labels


def _rule_labels(rules: Constraint | Rules, tables: Tables) -> Labels:
    return declaring.rule_labels(rules, [*tables.values()], audited=len(tables) - ("test" in tables))


def _columns(
    table: Table, labels: Labels, data: CustomData, encoder: PretrainedEncoder | None
) -> tuple[Schema, list[str]]:
    """The features, of which the rules' inputs come first, and the ids."""
    outputs, inputs = labels.form.columns if labels.form else labels.rules.outputs, labels.rules.inputs
    named, ignored = set(table.names_of([*outputs, *inputs])), table.names_of(data.ignore)
    kinds = {table.name_of(name): kind for name, kind in data.kinds.items()}
    free = [name for name in table.frame.columns if name not in named and name not in ignored]
    ids = [name for name in free if name not in kinds and is_id(table, name)]
    features = problems.feature_schema(
        table, [name for name in free if name not in ids], kinds, data.day_first, encoder
    )
    if labels.form:
        unit = "labels" if isinstance(labels.form, LabelSets) else "paths"
        outputs = [f"{' > '.join(outputs)} ({len(labels.form.answers):,} {unit})"]
    report(table, features, label=outputs, input=inputs, id=ids, ignored=ignored)
    if not (features or inputs):
        raise FormatError(
            f"{table.source}: every column is a label, an id or ignored, so there are no features; "
            "data.kinds makes a feature of an id"
        )
    ids += [name for name in ignored if name not in named and names_rows(table, name)]
    return dict.fromkeys(inputs, Feature()) | features, ids


TASK = Custom()
