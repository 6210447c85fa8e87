"""What a predictor is expected to say under a distribution (Khosravi et al., 2019)."""

import math
from typing import TYPE_CHECKING, TypeAlias

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from neurosym import engine
from neurosym.distributions.circuit_distribution import CircuitDistribution
from neurosym.distributions.solutions import require_solution
from neurosym.engine.phases import characteristic
from neurosym.errors import IntractableError
from neurosym.frames import Values, by_name
from neurosym.names import listing
from neurosym.pc.model import ProbabilisticCircuit
from neurosym.pc.reason.algebra import Function, Predictor, means_by_products

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

AnyPredictor: TypeAlias = "Predictor | BaseEstimator"
_SIGMOID_WIDTH = 12  # Twice this far from zero, a sigmoid is within 1e-10 of 0 or 1.
_HIGHEST_FREQUENCY = 8  # Past it, 1 / sinh(pi t) is below 1e-10.


def _as_circuit(predictor: AnyPredictor) -> Predictor:
    if hasattr(predictor, "functions"):
        return predictor
    from neurosym.pc.reason.forests import TreeCircuit  # scikit-learn takes a second to import.
    from neurosym.pc.reason.linear_models import LinearCircuit
    from neurosym.pc.reason.pipelines import steps_of

    *transformers, last = steps_of(predictor)
    if hasattr(last, "functions"):
        if transformers:
            raise TypeError(
                "a circuit cannot come in a pipeline: fit it and the model on the transformed rows"
            )
        return last
    is_linear = not hasattr(last, "get_booster") and hasattr(last, "coef_")
    return LinearCircuit(predictor) if is_linear else TreeCircuit(predictor)


def _mass_and_evidence(dist: CircuitDistribution) -> tuple[Function, Tensor]:
    (leaves, weights, evidence, form), mixing, _ = dist.parameters
    is_one_model = leaves is None and mixing is None and (weights is None or weights.dim() == 1)
    if reals := [dist.variables.names[column] for column in dist.variables.output_columns.reals]:
        raise IntractableError(
            f"expectations need discrete variables, but the model has the real {listing(reals)}: cut them "
            "into bins or make them categories, for the model and the predictor alike"
        )
    if not is_one_model or form.weight_logits:
        raise IntractableError(
            "expectations need the distribution of a probabilistic circuit over discrete variables"
        )
    logs = torch.zeros(0) if weights is None else weights.detach().cpu()
    evidence = torch.full((dist.circuit.num_variables,), math.nan) if evidence is None else evidence
    return Function.of(dist.circuit.expanded(), dist.variables, logs), evidence.detach().cpu().double()


def expectation(dist: CircuitDistribution, predictor: AnyPredictor, moment: int = 1) -> Tensor:
    """The exact `E[output ** moment]` for each row of a model's distribution, conditioned or not.

    The predictor is a `Function`, a regression circuit, a logistic circuit, or a linear model, tree, forest
    or boosted model, alone or in a pipeline. Trees and forests give class probabilities, and others logits.
    The result is `(*batch,)` in float64, with a last axis if there are several outputs.
    """
    if moment < 1 or moment != int(moment):
        raise ValueError(f"moment must be a positive whole number, got {moment}")
    mass, evidence = _mass_and_evidence(dist)
    total = mass.term_logs(evidence)[0]
    circuit, rows = _as_circuit(predictor), evidence.reshape(-1, evidence.shape[-1])
    if moment == 1 and hasattr(circuit, "means"):
        means = circuit.means(dist, mass, rows)
    else:
        powers = (output.over(dist.variables) ** moment for output in circuit.functions(dist))
        means = means_by_products(mass, powers, rows)
    return require_solution(means.reshape(*total.shape, means.shape[1]), total).squeeze(-1)


def _expected_sigmoid(dist: CircuitDistribution, logit: Function) -> Tensor:
    """By `sigmoid(z) = 1/2 + the integral of sin(t z) / sinh(pi t) over t > 0`.

    The midpoint rule is exact to rounding once its step resolves the largest logit.
    """
    (mass, evidence), terms = _mass_and_evidence(dist), logit.exp().over(dist.variables)
    own = terms.log_weights[0]
    extremes = engine.best_state(terms.circuit, engine.Factors(None, torch.stack([own, -own])))[0]
    step = math.pi / (float(extremes.abs().max()) + _SIGMOID_WIDTH)
    frequencies = torch.arange(step / 2, _HIGHEST_FREQUENCY, step, dtype=torch.float64)
    joint = mass * terms**0
    angles = torch.cat([torch.zeros_like(mass.log_weights[0]), own])
    factors = engine.Factors(None, joint.log_weights, evidence.reshape(-1, evidence.shape[-1]))
    total, waves = characteristic(joint.circuit, factors, angles, frequencies)
    expected = 0.5 + step * waves.imag @ (math.pi * frequencies).sinh().reciprocal()
    return require_solution(expected, total).clamp(0, 1).view(dist.batch_shape)


