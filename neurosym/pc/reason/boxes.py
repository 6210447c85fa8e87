"""Fitted trees, forests and boosted models as sums of values over boxes."""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble, tree
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from neurosym.pc.learn.statistics import Array

_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BOOSTED = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_BINNED = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
_PROBES = 32
_ROUNDING = 1e-4  # of the largest score. XGBoost adds in float32.
Tree = Any  # a fitted tree's `tree_`
#: For each tested feature, the values in `(low, high]`.
Box = dict[int, tuple[float, float]]
#: A box, and what it adds to each output.
Term = tuple[Box, Array]


class _Splits(NamedTuple):
    """By node, as in a `tree_`. Values up to the threshold go left, and a leaf's left child is negative."""

    children_left: Sequence[int] | Array
    children_right: Sequence[int] | Array
    feature: Sequence[int] | Array
    threshold: Array


def is_forest(estimator: BaseEstimator) -> bool:
    """Whether it is a tree, or the mean of several."""
    return isinstance(estimator, (tree.BaseDecisionTree, *_FORESTS))


def trees_of(estimator: BaseEstimator) -> list[Tree]:
    if not is_forest(estimator):
        raise TypeError(f"expected a decision tree or a forest, got {type(estimator).__name__}")
    check_is_fitted(estimator)
    if estimator.n_outputs_ != 1:
        raise ValueError("trees with several targets are not supported")
    return [member.tree_ for member in getattr(estimator, "estimators_", [estimator])]


def leaves_of(structure: Tree) -> Iterator[tuple[int, Box]]:
    is_leaf = structure.children_left < 0
    return ((node, box) for node, box in _nodes_of(structure) if is_leaf[node])


def _nodes_of(structure: Tree | _Splits) -> Iterator[tuple[int, Box]]:
    """Each node that known values can reach, after its parent."""
    lefts, rights, features, thresholds = (
        np.asarray(getattr(structure, f)).tolist() for f in _Splits._fields
    )
    pending: list[tuple[int, Box]] = [(0, {})]
    while pending:
        node, box = pending.pop()
        yield node, box
        if lefts[node] < 0:
            continue
        feature, threshold = features[node], thresholds[node]
        low, high = box.get(feature, (-math.inf, math.inf))
        pending.append((lefts[node], box | {feature: (low, min(high, threshold))}))
        if threshold < math.inf:  # Otherwise only missing values go right, and those are summed out.
            pending.append((rights[node], box | {feature: (max(low, threshold), high)}))


def _steps_of(structure: Tree | _Splits, values: Array) -> Iterator[Term]:
    """A tree with the leaves' `values` `(nodes, outputs)`, as what each turn to the right changes.

    Those boxes test fewer features than the leaves' do, and more of them recur among the trees.
    """
    lefts, rights = np.asarray(structure.children_left), np.asarray(structure.children_right)
    leftmost, inner = np.arange(len(lefts)), lefts >= 0
    while (is_above := inner[leftmost]).any():
        leftmost[is_above] = lefts[leftmost[is_above]]
    changes = values[leftmost]
    changes[rights[inner]] -= values[leftmost[inner]]
    left_children = set(lefts.tolist())
    return ((box, changes[node]) for node, box in _nodes_of(structure) if node not in left_children)


def reads_float32(estimator: BaseEstimator) -> bool:
    """Whether it rounds its features, which decides the side of one that equals a threshold."""
    return not isinstance(estimator, _BINNED)


def terms_of(estimator: BaseEstimator) -> list[Term]:
    """They add up to the prediction; or a forest's class probabilities, or a boosted classifier's logits."""
    if is_forest(estimator):
        trees = trees_of(estimator)
        return [term for each in trees for term in _steps_of(each, each.value[:, 0] / len(trees))]
    if not isinstance(estimator, _BOOSTED + _BINNED) and not hasattr(estimator, "get_booster"):
        raise TypeError(
            "expected a circuit, a linear model, a decision tree, a forest or gradient boosting, "
            f"got {type(estimator).__name__}"
        )
    members = list(_boosted_trees(estimator))
    outputs = np.eye(1 + max(output for _, _, output in members))
    terms = [
        term
        for splits, values, output in members
        for term in _steps_of(splits, np.outer(values, outputs[output]))
    ]
    return [*terms, ({}, _base_scores(estimator, terms))]


