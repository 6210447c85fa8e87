"""Operations on circuits, and what is built on them, against enumeration."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracle import circuit_values, random_constraint
from pytest import approx
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import neurosym as ns
from neurosym import pc
from neurosym.circuit import Vtree
from neurosym.circuit.product import union
from neurosym.circuit.weighting import latent_tree
from neurosym.pc.checks import all_states
from neurosym.pc.reason import information

STATES = all_states([2] * 6)


def with_random_weights(circuit):
    model = pc.ProbabilisticCircuit.from_edges(circuit, torch.randn(circuit.size).double())
    return model, circuit_values(model.circuit, STATES, model.log_weights().exp()).detach()


def on_one_vtree(seed):
    """With their tables: two deterministic models of full support, one of less, and one with latents."""
    narrow = random_constraint(seed, 6, count=4)[0]
    vtree = Vtree.of(narrow.circuit)
    splits = [random_constraint(seed + k, 6, count=3)[0] for k in (10, 20)]
    halves = [[each.along(narrow.circuit).circuit for each in (split, ~split)] for split in splits]
    full = [union(pair).replace(deterministic=True) for pair in halves]
    return [with_random_weights(circuit) for circuit in (*full, narrow.circuit, latent_tree(vtree, 2))]


@pytest.mark.parametrize("seed", range(4))
def test_operations(seed):
    (p, a), (q, b), (narrow, c), (latent, d) = on_one_vtree(seed)
    f, g, h, k = map(pc.function, (p, q, narrow, latent))
    weights = torch.randn(6).double()
    line = pc.linear(weights, 0.5, like=p)
    for actual, expected in [
        (f + 2 * k - h, a + 2 * d - c),
        (k * h, d * c),
        (k**3, d**3),
        (h**-0.7, torch.where(c > 0, c**-0.7, 0)),
        (k / g, d / b),
        ((3 * h).log(), torch.where(c > 0, (3 * c).log(), 0)),
        ((f.log() - k) ** 2, (a.log() - d) ** 2),
        (line * f, (STATES @ weights + 0.5) * a),
        ((-2 * line).exp(), (-2 * STATES @ weights - 1).exp()),
        (pc.function((k * h).normalized()), d * c / (d @ c)),
    ]:
        torch.testing.assert_close(actual(STATES), expected)
        assert actual.integral() == approx(expected.sum().item())


@pytest.mark.parametrize("seed", range(4))
def test_quantities(seed):
    (p, a), (q, b), (narrow, c), (latent, d) = on_one_vtree(seed)
    entr, (constraint, valid) = torch.special.entr, random_constraint(seed + 5, 6)

    def marginal_entropy(*kept):
        return entr(d.view([2] * 6).sum([v for v in range(6) if v not in kept])).sum()

    for actual, expected in [
        (pc.entropy(narrow), entr(c).sum()),
        (pc.renyi_entropy(narrow, 0.5), 2 * c.sqrt().sum().log()),
        (pc.renyi_entropy(latent, 2), -(d @ d).log()),
        (pc.cross_entropy(latent, q), -d @ b.log()),
        (pc.kl_divergence(narrow, q), torch.xlogy(c, c / b).sum()),
        (pc.alpha_divergence(p, narrow, 0.3), (a**0.3 @ c**0.7).log() / -0.7),
        (pc.alpha_divergence(latent, q, 2), (d**2 / b).sum().log()),
        (pc.itakura_saito_divergence(p, q), (a / b - (a / b).log() - 1).sum()),
        (pc.cauchy_schwarz_divergence(latent, narrow), -(d @ c / (d.norm() * c.norm())).log()),
        (pc.squared_loss(latent, p), (d - a).square().sum()),
        (pc.probability(latent, constraint), d[valid].sum()),
        (
            pc.mutual_information(latent, [0, 3], [4]),
            marginal_entropy(0, 3) + marginal_entropy(4) - marginal_entropy(0, 3, 4),
        ),
    ]:
        assert actual == approx(expected.item(), abs=1e-10)
    assert (
        pc.kl_divergence(p, narrow)
        == pc.alpha_divergence(p, narrow, 2)
        == pc.itakura_saito_divergence(narrow, p)
        == math.inf
    )


def test_mutual_information_of_deterministic_marginals(monkeypatch):
    chain = ns.Constraint.from_clauses([[1, 2], [2, 3], [4, 5], [5, 6]], 6, order=range(1, 7))
    model, _ = with_random_weights(chain.circuit)
    latent, _ = with_random_weights(latent_tree(Vtree.of(chain.circuit), 2))
    listed = pc.mutual_information(model, [0, 1], [0, 1, 2, 3])
    monkeypatch.setattr(information, "_ENUMERATED_STATES", 0)
    assert pc.mutual_information(model, [0, 1], [0, 1, 2, 3]) == approx(listed)
    with pytest.raises(ns.IntractableError, match="not deterministic"):
        pc.mutual_information(latent, [0, 1], [2, 3])


def test_refusals_name_what_is_missing():
    (p, _), _, _, (latent, _) = on_one_vtree(0)
    other = with_random_weights(latent_tree(Vtree.linear([5, 0, 4, 1, 3, 2]), 1))[0]
    f, k = pc.function(p), pc.function(latent)
    for operation, message in [
        (k.log, "deterministic"),
        (lambda: k**0.5, "deterministic"),
        (lambda: f / k, "deterministic"),
        (lambda: (-1 * f).log(), "positive"),
        (f.exp, "linear"),
        (lambda: k * other, "not compatible"),
        (lambda: pc.function(pc.mixture([latent, other])) ** 2, "not compatible"),
        (lambda: f + ns.exactly(1, 3), "same variables"),
        (lambda: pc.function(pc.build(pc.gaussian(0, 0, 1))), "discrete"),
        (lambda: pc.entropy(latent), "not deterministic"),
        (lambda: pc.renyi_entropy(latent, 0.5), "deterministic"),
        (lambda: pc.cross_entropy(p, latent), "deterministic"),
        (lambda: pc.kl_divergence(latent, p), "deterministic"),
        (lambda: pc.alpha_divergence(p, latent, 2), "deterministic"),
        (lambda: pc.itakura_saito_divergence(latent, p), "deterministic"),
        (lambda: pc.cauchy_schwarz_divergence(latent, other), "not compatible"),
        (lambda: pc.squared_loss(latent, other), "not compatible"),
    ]:
        with pytest.raises(ns.IntractableError, match=message):
            operation()


@pytest.fixture(scope="module")
def population():
    torch.manual_seed(0)
    model, table = on_one_vtree(1)[3]
    x = model().sample((1500,)).numpy()
    return model, table, x, 2 * (x[:, 0] != x[:, 1]) - x[:, 4] + x[:, 2] * x[:, 5]


def posterior(table, evidence):
    joint = table * ((evidence[:, None] == STATES) | evidence[:, None].isnan()).all(-1)
    return joint / joint.sum(1, keepdim=True)


EVIDENCE = torch.tensor(
    [[math.nan] * 6, [1, math.nan, math.nan, 0, math.nan, math.nan], [0, 1, 1, 0, 1, 0]]
).double()


@pytest.mark.parametrize("kind", ["regression", "logistic", "classes", "forest", "forest classifier"])
def test_expected_predictions(kind, population):
    model, table, x, y = population
    predictor, output = {
        "regression": (pc.RegressionCircuit(3, 4, like=model, threshold=0), "predict"),
        "logistic": (pc.LogisticCircuit(3, 4, like=model, threshold=0), "decision_function"),
        "classes": (pc.LogisticCircuit(3, 4, like=model, threshold=0), "decision_function"),
        "forest": (RandomForestRegressor(3, max_depth=3, random_state=0), "predict"),
        "forest classifier": (RandomForestClassifier(3, max_depth=3, random_state=0), "predict_proba"),
    }[kind]
    outputs = torch.tensor(
        getattr(predictor.fit(x, y > 0 if kind == "logistic" else y), output)(STATES.numpy())
    )
    for moment in (1, 2, 3):
        torch.testing.assert_close(
            pc.expectation(model(EVIDENCE), predictor, moment), posterior(table, EVIDENCE) @ outputs**moment
        )
    torch.testing.assert_close(pc.expectation(model(), predictor), table @ outputs)
    gap = pc.group_gap(model, predictor, {"x1": 1, "x4": 0}, {})
    torch.testing.assert_close(gap, (posterior(table, EVIDENCE)[1] - table) @ outputs)


def test_the_taylor_approximation(population):
    model, table, x, y = population
    classifier = pc.LogisticCircuit(2, 4, alpha=100, like=model, threshold=0).fit(x, y > 0)
    exact = posterior(table, EVIDENCE) @ torch.tensor(classifier.predict_proba(STATES.numpy())[:, 1])
    errors = [
        (pc.taylor_probability(model(EVIDENCE), classifier, order) - exact).abs().max() for order in (1, 2, 4)
    ]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 2e-3


def test_sufficient_explanations(population):
    model, table, *_ = population
    line = pc.linear([3, -2, 0.1, 0, 1, 0.2], -1, like=model)
    weights = torch.tensor([3, -2, 0.1, 0, 1, 0.2]).double()

    def lead(row, kept):
        evidence = torch.where(torch.isin(torch.arange(6), torch.tensor(kept)), row, math.nan)
        return (posterior(table, evidence[None]) @ (STATES @ weights - 1) * (row @ weights - 1).sign()).item()

    for row in STATES[(STATES @ weights - 1).abs() > 0.6][::3]:
        kept = pc.sufficient_explanation(model, line, row, margin=0.5)
        assert lead(row, kept) > 0.5 - 1e-6 and len(kept) <= 3
        assert all(
            lead(row, list(fewer)) <= 0.5
            for fewer in itertools.combinations(kept, max(len(kept) - 1, 0))
            if kept
        )


def test_without_splits_the_circuits_are_linear_models():
    rng = np.random.default_rng(0)
    x = rng.random((500, 5))
    y = x @ rng.normal(size=5) + 0.3 * rng.normal(size=500)
    # A variable has a term for each value, so the penalty on their difference is half as strong.
    np.testing.assert_allclose(
        pc.RegressionCircuit(0).fit(x, y).predict(x), Ridge(0.5).fit(x, y).predict(x), atol=2e-3
    )
    labels = np.where(y > y.mean(), "high", "low")
    ours = clone(pc.LogisticCircuit(0)).fit(x, labels)
    theirs = LogisticRegression(C=2, tol=1e-8).fit(x, labels)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=2e-3)


@pytest.mark.parametrize("estimator", [pc.LogisticCircuit, pc.RegressionCircuit])
def test_splits_learn_interactions_and_files_keep_them(estimator, population, tmp_path):
    *_, x, y = population
    fitted = estimator(alpha=0.01).fit(x, y)
    assert fitted.score(x, y) > 0.99 > estimator(0).fit(x, y).score(x, y) + 0.1
    pc.write_logistic_circuit(fitted, tmp_path / "a.circuit", tmp_path / "a.vtree")
    loaded = pc.read_logistic_circuit(tmp_path / "a.circuit", tmp_path / "a.vtree")
    real = np.random.default_rng(0).random((50, 6))
    np.testing.assert_allclose(loaded.predict(real), fitted.predict(real), atol=1e-8)
    with pytest.raises(ValueError, match="between 0 and 1"):
        fitted.predict(2 * x)


def test_generative_forests():
    x, y = load_iris(return_X_y=True)
    forest = RandomForestClassifier(5, max_depth=3, random_state=0).fit(x[::2], y[::2])
    generative, test = pc.GenerativeForest(forest, x[::2]), x[1::2].copy()
    np.testing.assert_allclose(generative.predict_proba(test), forest.predict_proba(test), atol=1e-12)
    np.testing.assert_allclose(
        generative.predict_proba(np.full((1, 4), np.nan))[0], generative.model.marginals()["x5"].detach()
    )
    imputed = test.copy()
    test[:, 2:], imputed[:, 2:] = np.nan, x[::2, 2:].mean(0)
    assert (generative.predict(test) == y[1::2]).mean() > max(0.65, forest.score(imputed, y[1::2]))


def test_the_insurance_example(data):
    model = pc.read_psdd(data / "psdd/insurance.psdd", data / "psdd/insurance.vtree")
    cost = pc.read_logistic_circuit(data / "psdd/insurance.circuit", data / "psdd/insurance.vtree")
    groups = [{"x13": 0, "x14": 1}, {"x13": 1, "x14": 0}, {"x7": 0, "x8": 1}]
    assert pc.expectation(model(groups), cost).tolist() == approx(
        [14170.125469, 13196.548926, 31355.326305], rel=1e-6
    )
    assert model(groups[2]).log_partition.exp().item() == approx(0.18403567, rel=1e-6)

    train, x, y = (
        np.loadtxt(data / f"insurance/insurance_{name}.csv", delimiter=",")
        for name in ("train_x", "test_x", "test_y")
    )
    missing = np.random.default_rng(0).random(x.shape) < 0.5
    expected = pc.predict_missing(model, cost, np.where(missing, np.nan, x)).numpy()
    assert np.mean((expected - y) ** 2) < np.mean(
        (cost.predict(np.where(missing, train.mean(0), x)) - y) ** 2
    )
