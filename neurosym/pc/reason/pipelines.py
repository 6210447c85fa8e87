"""What a fitted estimator sees in each state of a model's variables, through any transformers before it."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from neurosym.frames import as_state
from neurosym.names import listing
from neurosym.pc.feature_names import feature_names, features_in
from neurosym.pc.learn.statistics import Array
from neurosym.states import Discrete, State
from neurosym.variables import Variables

_RANDOM_PROBES = 1024


class Feature(NamedTuple):
    variable: int
    values: Array  # in each of its states


def steps_of(estimator: BaseEstimator) -> list[BaseEstimator]:
    """The transformers of a pipeline or of a search's best one, and last the estimator that predicts."""
    if hasattr(estimator, "best_estimator_"):
        return steps_of(estimator.best_estimator_)
    if isinstance(estimator, Pipeline):
        return [*_transformers(estimator.steps[:-1]), *steps_of(estimator.steps[-1][1])]
    if not isinstance(estimator, BaseEstimator):
        raise TypeError(f"expected a circuit or a scikit-learn estimator, got {type(estimator).__name__}")
    check_is_fitted(estimator)
    return [estimator]


def _transformers(steps: Sequence[tuple[str, object]]) -> list[BaseEstimator]:
    return [step for _, step in steps if hasattr(step, "transform")]


def features_of(steps: Sequence[BaseEstimator], variables: Variables) -> list[Feature]:
    """The features of the last step."""
    numbers, state_values = features_in(steps[0], variables)
    met = {name: variables.domains[name] for name in (variables.names[number] for number in numbers)}
    domains = {name: domain for name, domain in met.items() if isinstance(domain, Discrete)}
    by_name, is_pipeline = list(domains) == feature_names(steps[0]), len(steps) > 1
    if not by_name:
        _warn_of_positions(domains, reads_words=is_pipeline)
    if not is_pipeline:
        return list(map(Feature, numbers, state_values))
    if by_name:
        originals = dict(_categories(steps))
        state_values = [_as_fitted(domain, originals) for domain in domains.values()]
    return [Feature(numbers[column], values) for column, values in _transformed(steps, state_values)]


def _warn_of_positions(domains: dict[str, Discrete], reads_words: bool) -> None:
    def may_be_misread(domain: Discrete) -> bool:
        if any(isinstance(state, str) for state in domain.states):
            return reads_words
        return domain.states != list(range(domain.size))

    if doubtful := [name for name, domain in domains.items() if may_be_misread(domain)]:
        warnings.warn(
            f"the predictor lacks the model's names, so it gets the positions of the states of "
            f"{listing(doubtful)}; to give it the states themselves, fit it on a DataFrame",
            stacklevel=2,
        )


def _categories(steps: Sequence[BaseEstimator]) -> Iterator[tuple[State, object]]:
    """The encoders' categories that a model knows only by their text, such as the intervals of `pd.cut`."""
    for step in steps:
        for categories in getattr(step, "categories_", ()):
            yield from ((as_state(each), each) for each in categories if isinstance(as_state(each), str))
        for holder in ("steps", "transformers_", "transformer_list"):
            yield from _categories([member[1] for member in getattr(step, holder, ())])


def _as_fitted(domain: Discrete, originals: dict[State, object]) -> Array:
    if domain.array.dtype != object:
        return domain.array
    return np.array([originals.get(state, state) for state in domain.states], object)


def _transformed(steps: Sequence[BaseEstimator], states: list[Array]) -> list[tuple[int, Array]]:
    """For each output of the transformers, the column that it depends on, and its value in each state.

    In a sweep, some columns go through their states. There is one for each bit of a column's number, so
    the sweeps that move an output spell its column. Random rows then show whether others matter too.
    """
    sizes, columns = np.array(list(map(len, states))), np.arange(len(states))
    sweep = np.minimum.outer(np.arange(sizes.max()), sizes - 1)
    table = _outputs(steps, states, sweep)
    owners = np.zeros(table.shape[1], int)
    for bit in range((len(states) - 1).bit_length()):
        moved = _outputs(steps, states, sweep * (columns >> bit & 1))
        owners |= (moved != moved[0]).any(0) << bit
    owners = owners.clip(max=len(states) - 1)
    rows = np.random.default_rng(0).integers(sizes, size=(_RANDOM_PROBES, len(states)))
    if not np.allclose(_outputs(steps, states, rows), np.take_along_axis(table, rows[:, owners], 0), atol=0):
        raise ValueError(
            "each feature that a pipeline makes must come from one column, as with scalers and encoders, "
            f"but {listing([type(step).__name__ for step in steps[:-1]])} mix columns"
        )
    return [(owner, table[: sizes[owner], output]) for output, owner in enumerate(owners.tolist())]


def _outputs(steps: Sequence[BaseEstimator], states: list[Array], positions: Array) -> Array:
    """What the last step is given for the positions `(rows, columns)`."""
    names = feature_names(steps[0])
    frame = pd.DataFrame(dict(enumerate(own[at] for own, at in zip(states, positions.T, strict=True))))
    x = frame.set_axis(names, axis=1) if names else frame.to_numpy()
    for step in steps[:-1]:
        x = step.transform(x)
    if sparse.issparse(x) and hasattr(steps[-1], "get_booster"):
        raise ValueError(
            "XGBoost takes a sparse matrix's zeros for gaps: give the encoder sparse_output=False"
        )
    outputs = np.asarray(x.toarray() if sparse.issparse(x) else x, float)
    if not np.isfinite(outputs).all():
        raise ValueError("the pipeline turns some states of the model into NaN or infinity")
    return outputs
