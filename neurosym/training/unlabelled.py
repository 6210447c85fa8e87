"""Unlabelled rows, and batches in which some follow each labelled one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from neurosym.training.batches import Batches
from neurosym.training.config import Config
from neurosym.training.features import Features, select, stack
from neurosym.training.ranks import accelerator
from neurosym.training.schema import say_of
from neurosym.training.task import Problem, Split

_SHARE_FOR_ROWS = 0.25  # of a GPU's free memory, at most


def with_few_labels(problem: Problem, config: Config) -> Problem:
    """All but `loss.labelled` of the training rows lose their labels."""
    count, train = config.loss.labelled, problem.train
    if count is None:
        return problem
    if problem.epoch_rows is not None or problem.clues is not None:
        raise ValueError(f"loss.labelled is not for the {config.task} task")
    if count > len(train.x):
        raise ValueError(f"loss.labelled is {count}, but there are only {len(train.x)} training rows")
    order = torch.randperm(len(train.x), generator=torch.Generator().manual_seed(config.seed))
    stripped = select(train.x, order[count:])
    unlabelled = stripped if problem.unlabelled is None else stack([problem.unlabelled, stripped])
    return replace(problem, train=train.take(order[:count]), unlabelled=unlabelled)


def unlabelled_rows(problem: Problem, config: Config) -> Features | None:
    """Those that the method learns from. Without any, two views are taken of the training rows."""
    if not config.uses_unlabelled:
        return None
    if problem.unlabelled is not None and len(problem.unlabelled):
        return problem.unlabelled
    return problem.train.x if views_of(config) == 2 else None


def report_unlabelled(config: Config, rows: Features | None) -> None:
    """For a user's own files, as the default method leaves such rows out."""
    if rows is None:
        return
    if config.uses_unlabelled:
        fate = "learns from them"
    elif config.method == "semantic_loss":
        fate = "leaves them out, as loss.unlabelled_ratio is 0"
    else:
        fate = "leaves them out; --method=semantic_loss would learn from them"
    say_of(config.data.train, f"  unlabelled: {len(rows):,} rows. --method={config.method} {fate}")


def views_of(config: Config) -> int:
    return config.loss.views if config.method == "semantic_loss" else 1


class RowBatches(Batches):
    """A batch's `x` has a group for each row of `y`: that row, and then each view of some unlabelled ones.

    So any part of a batch has the same mix, and the network reads all in one pass.
    """

    def __init__(
        self, config: Config, train: Split, rows: Sequence[int], unlabelled: Features | None, images: int
    ) -> None:
        """`rows` are those of one epoch, and the network reads each as so many `images`."""
        self._labelled, self._views = len(train.x), views_of(config)
        #: The training rows, and then the unlabelled ones.
        self.x = train.x if unlabelled is None else stack([train.x, unlabelled])
        self._rows = _near_the_network(train._replace(x=self.x), accelerator(config))
        self._ratio = 0 if unlabelled is None else config.loss.unlabelled_ratio
        #: For each place in a group. The first of two views is the clearer one, and so teaches the second.
        self.is_gentle = [False, *[True] * self._ratio * (self._views - 1), *[False] * self._ratio]
        group = len(self.is_gentle)
        # Batch normalisation fails on a last batch of one.
        lone = len(rows) % config.trainer.batch_size == 1 and len(rows) > 1
        super().__init__(
            config, rows, self._split, drop_last=lone and images == 1, multiples=(1, group, group * images)
        )

    def _whole_batches(self) -> Iterator[Tensor]:
        """Each row as its group of positions in `x`. All are drawn before a network can draw anything."""
        batches = [torch.tensor(rows) for rows in super()._whole_batches()]
        groups = torch.cat(batches)[:, None]
        if self._ratio:
            others = torch.randint(self._labelled, len(self.x), (len(groups), self._ratio))
            groups = torch.cat([groups, *[others] * self._views], 1)
        return iter(groups.to(self._rows.y.device).split([len(batch) for batch in batches]))

    def _split(self, groups: Tensor) -> Split:
        (x, y, extra), labelled = self._rows, groups[:, 0]
        return Split(select(x, groups.flatten()), y[labelled], None if extra is None else extra[labelled])


def _near_the_network(rows: Split, device: str) -> Split:
    """Dense rows that leave a GPU room to train stay on it, so that no step uploads anything."""
    x, y, extra = rows
    if device == "cpu" or not isinstance(x, Tensor):
        return rows
    size = x.nbytes + y.nbytes + (0 if extra is None else extra.nbytes)
    if size > _SHARE_FOR_ROWS * torch.cuda.mem_get_info()[0]:
        return rows
    return Split(x.to(device), y.to(device), None if extra is None else extra.to(device))
