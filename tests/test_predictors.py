"""Expected predictions of linear and boosted models, against their own predictions on every state."""

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import all_positions
from scipy.stats import sem
from sklearn import ensemble, linear_model, svm
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, Normalizer, OneHotEncoder, PolynomialFeatures, StandardScaler

import neurosym as ns
from neurosym import pc
from neurosym.pc.reason import box_sums

STATES = {"a": [0, 1], "b": [-0.7, 0.1, 7.3], "c": [1, 2, 3, 4], "d": [0, 10]}
FEW = {"max_depth": 3, "random_state": 0}


def xgboost(name, **options):
    return getattr(pytest.importorskip("xgboost"), name)(n_estimators=6, n_jobs=1, **FEW, **options)


ESTIMATORS = {
    "forest": lambda: ensemble.RandomForestRegressor(3, **FEW),
    "ridge": lambda: linear_model.Ridge(),
    "logistic": lambda: linear_model.LogisticRegression(),
    "boosted regressor": lambda: ensemble.GradientBoostingRegressor(n_estimators=6, **FEW),
    "boosted classifier": lambda: ensemble.GradientBoostingClassifier(n_estimators=6, **FEW),
    "binned regressor": lambda: ensemble.HistGradientBoostingRegressor(max_iter=6, **FEW),
    "binned classifier": lambda: ensemble.HistGradientBoostingClassifier(max_iter=6, **FEW),
    "xgboost regressor": lambda: xgboost("XGBRegressor"),
    "xgboost classifier": lambda: xgboost("XGBClassifier"),
}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({name: rng.choice(states, 300) for name, states in STATES.items()})
    x["a"] = np.where(rng.random(300) < 0.8, x["d"] > 0, x["a"]).astype(int)
    return x, x["a"] * x["c"] + x["b"] / 3 + rng.random(300)


