"""The density of a generative forest, against integrals, a closed form and its circuits."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from neurosym import pc
from neurosym.pc.reason import forests


@pytest.fixture(scope="module")
def flowers():
    x, y = load_iris(return_X_y=True, as_frame=True)
    x = x.iloc[:, [0, 2]].set_axis(["sepal", "petal"], axis=1)
    return x, pc.GenerativeForest(RandomForestClassifier(3, max_depth=3, random_state=0).fit(x, y), x)


def quadrature(column):
    """Points and weights for the whole line. The values are tenths, so densities step at twentieths."""
    inner = np.arange(column.min() - 1, column.max() + 1, 0.05)
    far = np.geomspace(1e-3, 1e6, 250)
    edges = np.concatenate([inner[0] - far[::-1], inner, inner[-1] + far])
    return (edges[1:] + edges[:-1]) / 2, np.diff(edges)


def test_the_density_integrates_to_its_marginals_and_to_one(flowers):
    x, forest = flowers
    (sepals, widths), (petals, lengths) = quadrature(x["sepal"]), quadrature(x["petal"])
    grid = np.stack(np.meshgrid(sepals, petals, indexing="ij"), -1).reshape(-1, 2)
    of_sepals = np.exp(forest.score_samples(grid)).reshape(len(sepals), -1) @ lengths
    summed_out = forest.score_samples(pd.DataFrame({"petal": np.nan, "sepal": sepals}))
    np.testing.assert_allclose(of_sepals, np.exp(summed_out), rtol=1e-3)
    assert of_sepals @ widths == approx(1, abs=1e-4)
    assert forest.score_samples([[np.nan, np.nan]]) == approx(0, abs=1e-12)


def test_a_stump_in_closed_form():
    x, y = np.array([[0, 0]] * 5 + [[0, 1]] + [[1, 1]] * 2), [0] * 6 + [1] * 2
    stump = DecisionTreeClassifier(max_depth=1).fit(x, y)
    forest = pc.GenerativeForest(stump, x, pseudocount=1e-9)
    rows = [[0, 0], [0, 1], [1, 1], [np.nan, 1], [1, 0]]
    assert np.exp(forest.score_samples(rows)) == approx([5 / 8, 1 / 8, 2 / 8, 3 / 8, 0], abs=1e-8)
    assert forest.predict_proba([[np.nan, 1]])[0] == approx([1 / 3, 2 / 3])


def test_the_circuits_are_the_same_models(flowers):
    x, forest = flowers
    rows = x[::10].mask(np.random.default_rng(0).random((15, 2)) < 0.4)
    evidence = torch.tensor(np.pad(forest.bins(rows), [(0, 0), (0, 1)], constant_values=np.nan))
    with torch.no_grad():
        classes = np.mean([model.marginals(evidence)["class"].numpy() for model in forest.models], 0)
        of_bins = forest.model.marginals()["petal"].numpy()
    np.testing.assert_allclose(forest.predict_proba(rows), classes, atol=1e-10)
    petals, lengths = quadrature(x["petal"])
    line = pd.DataFrame({"sepal": np.nan, "petal": petals})
    masses = np.bincount(forest.bins(line)[:, 1].astype(int), np.exp(forest.score_samples(line)) * lengths)
    np.testing.assert_allclose(masses, of_bins, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"max_leaf_nodes": 20}, {"ccp_alpha": 0.005}])
def test_deep_trees_with_gaps_agree_with_their_circuits(options, monkeypatch):
    monkeypatch.setattr(forests, "MOST_ROWS", 16)
    rng = np.random.default_rng(0)
    x, y = rng.integers(6, size=(150, 3)).astype(float), rng.integers(3, size=150)
    estimator = RandomForestClassifier(3, random_state=0, **options).fit(x, y)
    forest = pc.GenerativeForest(estimator, x)
    rows = np.where(rng.random((70, 3)) < 0.4, np.nan, x[:70])
    rows[:16] = np.nan  # A whole block goes both ways at every node.
    evidence = torch.tensor(np.pad(forest.bins(rows), [(0, 0), (0, 1)], constant_values=np.nan))
    with torch.no_grad():
        classes = np.mean([model.marginals(evidence)["x4"].numpy() for model in forest.models], 0)
        log_masses = forest.model(evidence).log_partition.numpy()
    np.testing.assert_allclose(forest.predict_proba(rows), classes, atol=1e-10)
    # Within a bin the density is even, but for the outer two, which hold the tails.
    log_volumes = np.zeros(len(rows))
    for cuts, bins in zip(forest.cuts, forest.bins(rows).T, strict=True):
        widths, is_known = np.diff([-np.inf, *cuts, np.inf]), ~np.isnan(bins)
        log_volumes[is_known] += np.log(widths[bins[is_known].astype(int)])
    is_inner = np.isfinite(log_volumes)
    assert is_inner.sum() > 35
    log_densities = (log_masses - log_volumes)[is_inner]
    np.testing.assert_allclose(forest.score_samples(rows)[is_inner], log_densities, atol=1e-10)


def test_odd_rows_score_lower_the_further_they_lie(flowers):
    x, forest = flowers
    odd = forest.score_samples(pd.DataFrame({"sepal": [7.7, 20, 1e9, np.inf], "petal": 1.4}))
    assert all(a > b for a, b in itertools.pairwise([np.quantile(forest.score_samples(x), 0.02), *odd]))


def test_constant_empty_and_nullable_columns():
    x = pd.DataFrame({"a": pd.array([1, 2, None, 4], "Int64"), "b": 3.0, "c": np.nan})
    forest = pc.GenerativeForest(RandomForestClassifier(3, random_state=0).fit(x, [0, 0, 1, 1]), x)
    assert np.isfinite(forest.score_samples(x.assign(c=1))).all() and len(forest.models) == 3
    assert forest.score_samples(x[:0]).shape == (0,)
    with pytest.raises(ValueError, match="lacks the features 'b'"):
        forest.score_samples(x[["a", "c"]])
    with pytest.raises(ValueError, match="rows of 3 features"):
        forest.score_samples([1, 2, 3])
