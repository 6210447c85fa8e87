"""One run: check the labels, train, score, and write the results."""

import json
import logging
import math
import time
import warnings
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_only
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor
from torch.utils.data import DataLoader

from neurosym.files import write_file
from neurosym.logic.constraint import Constraint
from neurosym.training.config import Config
from neurosym.training.module import RuleModule, needs_circuit
from neurosym.training.parsing import task_named, to_yaml
from neurosym.training.task import Problem, Split

CHECKPOINT = "model.ckpt"
_CURVE_POINTS = 10


def refuse_used(out: Path) -> None:
    if rank_zero_only.rank == 0 and any(
        (out / name).exists() for name in ("config.yaml", "metrics.json", CHECKPOINT)
    ):  # type: ignore[attr-defined]
        raise FileExistsError(f"{out} already holds a run; choose another --out, or delete it")


@rank_zero_only
def claim(out: Path, config: Config) -> None:
    """Creating the config exclusively keeps two runs that start together out of one folder."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.yaml").touch(exist_ok=False)
    write_file(out / "config.yaml", to_yaml(config))


def run(config: Config, out: Path) -> dict[str, Any]:
    """Train, and write `config.yaml`, `model.ckpt` and `metrics.json` into `out`. Returns the metrics."""
    refuse_used(out)
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    start, settings = time.monotonic(), config.trainer
    pl.seed_everything(config.seed, verbose=False)
    problem = task_named(config.task).load(config)
    rules = problem.rules
    if needs_circuit(config) and not isinstance(rules, Constraint):
        rules = problem.compile() if problem.compile else Constraint.compile(rules)
    module = RuleModule(config, problem.layout, rules)
    check_labels(module, problem)
    train = problem.train.join(problem.valid) if settings.refit else problem.train
    module.prepare(train)

    rows = [*(problem.epoch_rows or range(len(problem.train.x))), *range(len(problem.train.x), len(train.x))]
    # Batch normalisation fails on a last batch of one row.
    lone = len(rows) % settings.batch_size == 1 and len(rows) > 1
    loader = DataLoader(rows, settings.batch_size, shuffle=True, collate_fn=train.take, drop_last=lone)  # type: ignore[arg-type, var-annotated]
    validates = len(problem.valid.x) > 0 and not settings.refit
    monitor = Monitor(problem.valid if validates else None)
    trainer = pl.Trainer(
        accelerator=settings.accelerator
        if settings.accelerator != "auto" or torch.cuda.is_available()
        else "cpu",
        devices=settings.devices,
        precision=settings.precision,
        max_epochs=settings.epochs,
        callbacks=[monitor],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    claim(out, config)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(many workers|LeafSpec)")
            trainer.fit(module, loader)
        trainer.save_checkpoint(out / CHECKPOINT, weights_only=True)
    except BaseException:
        (out / "config.yaml").unlink(missing_ok=True)  # There is no result to protect.
        raise
    metrics: dict[str, Any] = {"valid": monitor.history[-1]["valid"]} if validates else {}
    if trainer.is_global_zero:
        if settings.test and len(problem.test.x):
            metrics["test"] = evaluate(module.to(trainer.strategy.root_device), problem.test)
        metrics |= {
            "seconds": time.monotonic() - start,
            "epoch_seconds": monitor.epoch_seconds,
            "history": monitor.history,
        }
        write_file(out / "metrics.json", json.dumps(metrics, indent=2))
    return metrics


def check_labels(module: RuleModule, problem: Problem) -> None:
    """A label that breaks the rules would have infinite loss under the SPL, and mislead the other methods."""
    if not len(problem.train.x):
        raise ValueError("there are no training rows")
    for name, (x, y, _) in (("training", problem.train), ("validation", problem.valid)):
        broken = (~module.rules.satisfied(y, module.given(x))).nonzero().flatten()
        if len(broken):
            shown = module.rules.violations(y[broken[:10]], module.given(x[broken[:10]]))
            lines = "".join(
                f"\n  row {row}: {'; '.join(rules[:3])}"
                for row, rules in zip(broken.tolist(), shown, strict=False)
            )
            raise ValueError(f"the labels of {len(broken)} {name} rows break the rules:{lines}")


def evaluate(module: RuleModule, split: Split) -> dict[str, float]:
    """Fractions over the split. Unknown labels, and rows with none known, are left out."""
    states, probabilities = module.predict(split.x)
    known, consistent = ~split.y.isnan(), module.consistent(split.x, states)
    wrong = (states != split.y) & known
    shared = {
        "exact_match": (~wrong.any(1))[known.any(1)].double().mean().item(),
        "hamming_accuracy": (~wrong)[known].double().mean().item(),
        "consistent": consistent.double().mean().item(),
    }
    own = task_named(module.config.task).metrics(
        split, module.rules.outputs, states, probabilities, consistent
    )
    return {name: value for name, value in (shared | own).items() if not math.isnan(value)}


class Monitor(pl.Callback):
    """Shows progress, stops on a loss that is not finite, and records the learning curve."""

    def __init__(self, valid: Split | None) -> None:
        self.valid, self.history, self._losses, self._seconds = (
            valid,
            list[dict[str, Any]](),
            list[Tensor](),
            list[float](),
        )

    @property
    def epoch_seconds(self) -> float:
        return sorted(self._seconds)[len(self._seconds) // 2]

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        console = Console(stderr=True, quiet=not trainer.is_global_zero)
        self._progress = Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
        )
        self._bar = self._progress.add_task(module.config.method, total=trainer.estimated_stepping_batches)
        self._progress.start()

    def on_train_epoch_start(self, trainer: pl.Trainer, module: Any) -> None:
        self._losses, self._started = [], time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self._losses.append(outputs["loss"])
        self._progress.advance(self._bar)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        epoch, epochs, loss = (
            trainer.current_epoch + 1,
            module.config.trainer.epochs,
            torch.stack(self._losses).mean().item(),
        )
        self._seconds.append(time.monotonic() - self._started)
        if not math.isfinite(loss):
            raise ValueError(f"the training loss is {loss} in epoch {epoch}; try a lower --trainer.lr")
        self.history.append({"epoch": epoch, "loss": loss})
        self._progress.update(self._bar, description=f"{module.config.method}, loss {loss:.3f}")
        if (epochs - epoch) % math.ceil(epochs / _CURVE_POINTS) == 0:
            if self.valid is not None and (epoch == epochs or not module.config.loss.in_parts):
                self.history[-1]["valid"] = evaluate(module, self.valid)
            if not self._progress.console.is_terminal:
                self._progress.console.print(
                    f"{module.config.method}: epoch {epoch}/{epochs}, loss {loss:.4f}"
                )

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        self._progress.stop()

    def on_exception(self, trainer: pl.Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "_progress"):
            self._progress.stop()
