"""What each column of a table is, and so how it becomes features."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from neurosym.errors import FormatError
from neurosym.formats.cells import is_missing
from neurosym.formats.dates import puts_day_first
from neurosym.formats.tables import Table
from neurosym.training.tabular.ngrams import Terms

#: What a user may say that a column is.
Choice = Literal["number", "date", "category", "text"]
Kind = Choice | Literal["list", "characters", "caseless category"]
#: Each category or term costs a row of the first layer, so a column keeps only its commonest.
MAX_VALUES = 50_000
_MAX_VALUES_IN_ALL = 150_000  # shared by the columns of text and of many categories
_DENSE_VALUES = 32  # More categories are held sparsely,
_DENSE_ROWS = 100_000  # and so are any in a longer table.
#: A date's place in each of these cycles is a sine and a cosine, in seconds: a day, a week and a year.
CYCLES = (86_400, 604_800, 31_556_952)
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid|sku|nr|no)|id[\W_].*|index|row|key|unnamed: 0)|.*[a-z](Id|ID)"
)
_DISTINCT_IDS = 0.9  # of the rows, as some may be repeated
_FEW_VALUES = 20  # So few are categories, whatever they look like.
_SENTENCE_WORDS = 4
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Feature:
    """How a column becomes features. A row has the dense ones of all columns, and then the sparse ones."""

    kind: Kind = "number"
    values: list[str] = field(default_factory=list)  # the categories
    length: int = 1  # of a list
    day_first: bool | None = None
    terms: Terms | None = None  # of a text
    sparse: bool = False  # whether the categories, the terms or the list are sparse, and so are not scaled
    encoded: int = 0  # the width of the encoder's vector for a text, which is dense
    cycles: bool = False  # whether a date's `CYCLES` follow it
    gaps: bool = False  # whether a number or date ends with a feature that is 1 where it is missing

    @property
    def _own_width(self) -> int:
        if self.terms is not None:
            return len(self.terms)
        if self.kind in ("category", "caseless category"):
            return len(self.values)
        return self.length + 2 * len(CYCLES) * self.cycles + self.gaps

    @property
    def dense_width(self) -> int:
        return self.encoded if self.sparse else self._own_width

    @property
    def sparse_width(self) -> int:
        return self._own_width if self.sparse else 0

    def __str__(self) -> str:
        units = {"category": "values", "text": "terms", "characters": "n-grams", "list": "numbers"}
        if self.kind not in units:
            return {None: "", True: "day first", False: "month first"}[self.day_first]
        return f"{self._own_width:,} {units[self.kind].removesuffix('s' if self._own_width == 1 else '')}"


Schema = dict[str, Feature]


def stored_feature(stored: Feature | Mapping[str, Any] | list[str] | None) -> Feature:
    """Version 1 of a checkpoint has `None` for a number, and otherwise categories in lower case."""
    if stored is None:
        return Feature()
    if isinstance(stored, list):
        return Feature("caseless category", stored)
    if isinstance(stored, Feature):
        return stored
    terms = Terms(**stored["terms"]) if stored.get("terms") else None
    return replace(Feature(**stored), terms=terms)


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def names_rows(table: Table, name: str) -> bool:
    """Whether nearly every row has a value of its own, which is no fraction."""
    texts = table.cells(name).texts
    is_distinct = len(texts) - 1 >= _DISTINCT_IDS * len(table)
    return is_distinct and not any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*(e.*)?", text) for text in texts)


def is_id(table: Table, name: str) -> bool:
    """Numbers need the name of an id too, as a measurement may also differ in every row."""
    if name in table.ids:
        return True
    if table.list_length(name):
        return False
    if is_named_like_an_id(name):
        is_plain_id = name.casefold() == "id" and len(table.cells(name).texts) > _FEW_VALUES
        return is_plain_id or names_rows(table, name)
    if len(table) <= _FEW_VALUES or table.holds_numbers(name) or not names_rows(table, name):
        return False
    codes = table.cells(name).where(lambda text: re.fullmatch(r"(?a)(?=.*\d)[\w.:#-]+", text))
    return codes.mean() >= _DISTINCT_IDS and not table.holds_dates(name)


def infer_schema(
    table: Table,
    names: Iterable[str],
    kinds: Mapping[str, Choice] | None = None,
    day_first: bool | None = None,
) -> Schema:
    """`kinds` overrules what the columns look like."""
    found = {name: (kinds or {}).get(name) or _kind(table, name) for name in names}
    wide = [
        name
        for name, kind in found.items()
        if kind in ("text", "category") and len(table.cells(name).texts) > _DENSE_VALUES
    ]
    limit = min(MAX_VALUES, _MAX_VALUES_IN_ALL // max(len(wide), 1))
    return {name: _feature(table, name, kind, day_first, limit) for name, kind in found.items()}


def _feature(table: Table, name: str, kind: Kind, day_first: bool | None, limit: int) -> Feature:
    if kind == "number":
        return Feature()
    if kind == "list":
        return Feature(kind, length=table.list_length(name) or 1)
    if kind == "date":
        proven = puts_day_first(table.cells(name).texts)
        return Feature(kind, day_first=day_first if proven is None else proven)
    counts = value_counts(table, name)
    if kind == "category":
        is_sparse = len(counts) > _DENSE_VALUES or len(table) > _DENSE_ROWS
        return Feature(kind, sorted(counts.nlargest(limit).index), sparse=is_sparse)
    if counts.empty:
        raise FormatError(f"{table.source}: the text column {name!r} has no words")
    has_words = _words_in_each(counts) >= 2
    characters = int((counts * counts.index.str.len()).sum())
    terms = Terms.of(counts.index.tolist(), has_words, limit, characters)
    return Feature("text" if has_words else "characters", terms=terms, sparse=True)


def _kind(table: Table, name: str) -> Kind:
    if _is_declared(table, name):
        return "category"
    if table.list_length(name):
        return "list"
    if table.holds_numbers(name):
        try:
            table.numbers(name)
        except FormatError as error:
            raise FormatError(f"{error}. If these are codes, list the column in data.kinds") from None
        return "number"
    if table.holds_dates(name):
        return "date"
    counts = value_counts(table, name)
    if any(isinstance(cell, dict) for cell in table.column(name).dropna().iloc[:1]):
        raise FormatError(f"{table.source}: {name!r} holds records; give each of their fields a column")
    rarely_repeats = 2 * len(counts) > counts.sum()
    are_sentences = _words_in_each(counts) >= _SENTENCE_WORDS
    if len(counts) <= _FEW_VALUES:
        return "text" if rarely_repeats and are_sentences else "category"
    return "text" if rarely_repeats or are_sentences else "category"


def _is_declared(table: Table, name: str) -> bool:
    """Whether the file itself says that the column holds categories."""
    return isinstance(table.column(name).dtype, pd.CategoricalDtype)


def value_counts(table: Table, name: str) -> pd.Series:
    """The rows of each value that is no gap. `NA` is a value where it is declared, or beside `EU` or `AA`."""
    cells = table.cells(name)
    counts = pd.Series(np.bincount(cells.codes, minlength=len(cells.texts)), cells.texts)
    if _is_declared(table, name):
        gaps = {""}
    else:
        gaps = set(filter(is_missing, cells.texts))
        if any(len(text) == 2 and text.isalpha() and text.isupper() for text in set(cells.texts) - gaps):
            gaps.discard("NA")
    return counts[(counts > 0) & ~counts.index.isin(gaps)]


def _words_in_each(counts: pd.Series) -> float:
    return sum(len(text.split()) for text in counts.index.tolist()) / max(len(counts), 1)


def report(table: Table, schema: Schema, **roles: Iterable[str]) -> None:
    """Say on stderr what the columns were taken for: a line for each kind of feature, and each other role."""
    groups: dict[str, list[str]] = {}
    for name, feature in schema.items():
        groups.setdefault(feature.kind, []).append(f"{name} ({feature})" if str(feature) else name)
    lines = [f"{table.source}: {len(table):,} rows"]
    for role, names in (groups | {role: list(names) for role, names in roles.items()}).items():
        hidden = len(names) - _NAMES_SHOWN
        if names:
            lines.append(
                f"  {role}: {', '.join(names[:_NAMES_SHOWN])}" + f" and {hidden:,} more" * (hidden > 0)
            )
    say_of(table.source, "\n".join(lines))


def say_of(source: object, text: str) -> None:
    """On stderr, once for each file."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        _print_once(Path(str(source)).absolute(), text)


@cache
def _print_once(path: Path, text: str) -> None:
    """A comparison loads the same table for each of its runs."""
    print(text, file=sys.stderr)
