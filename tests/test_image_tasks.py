"""The tasks on MNIST's images, with small stand-ins for its files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from test_resuming import assert_alike, stopping

import neurosym as ns
from neurosym.cli import main
from neurosym.training.checkpoint import load_module
from neurosym.training.distortion import Changes, Distortion
from neurosym.training.monitor import Monitor
from neurosym.training.parsing import resolve
from neurosym.training.rule_loss import RuleLoss
from neurosym.training.tasks import addition, semi_supervised, sudoku

SMALL = ["--model.channels=[8,8,16]", "--model.hidden=[32]"]


def bars(name, train=True):
    """A class is a number of bright rows, which no distortion hides for long."""
    classes = torch.randint(10, (600 if train else 100,), generator=torch.Generator().manual_seed(int(train)))
    is_bright = (torch.arange(28) - 13.5).abs() < 1.3 * (classes[:, None] + 1)
    return 255 * is_bright[..., None].expand(-1, -1, 28).byte(), classes


@pytest.fixture(autouse=True)
def images(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for task in (addition, semi_supervised, sudoku):
        monkeypatch.setattr(task, "load_images", bars)
        monkeypatch.setattr(task, "VALIDATION_IMAGES", 100)
    monkeypatch.setattr(semi_supervised, "_EPOCH", 100)
    monkeypatch.setattr(sudoku, "_SCORED_PUZZLES", 20)
    monkeypatch.setattr(sudoku, "_EPOCH", 10)


def run(*words):
    assert main(["run", *words, *SMALL, "--out=out"]) == 0
    return json.loads(Path("out/metrics.json").read_text())


def number(digits):
    return int("".join(str(int(digit)) for digit in digits))


def test_sums_are_those_of_whole_numbers_and_no_digit_is_a_label():
    problem = addition.TASK.load(resolve("addition", ["--data.digits=25"]))
    assert [len(split.x) for split in (problem.train, problem.valid, problem.test)] == [10, 2, 2]
    whole = problem.train.join(problem.valid)
    sums, digits = whole.extra[:, :26], whole.extra[:, 26:]
    assert [number(row) for row in sums] == [number(row[:25]) + number(row[25:]) for row in digits]
    assert (
        problem.clues.satisfied(digits, sums).all()
        and not problem.clues.satisfied(digits, sums.roll(1, 0)).any()
    )
    assert whole.y.isnan().all()


@pytest.mark.parametrize(("digits", "epochs", "sums"), [(4, 30, 16), (15, 15, 4)])
def test_the_schedule_of_addition_follows_the_length(digits, epochs, sums):
    config = resolve("addition", [f"--data.digits={digits}"])
    trainer = addition.TASK.settled(config, addition.TASK.load(config)).trainer
    assert (trainer.epochs, trainer.batch_size) == (epochs, sums)


def test_addition_learns_digits_from_sums_and_predicts_without_them(monkeypatch, capsys):
    monkeypatch.setattr(addition, "_CHANGES", Changes(0, 0))
    scores = run("addition", "--data.digits=1", "--trainer.batch_size=16", "--trainer.epochs=6")["test"]
    assert scores["sum_accuracy"] > 0.8
    images, classes = bars("mnist", train=False)
    predicted = ns.predict("out", images.view(-1, 2, 28, 28))[["a[1]", "b[1]"]].to_numpy(int)
    assert np.mean(predicted.ravel() == classes.numpy()) == pytest.approx(scores["digit_accuracy"])
    assert main(["run", "addition", "--method=spl"]) == 1
    assert "learnt by semantic_loss, not by spl" in capsys.readouterr().err

    assert main(["export", "out", "--formats", "pt2"]) == 0
    exported = torch.export.load("out/export/model.pt2").module()(images.view(-1, 2, 28, 28).float())[0]
    assert exported.tolist() == predicted.tolist()

    # With every digit off by five, the sums alone show the way back.
    module, problem = load_module("out/model.ckpt"), addition.TASK.load(resolve("out/config.yaml"))
    module.rule_loss = RuleLoss(
        module.config.loss, module.layout, module.rules, problem.clues, problem.train.y
    )
    before = module.predict(problem.test.x)[0]
    module.members[0].turn()
    assert torch.equal(module.predict(problem.test.x)[0], (before + 5) % 10)
    for _ in range(2):
        addition.BetterReading(problem.train).on_train_epoch_start(None, module)
        assert torch.equal(module.predict(problem.test.x)[0], before)


def test_each_sudoku_shows_its_givens_and_has_one_solution():
    problem = sudoku.TASK.load(resolve("sudoku", ["--data.givens=5", "--data.unlabelled=1"]))
    x, y, is_given = problem.test
    assert problem.rules.model_count() == 288 and (is_given.sum(1) == 5).all()
    shown = torch.tensor([round(1.3 * (digit + 1)) * 2 for digit in range(1, 5)])[y.long()] * is_given
    assert torch.equal((x[..., 0] > 0).sum(2), shown)
    boards = ns.ConstrainedBernoulli(problem.rules, torch.zeros(20, 64)).condition(
        y.where(is_given, torch.nan)
    )
    torch.testing.assert_close(boards.log_prob(y), torch.zeros(20), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["semantic_loss", "spl"])
def test_sudoku_answers_are_boards(method):
    assert (
        run("sudoku", f"--method={method}", "--data.unlabelled=9", "--trainer.epochs=1")["test"]["consistent"]
        == 1
    )


def test_few_labels_with_two_views():
    metrics = run("semi_supervised", "--data.labels=20", "--trainer.epochs=1")
    assert metrics["rows"] == {"labelled": 20, "unlabelled": 500}
    assert list(ns.predict("out", bars("mnist")[0][:3]))[:10] == list("0123456789")


def test_smoothing_joins_the_two_readings_of_a_digit_at_their_middle():
    network = addition.TASK.network(resolve("addition", SMALL).model, [2, 28, 28], 20).eval()
    last = network.reader.head[-1].requires_grad_(False)
    last.weight.zero_(), last.bias.copy_(9 * (torch.eye(10)[9] + torch.eye(10)[3]))
    network.smooth()
    assert network(torch.zeros(1, 2, 28, 28)).view(2, 10).argmax(1).tolist() == [1, 1]


def test_a_stopped_addition_ends_alike():
    words = ["run", "addition", "--data.digits=10", "--trainer.epochs=2", *SMALL]
    assert main([*words, "--out=whole"]) == 0
    with stopping(Monitor, "on_train_batch_end", 8):
        assert main([*words, "--out=out"]) == 143
    assert main([*words, "--out=out"]) == 0
    assert_alike("out", "whole")


def test_distortions_spare_the_gentle_view_and_without_changes_keep_the_image():
    groups = torch.randint(1, 255, (30, 2, 3, 28, 28), dtype=torch.uint8)
    changed = Distortion(Changes(0, 0, hole=0.3, stroke=0.3, light=0.3), [True, False])(groups)
    torch.testing.assert_close(changed[:, 0], groups[:, 0].float(), atol=0.01, rtol=0)
    assert (changed[:, 1] == 0).flatten(2).any(2).all()