def _boosted_trees(estimator: BaseEstimator) -> Iterator[tuple[Tree | _Splits, Array, int]]:
    """Each tree, its value at each node, and the output that it adds to."""
    if isinstance(estimator, _BOOSTED):
        for (_, output), member in np.ndenumerate(estimator.estimators_):
            yield member.tree_, estimator.learning_rate * member.tree_.value[:, 0, 0], output
    elif isinstance(estimator, _BINNED):
        _refuse_categories(estimator.is_categorical_ is not None)
        for stage in estimator._predictors:  # scikit-learn has no public view of them.
            for output, nodes in enumerate(member.nodes for member in stage):
                left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(int))
                yield (
                    _Splits(left, nodes["right"], nodes["feature_idx"], nodes["num_threshold"]),
                    nodes["value"],
                    output,
                )
    else:
        yield from _xgboost_trees(estimator)


def _xgboost_trees(estimator: BaseEstimator) -> Iterator[tuple[_Splits, Array, int]]:
    booster = estimator.get_booster()
    if hasattr(estimator, "best_iteration"):
        booster = booster[: estimator.best_iteration + 1]
    described = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    if described["name"] != "gbtree":
        raise ValueError(f"XGBoost's booster must be 'gbtree', not {described['name']!r}")
    for member, output in zip(described["model"]["trees"], described["model"]["tree_info"], strict=True):
        _refuse_categories(any(member["split_type"]))
        numbers = np.array(member["split_conditions"], np.float32)  # A leaf's is its value.
        just_below = np.nextafter(numbers, np.float32(-math.inf))
        splits = _Splits(
            member["left_children"],
            member["right_children"],
            member["split_indices"],
            just_below.astype(float),
        )
        yield splits, numbers.astype(float), output


def _refuse_categories(has_categories: bool) -> None:
    if has_categories:
        raise ValueError("splits on sets of categories are not supported; fit on the categories' numbers")


def _base_scores(estimator: BaseEstimator, terms: list[Term]) -> Array:
    """What the estimator adds to its trees. If that varies, it is no plain sum of them."""
    probes = np.zeros((_PROBES, estimator.n_features_in_), np.float32)
    for probe, place in zip(probes[1:], np.linspace(0, len(terms) - 1, _PROBES - 1).astype(int), strict=True):
        for feature, (low, high) in terms[place][0].items():
            probe[feature] = high - min(high - low, 1) / 2 if high < math.inf else max(low, 0) + 1
    scores = raw_scores(estimator, probes)
    tests = [
        (term, feature, *bounds) for term, (box, _) in enumerate(terms) for feature, bounds in box.items()
    ]
    owners, features, lows, highs = np.reshape(tests, (-1, 4)).T
    tested = probes[:, features.astype(int)].astype(float)
    fails = (tested <= lows) | (tested > highs)
    is_inside = np.array([np.bincount(owners[own].astype(int), minlength=len(terms)) == 0 for own in fails])
    rest = scores - is_inside @ np.array([values for _, values in terms])
    if np.ptp(rest, axis=0).max() > _ROUNDING * np.abs(scores).max():
        raise ValueError(
            f"this {type(estimator).__name__} does not predict a constant plus the sum of its trees, as "
            "happens with a link function, an `init` model, or a number that stands for missing values"
        )
    return rest.mean(0)


def raw_scores(estimator: BaseEstimator, x: Array) -> Array:
    """A regressor's predictions or a classifier's logits, `(rows, outputs)`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        if not is_classifier(estimator):
            scores = estimator.predict(x)
        elif hasattr(estimator, "get_booster"):
            scores = estimator.predict(x, output_margin=True)
        else:
            scores = estimator.decision_function(x)
    return np.array(scores, float).reshape(len(x), -1)
