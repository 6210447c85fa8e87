"""A run of a task with rules: check the labels, train, score, and write the results."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from neurosym.logic.constraint import Constraint
from neurosym.training.checkpoint import save_module
from neurosym.training.config import Config
from neurosym.training.features import Features, select
from neurosym.training.journal import Journal
from neurosym.training.logs import Logs, logs_in
from neurosym.training.loop import run_epochs
from neurosym.training.module import RuleModule, needs_circuit
from neurosym.training.monitor import CURVE_POINTS, Monitor, Validation
from neurosym.training.randomness import seeded
from neurosym.training.ranks import accelerator, is_first
from neurosym.training.results import CHECKPOINT, Metrics, write_results
from neurosym.training.stages import Stage, best_trial, in_stages
from neurosym.training.task import Problem, Split, Task
from neurosym.training.unlabelled import RowBatches, unlabelled_rows, with_few_labels

_LOSS_ROWS = 512  # in each batch of the validation loss, at least
_CHECKED_ROWS = 20_000  # at once, as a check copies its labels


class Fitted(NamedTuple):
    """A trained module, whose config is the one that a search chose, and what `metrics.json` says of it."""

    module: RuleModule
    metrics: Metrics


class RuleTask(Task):
    """A task in which a network learns labels under rules."""

    def run(self, config: Config, out: Path) -> Metrics:
        journal = Journal(config, out)
        with logs_in(out, config) as logs:
            with seeded(config.seed):
                problem = self.load(config)
            module, metrics = fit(self, config, problem, journal=journal, logs=logs)
            if not is_first(config):
                return metrics
            save_module(module, out / CHECKPOINT)
            if config.trainer.test and len(problem.test.x):
                metrics["test"] = evaluate(self, module, problem.test)
                logs.add_test_scores(metrics["test"])
        metrics["seconds"] = journal.seconds
        chosen = config.with_settings(best_trial(metrics["search"], self.objective)["settings"])
        write_results(out, self, chosen, metrics)
        return metrics


def fit(
    task: Task,
    config: Config,
    problem: Problem,
    *,
    quiet: bool = False,
    curve_points: int = CURVE_POINTS,
    journal: Journal | None = None,
    logs: Logs | None = None,
) -> Fitted:
    """Compile the rules if the method needs that, check the labels, search, and train.

    The validation rows are scored `curve_points` times. It leaves the caller's global state as it was,
    and writes only through `journal` and `logs`.
    """
    problem = with_few_labels(problem, config)
    config = task.settled(config, problem)
    if needs_circuit(config) and not isinstance(problem.rules, Constraint):
        problem.rules = problem.compile() if problem.compile else Constraint.compile(problem.rules)
    check_labels(problem)
    if config.method != "semantic_loss" and not config.loss.entropy and problem.train.y.isnan().all():
        raise ValueError(f"no training row has a label, so the {config.method} method has nothing to learn")
    _check_inputs(problem, unlabelled_rows(problem, config))
    if config.search and not len(problem.valid.x):
        raise ValueError("a search needs validation rows")
    train = partial(_train, task, problem, quiet)
    module, metrics = in_stages(train, config, task.objective, curve_points, journal, logs)
    module.keep_encoder(problem.encoder)
    return Fitted(module.eval(), metrics)


def _train(task: Task, problem: Problem, quiet: bool, config: Config, stage: Stage) -> Fitted:
    with seeded(config.seed, accelerator(config)):
        settings, module = config.trainer, RuleModule(config, problem.layout, problem.rules, task)
        train = problem.train.join(problem.valid) if settings.refit else problem.train
        rows = [
            *(problem.epoch_rows or range(len(problem.train.x))),
            *range(len(problem.train.x), len(train.x)),
        ]
        unlabelled = unlabelled_rows(problem, config)
        batches = RowBatches(config, train, rows, unlabelled, problem.images_per_row)
        module.prepare(train, problem, batches)
        valid = Validation(
            partial(evaluate, task, module, problem.valid),
            partial(_batches, problem.valid, max(settings.batch_size, _LOSS_ROWS)),
        )
        validates = len(problem.valid.x) > 0 and not settings.refit
        # Decoding with MaxSAT is too slow for a whole curve.
        points = min(stage.curve_points, 1) if config.loss.in_parts else stage.curve_points
        monitor = Monitor(config, valid if validates else None, points, quiet, stage.logs)
        metrics = run_epochs(module, batches, config, monitor, stage.resuming, task.callbacks(train))
    if module.calibration is not None or module.forest is not None:
        module.refine(train)
        if "valid" in metrics:
            metrics["valid"] = monitor.scores()
    metrics["rows"] = {"labelled": len(train.x), "unlabelled": 0 if unlabelled is None else len(unlabelled)}
    if module.ramp is not None:
        metrics["semantic_weight"] = module.ramp.full_weight
    module.finish()
    return Fitted(module, metrics)


def _batches(split: Split, size: int) -> Iterator[tuple[Split, int]]:
    for numbers in torch.arange(len(split.x)).split(size):
        yield split.take(numbers), len(numbers)


def check_labels(problem: Problem) -> None:
    """A label that breaks the rules would have infinite loss under the SPL, and mislead the other methods."""
    if not len(problem.train.x):
        raise ValueError("there are no training rows")
    for name, (x, y, _) in (("training", problem.train), ("validation", problem.valid)):
        pieces = (slice(first, first + _CHECKED_ROWS) for first in range(0, max(len(y), 1), _CHECKED_ROWS))
        kept = [
            problem.rules.satisfied(y[rows], problem.layout.inputs_in(select(x, rows))) for rows in pieces
        ]
        broken = (~torch.cat(kept)).nonzero().flatten()
        if len(broken):
            shown = problem.rules.violations(y[broken[:10]], problem.layout.inputs_in(x[broken[:10]]))
            lines = "".join(
                f"\n  row {row}: {'; '.join(rules[:3])}"
                for row, rules in zip(broken.tolist(), shown, strict=False)
            )
            raise ValueError(f"the labels of {len(broken)} {name} rows break the rules:{lines}")


def _check_inputs(problem: Problem, unlabelled: Features | None) -> None:
    """A row whose inputs leave no valid labels would have an infinite semantic loss."""
    if unlabelled is None or (given := problem.layout.inputs_in(unlabelled)) is None:
        return
    distinct, rows = np.unique(given.numpy(), axis=0, return_index=True)
    for inputs, numbers in zip(
        torch.from_numpy(distinct).split(_CHECKED_ROWS),
        torch.from_numpy(rows).split(_CHECKED_ROWS),
        strict=True,
    ):
        unknown = torch.full((len(inputs), len(problem.rules.outputs)), math.nan)
        if (is_broken := ~problem.rules.satisfied(unknown, inputs)).any():
            rules = "; ".join(problem.rules.violations(unknown[:1], inputs[is_broken][:1])[0][:3])
            raise ValueError(
                f"no labels keep the rules in unlabelled row {int(numbers[is_broken][0]) + 1}: {rules}"
            )


def evaluate(task: Task, module: RuleModule, split: Split) -> dict[str, float]:
    """Fractions over the split. Unknown labels, and rows with none known, are left out."""
    states, probabilities = module.predict(split.x)
    known, consistent = ~split.y.isnan(), module.consistent(split.x, states)
    wrong = (states != split.y) & known
    shared = {
        "exact_match": (~wrong.any(1))[known.any(1)].double().mean().item(),
        "hamming_accuracy": (~wrong)[known].double().mean().item(),
        "consistent": consistent.double().mean().item(),
    }
    own = task.metrics(split, module.rules.outputs, states, probabilities, consistent)
    return {name: value for name, value in (shared | own).items() if not math.isnan(value)}
