"""`fit` as a library calls it, and early stopping."""

import logging
import os
import random
import signal
import warnings

import numpy as np
import pytest
import torch

from neurosym.training.monitor import Monitor
from neurosym.training.parsing import resolve
from neurosym.training.registry import task_named
from neurosym.training.run import evaluate, fit

GRID = ["--data.rows=3", "--data.cols=3", "--data.examples=100", "--model.hidden=[64]"]
OVERFITTING = ["--trainer.epochs=500", "--trainer.lr=0.03", "--trainer.batch_size=16", "--trainer.patience=4"]


def fitted(*settings):
    task, config = task_named("grid"), resolve("grid", [*GRID, *settings])
    problem = task.load(config)
    return *fit(task, config, problem, quiet=True), problem


def global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        [logging.getLogger(name).level for name in ("pytorch_lightning", "lightning_fabric")],
        dict(os.environ),
        list(warnings.filters),
    )


def test_fit_leaves_nothing_behind(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    first = fitted("--trainer.epochs=2")[1]  # Its imports may change the environment.
    torch.rand(1)
    with torch.no_grad():
        before = global_state()
        second = fitted("--trainer.epochs=2")[1]
        assert global_state() == before
    assert first["history"] == second["history"]
    assert capfd.readouterr() == ("", "") and not os.listdir()


def test_ctrl_c_reaches_the_caller_of_fit(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    fitted("--trainer.epochs=1")
    monkeypatch.setattr(Monitor, "on_train_batch_start", interrupt)
    before = global_state()
    with pytest.raises(KeyboardInterrupt):
        fitted("--trainer.epochs=1")
    assert global_state() == before


def test_patience_keeps_the_epoch_with_the_least_validation_loss():
    module, metrics, problem = fitted(*OVERFITTING, "--model.dropout=0.2")
    losses = [point["valid_loss"] for point in metrics["history"]]
    assert metrics["best_epoch"] == np.argmin(losses) + 1 == len(losses) - 4 < 100
    [distribution] = module.distributions(problem.valid.x.to(module.device))
    assert -distribution.log_prob(problem.valid.y).mean().item() == pytest.approx(min(losses), rel=1e-5)
    assert metrics["valid"] == evaluate(task_named("grid"), module, problem.valid)


def test_a_refit_takes_twice_as_many_epochs_as_were_best():
    first, again = fitted(*OVERFITTING)[1], fitted(*OVERFITTING, "--trainer.refit=true")[1]
    assert len(again["history"]) == 2 * again["best_epoch"] == 2 * first["best_epoch"]
    assert again["valid"] == first["valid"]


def test_patience_needs_validation_rows():
    task, config = task_named("grid"), resolve("grid", [*GRID, *OVERFITTING])
    problem = task.load(config)
    problem.valid = problem.valid.take([])
    with pytest.raises(ValueError, match="needs validation rows"):
        fit(task, config, problem)
