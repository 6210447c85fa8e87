"""A generative forest's outlier score, beside an isolation forest and a kernel density.

python experiments/forest_outliers.py [--validate] [--leaf 1]

Each method is fitted on half of the normal rows, and scores the other half and the odd ones. Only the
generative forest sees labels. `--validate` uses only the fitted half of each split.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KernelDensity
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from table_sets import validation_split
from timing import hardware, header, line, spread, timed

from neurosym import pc

SEEDS, TREES, MOST_ROWS, TUNING_ROWS = range(3), 100, 10_000, 1000
BANDWIDTHS = [0.1, 0.2, 0.4, 0.6, 0.8, 1.2]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--validate", action="store_true")
parser.add_argument("--leaf", type=int, default=1, help="the fewest rows in a leaf")
options = parser.parse_args()


def tables(seed):
    """Each with its features, its labels, and which rows are odd."""
    for name, load in (("digits", datasets.load_digits), ("wine", datasets.load_wine)):
        x, y = load(return_X_y=True)
        yield f"{name}, an unseen class", x, y, y == seed
    rng = np.random.default_rng(seed)
    adult, _, incomes, _ = validation_split("Adult")
    codes = adult.apply(lambda c: c if pd.api.types.is_numeric_dtype(c) else pd.factorize(c, sort=True)[0])
    adult = codes.to_numpy(float)[:MOST_ROWS], incomes.to_numpy(str)[:MOST_ROWS]
    for name, (x, y) in (("cancer", datasets.load_breast_cancer(return_X_y=True)), ("Adult", adult)):
        is_odd = rng.random(len(x)) < 0.2
        is_swapped = is_odd[:, None] & (rng.random(x.shape) < 0.5)
        yield f"{name}, cells of other rows", np.where(is_swapped, rng.permuted(x, axis=0), x), y, is_odd


def generative_forest(x, y, seed):
    forest = RandomForestClassifier(TREES, min_samples_leaf=options.leaf, random_state=seed)
    return pc.GenerativeForest(forest.fit(x, y), x)


def isolation_forest(x, y, seed):
    return IsolationForest(n_estimators=TREES, random_state=seed).fit(x)


def kernel_density(x, y, seed):
    """Its bandwidth has the best likelihood in cross-validation."""
    search = GridSearchCV(KernelDensity(), {"bandwidth": BANDWIDTHS}, cv=3, refit=False)
    search.fit(StandardScaler().fit(x).transform(x[:TUNING_ROWS]))
    return make_pipeline(StandardScaler(), KernelDensity(**search.best_params_, rtol=1e-4)).fit(x)


generative_forest([[0], [1]], [0, 1], 0).score_samples([[0]])  # It loads the kernel.
results = {}
for seed in SEEDS:
    for name, x, y, is_odd in tables(seed):
        fitted, scored = train_test_split(
            np.arange(len(x)), test_size=0.5, stratify=is_odd, random_state=seed
        )
        if options.validate:
            fitted, scored = train_test_split(
                fitted, test_size=0.3, stratify=is_odd[fitted], random_state=seed
            )
        fitted = fitted[~is_odd[fitted]]
        for method in (
            [generative_forest] if options.validate else [generative_forest, isolation_forest, kernel_density]
        ):
            detector, fitting = timed(method, x[fitted], y[fitted], seed)
            scores, scoring = timed(detector.score_samples, x[scored])
            runs = results.setdefault((name, method.__name__.replace("_", " ")), [])
            runs.append((roc_auc_score(is_odd[scored], -scores), fitting, scoring))

print(hardware())
header("outliers", "method", "AUROC", "fit, CPU s", "score, CPU s")
for names, runs in results.items():
    areas, *seconds = zip(*runs, strict=True)
    line(*names, spread(areas), *(float(np.median(own)) for own in seconds))
