"""What improves a hierarchy's probabilities after training: calibration, and random trees."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import average_precision_score

import neurosym as ns
from neurosym.cli import main
from neurosym.training import forest
from neurosym.training.calibration import Calibration

DIAMOND = {"b": "a", "c": "a", "d": ["b", "c"], "e": "d"}


def test_calibration_finds_the_frequency_of_a_label_whose_parents_come_together():
    layer = ns.TaxonomyLayer(1, DIAMOND)
    y = torch.tensor([[1.0, 1, 1, 1, 0]] * 3_000 + [[1.0, 0, 0, 0, 0]] * 7_000)
    layer.init_bias(y)
    marginals = layer(torch.zeros(len(y), 1)).mean.detach()
    assert marginals[0, 3] == pytest.approx(0.3**2, abs=1e-3)
    calibration = Calibration(layer.taxonomy)
    unknown = torch.full_like(y, torch.nan)
    calibration.fit([*zip(marginals.split(999), y.split(999), strict=True), (marginals / 2, unknown)])
    assert calibration(marginals)[0].tolist() == pytest.approx([1, 0.3, 0.3, 0.3, 0], abs=1e-3)


def test_no_calibrated_label_is_likelier_than_an_ancestor():
    calibration = Calibration(ns.TaxonomyLayer(1, DIAMOND).taxonomy)
    calibration.odds.copy_(torch.tensor([1, 9, 9, 99, 99]))
    marginals = torch.tensor([[0.2, 0.2, 0.1, 0.1, 0.1], [1, 0.5, 0.1, 0.05, 0]])
    expected = torch.tensor([[0.2] * 5, [1, 0.9, 0.5, 0.5, 0]])
    torch.testing.assert_close(calibration(marginals), expected)


@pytest.mark.parametrize("width", [1, 5])
def test_the_forest_against_scikit_learn(monkeypatch, width):
    monkeypatch.setattr(forest, "_VOTERS", 600)  # So each leaf keeps all its rows, about equally often.
    generator = torch.Generator().manual_seed(0)
    x, new = torch.randn(2, 80, 7, generator=generator)
    y = (x[:, :width] + torch.randn(80, width, generator=generator) > 0).float()
    y[0, 0] = torch.nan
    grown, restored = forest.Forest(width), forest.Forest(width)
    grown.grow(x, y, 4, seed=1)
    restored.load_state_dict(grown.state_dict())
    oracle = ExtraTreesRegressor(4, max_features=0.3, min_samples_leaf=3, random_state=1)
    expected = oracle.fit(x[1:].numpy(), y[1:].squeeze(1).numpy()).predict(new.numpy()).reshape(80, width)
    assert restored(new).numpy() == pytest.approx(expected, abs=0.01)


def test_a_forest_of_many_labels_learns_them():
    x = torch.eye(4).repeat(10, 1)
    y = x.repeat(1, 20)
    grown = forest.Forest(80)
    grown.grow(x, y, 3, seed=0)
    assert torch.equal(grown(x), y)


def test_a_run_scores_and_predicts_the_same_probabilities(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(60, 2)).round(2)
    rows = "".join(f"{u},{v},{'c' if u > 0 else 'a' if v > 0 else 'b'}\n" for u, v in x)
    header = "@relation r\n@attribute u numeric\n@attribute v numeric\n"
    Path("a.arff").write_text(f"{header}@attribute y hierarchical root/a,root/b,a/c,b/c\n@data\n{rows}")
    words = ["--data.train=a.arff", "--data.valid=a.arff", "--model.hidden=[4]", "--model.trees=5"]
    assert main(["run", "hmc", *words, "--trainer.epochs=1", "--trainer.refit=false", "--out=run"]) == 0
    predicted = ns.predict("run", pd.DataFrame(x, columns=["u", "v"]))[["p(a)", "p(b)", "p(c)"]].to_numpy()
    u, v = x.T > 0
    score = average_precision_score(np.stack([u | v, u | ~v, u], 1), predicted, average="micro")
    assert (predicted[:, 2] <= predicted[:, :2].min(1)).all()
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["valid"]["auprc"] == pytest.approx(score)
    assert score > metrics["history"][-1]["valid"]["auprc"]  # The curve has the network alone.


def test_both_export():
    x = torch.randn(20, 5, generator=torch.Generator().manual_seed(0))
    both = torch.nn.Sequential(forest.Forest(5), Calibration(ns.TaxonomyLayer(1, DIAMOND).taxonomy))
    both[0].grow(x, (x > 0).float(), 2, seed=0)
    torch.testing.assert_close(torch.export.export(both, (x,)).module()(-x), both(-x))


def test_trees_are_for_hierarchies(tmp_path, capsys):
    words = ["--data.rows=2", "--data.cols=2", "--data.examples=10", "--model.trees=5"]
    assert main(["run", "grid", *words, f"--out={tmp_path / 'out'}"]) == 1
    assert "model.trees needs rules that are a plain hierarchy" in capsys.readouterr().err
