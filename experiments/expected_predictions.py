"""Exact expected predictions under missing features, beside Monte Carlo imputation, on Adult.

python experiments/expected_predictions.py [--rows 100] [--trees 30] [--error 0.01]

Monte Carlo draws the gaps from the same Chow-Liu tree and averages the predictor's own scores. It gets as
many draws as bring its root-mean-square error to `error` standard deviations of the scores of whole rows.
"""

import argparse
import math

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from table_sets import validation_split
from timing import hardware, header, line, timed
from xgboost import XGBClassifier

from neurosym import pc

BINS, DEPTH, MISSING = 10, 4, 0.3
PILOT_DRAWS, DRAWS_AT_ONCE, REPEATS = 100, 100_000, 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=100)
parser.add_argument("--trees", type=int, default=30)
parser.add_argument("--error", type=float, default=0.01)
options = parser.parse_args()


def numbered_states(column):
    is_real = pd.api.types.is_numeric_dtype(column) and column.nunique() > 2 * BINS
    return pd.factorize(pd.cut(column.rank(), BINS) if is_real else column, sort=True)[0]


def predictors(trees):
    """Each with the method that gives what `pc.expectation` averages."""
    logistic = LogisticRegression(max_iter=1000)
    yield logistic, logistic.decision_function
    binned = HistGradientBoostingClassifier(max_iter=trees, max_depth=DEPTH, early_stopping=False)
    yield binned, binned.decision_function
    boosted = XGBClassifier(n_estimators=trees, max_depth=DEPTH, n_jobs=1)
    yield boosted, lambda x: boosted.predict(x, output_margin=True)
    forest = RandomForestClassifier(trees, max_depth=DEPTH, random_state=0)
    yield forest, lambda x: forest.predict_proba(x)[:, 1]


def drawn_scores(model, score, rows, draws):
    """`(draws, rows)`."""
    pieces = []
    for piece in torch.from_numpy(rows).split(max(DRAWS_AT_ONCE // draws, 1)):
        filled = model(piece).sample((draws,)).flatten(0, 1).numpy()
        pieces.append(score(filled).reshape(draws, -1))
    return np.concatenate(pieces, 1)


def median_timed(*call):
    """Each exact call reads the predictor anew."""
    results, seconds = zip(*(timed(*call) for _ in range(REPEATS)), strict=True)
    return results[0], float(np.median(seconds))


torch.manual_seed(0)
train, valid, labels, _ = validation_split("Adult")
states = pd.concat([train, valid]).apply(numbered_states).to_numpy(np.float32)
train, valid, labels = states[: len(train)], states[len(train) :], labels == ">50K"
with_gaps = np.where(np.random.default_rng(0).random(valid.shape) < MISSING, np.nan, valid)
model = pc.chow_liu(train.astype(int))

print(hardware())
header("predictor", "trees", "rows", "exact, s", "Monte Carlo, s", "ratio", "draws", "its error")
for more_trees, more_rows in [(1, 1), (1, 10), (10, 1)]:
    trees, count = more_trees * options.trees, more_rows * options.rows
    for predictor, score in predictors(trees):
        has_trees = not isinstance(predictor, LogisticRegression)
        if not has_trees and more_trees > 1:
            continue
        predictor.fit(train, labels)
        rows, scale = with_gaps[:count], score(valid).std()
        variance = drawn_scores(model, score, rows, PILOT_DRAWS).var(0, ddof=1).mean()
        draws = math.ceil(variance / (options.error * scale) ** 2)
        exact, ours = median_timed(pc.predict_missing, model, predictor, rows)
        scores, theirs = median_timed(drawn_scores, model, score, rows, draws)
        error = np.sqrt(np.mean((scores.mean(0) - exact.view(count, -1)[:, -1].numpy()) ** 2)) / scale
        name = type(predictor).__name__
        line(name, trees if has_trees else "", count, ours, theirs, theirs / ours, draws, float(error))