def taylor_probability(
    dist: CircuitDistribution, classifier: AnyPredictor, order: int | None = None
) -> Tensor:
    """The expected probability of the second class under a logistic circuit, exact to 1e-9 by default.

    With an `order`, it is the Taylor polynomial around the expected logit, which is good only if the logit
    varies little. For more than two classes `order` must be 1: the probabilities of the expected logits.
    """
    if not hasattr(classifier, "probabilities_of"):
        raise TypeError(
            "this needs a logistic circuit; `expectation` gives a forest's probabilities, and others' logits"
        )
    logits = classifier.functions(dist)
    if order is None and len(logits) == 1:
        return _expected_sigmoid(dist, logits[0])
    mean = expectation(dist, classifier)
    if order is None or len(logits) > 1:
        if order != 1:
            raise IntractableError("with more than two classes, only order=1 is available")
        return classifier.probabilities_of(mean)
    moments = [torch.ones_like(mean), mean, *(expectation(dist, classifier, k) for k in range(2, order + 1))]
    total, derivative = mean.sigmoid(), Polynomial([0, 1])  # Each derivative is a polynomial in the sigmoid.
    for k in range(1, order + 1):
        derivative = derivative.deriv() * Polynomial([0, 1, -1])
        central = sum(math.comb(k, j) * moments[j] * (-mean) ** (k - j) for j in range(k + 1))
        total = total + torch.as_tensor(derivative(mean.sigmoid().numpy())) * central / math.factorial(k)
    return total.clamp(0, 1)


def predict_missing(model: ProbabilisticCircuit, predictor: AnyPredictor, x: Values) -> Tensor:
    """The expected output for rows in which NaN marks a missing feature."""
    return expectation(model(x), predictor)


def group_gap(model: ProbabilisticCircuit, predictor: AnyPredictor, first: Values, second: Values) -> Tensor:
    """How much higher the expected output is given one piece of evidence than given another."""
    return expectation(model(first), predictor) - expectation(model(second), predictor)


def sufficient_explanation(
    model: ProbabilisticCircuit,
    predictor: AnyPredictor,
    row: Values,
    *,
    threshold: float | None = None,
    margin: float = 0.0,
    output: int = -1,
) -> list[int] | list[str]:
    """Few features whose values alone keep the expected prediction as it is for the whole row.

    By default, a classifier's own class stays ahead of all others, and any other output keeps its sign.
    With a `threshold`, that `output` stays on the row's side of it. Either holds by `margin`, or by as much
    as for the row if that is less. The search is greedy (after Wang et al., 2021): no feature of the result
    can be dropped, but a smaller set may exist. Features come as names if the row has names.
    """
    has_names, predictor = by_name(row) is not None, _as_circuit(predictor)
    values = model.encode(row).cpu().double().flatten()

    def outputs(subsets: list[list[int]]) -> Tensor:
        evidence = torch.full((len(subsets), len(values)), math.nan).double()
        for line, subset in zip(evidence, subsets, strict=True):
            line[subset] = values[subset]
        return expectation(model(evidence), predictor).view(len(subsets), -1)

    unused, chosen = (~values.isnan()).nonzero().flatten().tolist(), list[int]()
    whole = outputs([unused])[0]
    is_own_class = torch.arange(len(whole)) == whole.argmax()

    def leads(subsets: list[list[int]]) -> Tensor:
        scores = outputs(subsets)
        if threshold is None and len(whole) > 1:
            return scores[:, is_own_class][:, 0] - scores[:, ~is_own_class].amax(1)
        return scores[:, output] - (threshold or 0)

    own, lead = leads([unused, []]).tolist()
    side, needed = math.copysign(1, own), min(margin, abs(own)) - 1e-9 * abs(own) if margin else 0
    while unused and side * lead <= needed:
        options = leads([[*chosen, feature] for feature in unused])
        chosen.append(unused.pop(best := int((side * options).argmax())))
        lead = float(options[best])
    while (
        chosen
        and (options := side * leads([[f for f in chosen if f != dropped] for dropped in chosen])).max()
        > needed
    ):
        chosen.pop(int(options.argmax()))
    return [model.names[feature] for feature in sorted(chosen)] if has_names else sorted(chosen)