def scores(estimator, x):
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(x)
    return (
        estimator.predict(x, output_margin=True)
        if hasattr(estimator, "get_booster")
        else estimator.predict(x)
    )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_two_moments_under_missing_features(name, classes, table):
    x, y = table
    estimator, columns = ESTIMATORS[name](), list("dbca")
    estimator.fit(x[columns], pd.qcut(y, classes, labels=False))
    model = pc.chow_liu(x.astype("category")).double()
    states = all_positions([len(each) for each in STATES.values()])
    outputs = torch.tensor(scores(estimator, model.frame(states).astype(x.dtypes)[columns])).double()
    for evidence in ({}, {"d": 10, "b": 0.1}):
        chances = model(evidence).log_prob(states).exp().detach()
        for moment in (1, 2):
            found = pc.expectation(model(evidence), estimator, moment)
            torch.testing.assert_close(found, chances @ outputs**moment, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_means_agree_with_monte_carlo_under_a_model_without_a_vtree(name, table):
    x, y = table
    torch.manual_seed(0)
    estimator = ESTIMATORS[name]().fit(x, pd.qcut(y, 3, labels=False))
    states = x.astype("category")
    model = pc.mixture(
        [
            pc.chow_liu(states),
            pc.chow_liu(states.apply(np.random.default_rng(1).permutation).astype("category")),
        ]
    )
    rows = [{"a": 1}, {"b": 7.3, "c": 2}, {"d": 0}]
    drawn = model.frame(model(rows).sample((2000,))).astype(x.dtypes)
    outputs = scores(estimator, drawn).reshape(2000, 3, -1).astype(float)
    errors = pc.predict_missing(model, estimator, rows).view(3, -1).numpy() - outputs.mean(0)
    assert not pc.check(model)["structured"]
    assert (np.abs(errors) <= 4.5 * sem(outputs) + 1e-5).all()


@pytest.fixture(scope="module")
def words(table):
    """With a column of words, and one of intervals."""
    x, y = table
    return x.assign(c=x["c"].map(dict(enumerate("wxyz", 1))), e=pd.cut(y, 3)), pd.qcut(y, 3, labels=False)


def encoder(**options):
    one_hot = OneHotEncoder(handle_unknown="ignore", **options)
    return make_column_transformer((one_hot, ["e", "c"]), (StandardScaler(), ["d", "b"]), sparse_threshold=1)


@pytest.mark.parametrize("name", ["forest", "logistic", "binned classifier", "xgboost classifier"])
def test_a_pipeline_is_given_the_states_by_name(name, words, monkeypatch):
    monkeypatch.setattr(box_sums, "_NUMBERS_AT_ONCE", 40)
    x, y = words
    pipeline = make_pipeline(encoder(sparse_output=name == "logistic"), ESTIMATORS[name]()).fit(x, y)
    model = pc.chow_liu(x[list("edcba")].astype("category")).double()
    every = pd.MultiIndex.from_product([x[column].unique() for column in x], names=x.columns).to_frame(False)
    outputs = torch.tensor(scores(pipeline[-1], pipeline[:-1].transform(every))).double()
    rows = [{}, {"c": "x"}, {"d": 10, "b": 0.1}]
    chances = torch.stack([model(row).log_prob(every).exp() for row in rows]).detach()
    for moment in (1, 2):
        found = pc.expectation(model(rows), pipeline, moment)
        torch.testing.assert_close(found, chances @ outputs**moment, rtol=1e-5, atol=1e-5)


def test_many_rows_with_little_known_go_through_a_product(table):
    x, y = table
    model, forest = pc.chow_liu(x.astype("category")), ESTIMATORS["forest"]().fit(x, y)
    circuit, rows = pc.TreeCircuit(forest), x[["d"]][:150].to_dict("records") * 8
    few = pc.predict_missing(model, circuit, rows[:9])
    assert "circuit" not in vars(circuit._form(model))
    torch.testing.assert_close(pc.predict_missing(model, circuit, rows)[:9], few)
    assert "circuit" in vars(circuit._form(model))


def test_a_search_stands_for_its_best_estimator(table):
    x, y = table
    bits = (x > 0).astype(int)
    circuits = GridSearchCV(pc.RegressionCircuit(like=pc.chow_liu(bits)), {"rounds": [1]}, cv=2).fit(bits, y)
    assert np.allclose(pc.predict_missing(pc.chow_liu(bits), circuits, bits[:9]), circuits.predict(bits[:9]))
    search = GridSearchCV(make_pipeline(StandardScaler(), linear_model.Ridge()), {"ridge__alpha": [1]}, cv=2)
    found = pc.predict_missing(pc.chow_liu(x.astype("category")), search.fit(x, y), x[:9])
    assert np.allclose(found, search.predict(x[:9]))


def test_a_tree_circuit_follows_the_states_of_each_model(table):
    x, y = table
    model, forest = pc.chow_liu(x.astype("category")), ESTIMATORS["forest"]().fit(x, y)
    renamed = pc.chow_liu(x.assign(c=x["c"] + 2).astype("category"))
    renamed.circuit, circuit = model.circuit, pc.TreeCircuit(forest)
    means = [pc.expectation(each(), circuit) for each in (model, renamed)]
    assert means[0] != means[1] == pc.expectation(renamed(), forest)


def test_positions_in_place_of_other_numbers_get_a_warning(table):
    x, y = table
    with pytest.warns(UserWarning, match="positions of the states of 'b', 'c'"):
        pc.expectation(pc.chow_liu(x.astype("category"))(), linear_model.Ridge().fit(x.to_numpy(), y))


def test_votes_between_pairs_of_classes_are_not_linear(table):
    x, y = table
    votes = make_pipeline(OneHotEncoder(), svm.SVC(kernel="linear")).fit(x, pd.qcut(y, 3, labels=False))
    with pytest.raises(ValueError, match="not predict a linear function"):
        pc.expectation(pc.chow_liu(x.astype("category"))(), votes)


def test_real_variables_are_named(table):
    x, y = table
    with pytest.raises(ns.IntractableError, match="the real 'b'"):
        pc.expectation(pc.chow_liu(x.assign(b=y))(), linear_model.Ridge().fit(x, y))


def test_xgboost_stops_at_its_best_round(table):
    x, y = table
    estimator = xgboost("XGBRegressor", early_stopping_rounds=2).fit(x, y, eval_set=[(x, -y)], verbose=False)
    found = pc.predict_missing(pc.chow_liu(x.astype("category")), estimator, x[:9])
    assert estimator.best_iteration < 5 and np.allclose(found, estimator.predict(x[:9]), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (linear_model.PoissonRegressor, "not predict a linear function"),
        (lambda: ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=6), "link function"),
        (
            lambda: ensemble.GradientBoostingRegressor(init=linear_model.Ridge(), n_estimators=3),
            "`init` model",
        ),
        (
            lambda: ensemble.HistGradientBoostingRegressor(categorical_features=["c"], max_iter=3),
            "categories",
        ),
        (lambda: xgboost("XGBRegressor", objective="count:poisson"), "link function"),
        (lambda: xgboost("XGBRegressor", booster="gblinear"), "'gbtree'"),
        (lambda: xgboost("XGBRegressor", missing=10), "missing value"),
        (lambda: make_pipeline(Binarizer(), pc.RegressionCircuit(0)), "cannot come in a pipeline"),
        (svm.SVR, "got SVR"),
        (lambda: make_pipeline(PolynomialFeatures(), linear_model.Ridge()), "mix columns"),
        (lambda: make_pipeline(Normalizer(), linear_model.Ridge()), "mix columns"),
        (lambda: make_pipeline(OneHotEncoder(), xgboost("XGBRegressor")), "sparse_output=False"),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s).*not used")
def test_what_is_no_plain_sum_is_refused(make, cause, table):
    x, y = table
    with pytest.raises((ValueError, TypeError), match=cause):
        pc.expectation(pc.chow_liu(x.astype("category"))(), make().fit(x, y + 1))
