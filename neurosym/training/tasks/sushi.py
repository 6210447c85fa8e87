"""Preference learning on Kamishima's sushi rankings (Shen et al., 2017; Xu et al., 2018)."""

import re
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from neurosym.errors import FormatError
from neurosym.files import PathLike, read_text
from neurosym.logic.builders.counting import permutation
from neurosym.training.config import Config
from neurosym.training.datasets import fetch
from neurosym.training.run import RuleTask
from neurosym.training.task import Problem, flat_split, numeric_layout

_COUNT = re.compile(r"[0-9]{1,9}")
_TOTALS = re.compile(r"\d+\s*,\s*\d+\s*,\s*(\d{1,9})")  # voters, votes and distinct rankings
_DECLARED_ORDERS = re.compile(r"^# *NUMBER UNIQUE ORDERS: *(\d{1,9})", re.MULTILINE | re.IGNORECASE)


@dataclass
class SushiData:
    """Each distinct ranking counts once. Split 60/20/20.

    Args:
        file: Complete rankings in either PrefLib format; by default, the sushi set.
        targets: The items whose order is predicted from that of the others.
        features: For each other item, a bit for each place, as in the papers; or its place as one number.
    """

    file: str | None = None
    targets: list[int] = field(default_factory=lambda: [4, 6, 9, 10])
    features: Literal["bits", "places"] = "bits"


class Sushi(RuleTask):
    """Predict how a person orders some items from how they order the others."""

    sections: ClassVar = {"data": SushiData, **RuleTask.sections}
    defaults: ClassVar = {
        "model.hidden": [128, 128],
        "model.dropout": 0.7,
        "model.q": "local",
        "trainer.epochs": 10,
        "trainer.weight_decay": 0.1,
        "trainer.refit": True,
    }
    method_defaults: ClassVar = {
        # Only a network that fits its rows closely is sure enough of any place to pass the threshold.
        "independent": {"model.dropout": 0.0, "trainer.epochs": 100},
        # At its own scale, the loss gives every person the same ranking.
        "semantic_loss": {"model.dropout": 0.3, "loss.semantic": 1.5, "trainer.epochs": 30},
    }

    def load(self, config: Config) -> Problem:
        rankings = read_rankings(config.data.file or fetch("preflib", "sushi.soc"))
        targets = config.data.targets
        items = set(range(1, rankings.shape[1] + 1))
        if not set(targets) < items:
            raise ValueError(f"data.targets must be some, not all, of the items 1 to {len(items)}")
        seen = sorted(items - set(targets))
        bits = order_matrices(rankings, seen)
        if config.data.features == "places":
            x, names = bits.argmax(2), [f"place of {item}" for item in seen]
        else:
            x, names = bits, [f"{item}@{place}" for item in seen for place in range(len(seen))]
        split = flat_split(x, order_matrices(rankings, targets))
        return Problem(numeric_layout(names), permutation(map(str, targets)), *split.cut(0.6, 0.8))


def order_matrices(rankings: NDArray[np.int64], items: list[int]) -> NDArray[np.float64]:
    """`(rows, item, place)`: each item's place among these items alone."""
    places = np.argsort(rankings, 1)[:, np.array(items) - 1]
    return np.eye(len(items))[places.argsort(1).argsort(1)]


def read_rankings(path: PathLike) -> NDArray[np.int64]:
    """The distinct rankings of a PrefLib `.soc` file, `(rankings, items)`, best first."""
    text = read_text(path)
    lines = [
        (n, line) for n, line in enumerate(map(str.strip, text.split("\n")), 1) if line[:1] not in ("", "#")
    ]
    declared = _DECLARED_ORDERS.search(text)
    if lines and _COUNT.fullmatch(lines[0][1]):  # The old format starts with the items, then totals.
        start = int(lines[0][1]) + 2
        declared = _TOTALS.fullmatch(lines[start - 1][1]) if start <= len(lines) else None
        if declared is None:
            raise FormatError.at(
                path, lines[0][0], "expected this many items, and then a line of three totals"
            )
        lines = lines[start:]
    rankings: list[tuple[int, ...]] = []
    for number, line in lines:
        count, *words = map(str.strip, re.split("[,:]", line))
        size = len(rankings[0]) if rankings else max(len(words), 2)
        if not _COUNT.fullmatch(count) or sorted(words) != sorted(map(str, range(1, size + 1))):
            raise FormatError.at(
                path, number, f"expected a count, then a complete ranking of the items 1 to {size}"
            )
        rankings.append(tuple(map(int, words)))
    if not rankings:
        raise FormatError(f"{path}: no rankings found")
    distinct = list(dict.fromkeys(rankings))
    if declared and int(declared[1]) not in (len(rankings), len(distinct)):
        raise FormatError(f"{path}: {declared[1]} rankings declared, but {len(rankings)} found")
    return np.array(distinct)


TASK = Sushi()
