"""`CircuitDistribution`: every query, as a few lines over the engine's passes."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from neurosym import engine
from neurosym.circuit import AnyCircuit
from neurosym.distributions import precision
from neurosym.distributions.encoding import Encoding
from neurosym.distributions.parameters import Parameters
from neurosym.distributions.solutions import require_solution, states_if_any
from neurosym.errors import IntractableError
from neurosym.frames import Values
from neurosym.tensors import broadcast, inspectable, is_traced, same_shape
from neurosym.variables import Variables

MAX_RANKED_VALUES = 1 << 30
_RANKED_UNCOUNTED = 1024  # For more, it pays to count the states first.
_EXACT_CANDIDATES = 3
_MOST_COPIED = 1 << 24
_CHOICES_SEARCHED = 8  # in each component, where the best choice of edges need not be the best state
_Query = Callable[["CircuitDistribution"], tuple[Tensor, Tensor]]  # a log-total, and a result


class _Support(constraints.Constraint):
    """The values to which a distribution gives mass."""

    event_dim = 1

    def __init__(self, dist: "CircuitDistribution") -> None:
        self.dist, self.is_discrete = dist, not dist.encoding.has_reals

    def check(self, value: Values) -> Tensor:
        values, are_states = self.dist.encoding.are_states(value, self.dist.factors().template())
        return are_states.all(-1) & (self.dist.log_prob(values.where(are_states, 0)) > -math.inf)


class CircuitDistribution(Distribution):
    """`p(y)` in proportion to a circuit's value at `y`, for each row of a batch.

    Values are positions of states `(..., *batch, outputs)`, or come by name in a dict or DataFrame.
    A row without any state has `log_prob` of `-inf` and no gradient, and asking for its states raises;
    on a GPU they are all -1 instead.
    """

    _stand_in: Tensor | None = None  # the size of the finite values that replace infinities
    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}  # type: ignore[misc]

    def __init__(
        self, circuit: AnyCircuit, encoding: Encoding, parameters: Parameters, normalized: bool = False
    ) -> None:
        """`normalized` promises that the circuit's total is 1, which saves a pass."""
        self.circuit, self.encoding, self.parameters = circuit, encoding, parameters
        self._normalized = normalized
        present = [tensor for tensor in parameters.factors.matrices if tensor is not None]
        self._like = present[0]
        self._rows = tuple(present[0].shape[:-1])
        for tensor in present[1:]:
            if tensor.dim() > 1 and not same_shape(tensor.shape[:-1], self._rows):
                self._rows = broadcast(self._rows, tensor.shape[:-1])
        batch_shape = self._rows if parameters.mixing is None else self._rows[:-1]
        super().__init__(torch.Size(batch_shape), torch.Size([encoding.num_outputs]), validate_args=False)

    @property
    def variables(self) -> Variables:
        return self.encoding.variables

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return _Support(self)

    @property
    def log_partition(self) -> Tensor:
        """The log of the circuit's total over the states that the evidence allows, `(*batch,)`."""
        if self._normalized:
            return self._like.new_zeros(self.batch_shape)
        return self._mix(engine.log_value(self.circuit, self.factors()))[0]

    def log_prob(self, value: Values) -> Tensor:
        """The log-probability of the values. Unknown ones, NaN or missing, are summed out."""
        evidence = self.encoding.evidence(value, self._like)
        if self._normalized:
            return self._observe(evidence).log_partition
        return self._precisely(lambda dist: dist._log_share(evidence), precision.cancels)

    def _log_share(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """The log-total, and the log of the evidence's share of it."""
        joint, total = self._observe(evidence.to(self._like.dtype)).log_partition, self.log_partition
        return total, torch.where(joint == -math.inf, -math.inf, joint - total)

    def _precisely(self, query: _Query, is_spoilt: Callable[[Tensor, Tensor], bool]) -> Tensor:
        """The query's result, from float64 if its log-total and result show that float32 is not enough."""
        # A network's logits may be huge, and on a device or while torch traces it is not free to look.
        can_look = inspectable(self._like)
        if can_look or self.parameters.origin is None:
            log_total, result = query(self)
            if not (can_look and is_spoilt(log_total, result)):
                return result
        return query(self.in_float64())[1].to(self._like)

    def condition(self, evidence: Values) -> "CircuitDistribution":
        """The distribution given these values. NaN is unknown, and so is a name that is left out."""
        return self._observe(self.encoding.evidence(evidence, self._like, partial=True))

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "CircuitDistribution":  # type: ignore[override]
        return self._observe(self._like.new_full((*batch_shape, self.circuit.num_variables), math.nan))

    @property
    def mean(self) -> Tensor:
        """The exact marginals. For a network's outputs, they are laid out like its logits."""
        return self.encoding.mean(self.leaf_probabilities(), self.parameters.factors.evidence)

    def leaf_probabilities(self) -> Tensor:
        """The probability of each state of each of the circuit's variables, `(*batch, leaves)`."""
        return self._precisely(CircuitDistribution._leaf_flows, lambda total, _: precision.absorbs(total))

    def _leaf_flows(self) -> tuple[Tensor, Tensor]:
        log_values, flows, _ = engine.flows(self.circuit, self.factors())
        flows, shares = flows.view(*self._rows, self.circuit.one), self._mix(log_values)[1]
        return log_values, flows if shares is None else (flows * shares.unsqueeze(-1)).sum(-2)

    def entropy(self) -> Tensor:
        """The exact entropy in nats, `(*batch,)`."""
        self.require_determinism("entropy()")
        entropy = self._precisely(
            lambda dist: engine.choice_entropy(dist.circuit, dist.factors()), precision.cancels
        )
        return entropy.view(self.batch_shape)

    @property
    def mode(self) -> Tensor:
        """The exact best state, `(*batch, outputs)`."""
        self.require_determinism("mode", discrete=False)
        score, states = engine.best_state(self.circuit, self._finite().factors(peaks=True))
        return self._values(states, self._mix(score)[0])

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        """The best states `(k, *batch, outputs)` and their log-probabilities, without gradients.

        A row with fewer repeats its best one with `-inf`. On the CPU, `k` shrinks to the most that a row has.
        """
        self.require_determinism("topk")
        if k < 1:
            raise ValueError(f"k must be at least 1, got {k}")
        finite, k = self._finite(), self._most_states(k)
        scores, states = engine.best_states(self.circuit, finite.factors(), k)
        log_probs = scores.view(k, *self._rows) - finite.log_partition
        values = self._values(states, scores[0].view(self._rows))
        if finite._stand_in is not None:  # A state that needs one more infinity has probability zero.
            log_probs = log_probs.masked_fill(log_probs < -finite._stand_in[..., 0] / 2, -math.inf)
        log_probs = log_probs.to(self._like)
        if not (is_traced() or log_probs.is_cuda) and log_probs.numel():
            k = int((log_probs > -math.inf).sum(0).max())
        return values[:k], log_probs[:k]

    def _most_states(self, k: int) -> int:
        """`k`, or fewer if no row has as many states."""
        if k > _RANKED_UNCOUNTED:
            ones = self._like.new_zeros(1, self.circuit.one)
            counts = engine.log_value(self.circuit, engine.Factors(ones, None, self.factors().evidence))
            log_count = max(counts.tolist(), default=0) + 1e-3  # with room for rounding
            k = k if log_count > math.log(k) else math.ceil(math.exp(max(log_count, 0)))
        if (
            not is_traced()
            and k * math.prod(self.batch_shape) * self.circuit.num_variables > MAX_RANKED_VALUES
        ):
            raise ValueError(f"topk({k:,}) would return over {MAX_RANKED_VALUES:,} values; ask for fewer")
        return k

    @property
    def has_exact_mode(self) -> bool:
        return self.parameters.mixing is None and self.circuit.deterministic

    def decode(self) -> Tensor:
        """A valid state, `(*batch, outputs)`: the `mode` if tractable, else the best of `candidates`."""
        return self.mode if self.has_exact_mode else likeliest(self.candidates(), [self])

    def candidates(self) -> Tensor:
        """Likely valid states, `(candidates, *batch, outputs)`, with repeats. With a `mode`, the best few."""
        if self.has_exact_mode and not self.encoding.has_reals:
            return self.topk(_EXACT_CANDIDATES)[0]
        return self._searched_states()

    def _searched_states(self) -> Tensor:
        """Each component's best choices of edges, and the state that is closest to the marginals."""
        finite, circuit = self._finite(), self.circuit
        factors, marginals = finite.factors(peaks=True), finite.leaf_probabilities()
        if self.parameters.mixing is not None:
            marginals = marginals.unsqueeze(-2).expand(*self._rows, circuit.one)
        agreement = engine.Factors(marginals.reshape(-1, circuit.one), None, factors.evidence)
        scores, states = engine.best_states(circuit, factors, _CHOICES_SEARCHED)
        states = torch.cat([states, engine.best_state(circuit, agreement)[1][None]])
        if self.parameters.mixing is not None:
            by_component = states.unflatten(1, (math.prod(self.batch_shape), self._rows[-1]))
            states = torch.cat(by_component.unbind(2))
        return self._values(states, finite._mix(scores[0])[0])

    def scores(self, candidates: Tensor) -> Tensor:
        """The log-probabilities `(candidates, *batch)` that rank some states, even at infinite logits."""
        finite = self._finite()
        # One pass keeps a graph small and saves launches, but copies the parameters for each candidate.
        if is_traced() or (candidates.is_cuda and len(candidates) * self._like.numel() <= _MOST_COPIED):
            joints = finite.condition(candidates).log_partition
        else:
            joints = torch.stack([finite.condition(candidate).log_partition for candidate in candidates])
        return precision.doubled(joints - finite.log_partition)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:  # type: ignore[override]
        """Exact samples, `(*sample_shape, *batch, outputs)`."""
        finite, draws = self._finite(), math.prod(sample_shape)
        log_values, states = engine.drawn_states(self.circuit, finite.factors(), draws)
        log_partition, shares = finite._mix(log_values)
        states = states.view(draws, *self._rows, self.circuit.num_variables)
        if shares is not None:
            clocks = torch.empty_like(states[..., 0]).exponential_()
            winners = (shares / clocks).where(shares > 0, -1).argmax(-1)
            states = _picked(states, winners, -2)
        states = states.reshape(*sample_shape, math.prod(self.batch_shape), self.circuit.num_variables)
        return self._values(states, log_partition, draw=True)

    def factors(self, peaks: bool = False) -> engine.Factors:
        """The parameters as matrices. Components fold into the rows."""
        return self.encoding.factors(self.parameters.factors, peaks).each(self._as_matrix)

    def _as_matrix(self, tensor: Tensor) -> Tensor:
        rows = tensor.shape[:-1]
        if not same_shape(rows, self._rows) and math.prod(rows) != 1:
            tensor = tensor.expand(*self._rows, -1)
        return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])

    def _mix(self, log_values: Tensor) -> tuple[Tensor, Tensor | None]:
        """From the engine's rows: the log-total `(*batch,)`, and each component's share of it."""
        if len(self._rows) != 1:
            log_values = log_values.view(self._rows)
        if self.parameters.mixing is None:
            return log_values, None
        terms = log_values + self.parameters.mixing
        empty = (terms == -math.inf).all(-1, keepdim=True)
        terms = terms.masked_fill(empty, 0)  # `logsumexp` would give NaN gradients.
        return terms.logsumexp(-1).masked_fill(empty[..., 0], -math.inf), terms.softmax(-1)

    def _observe(self, evidence: Tensor) -> "CircuitDistribution":
        parameters = self.parameters
        known = parameters.factors.evidence
        if parameters.mixing is not None:
            broadcast(self.batch_shape, evidence.shape[:-1])
            evidence = evidence.unsqueeze(-2)
        if known is not None:
            # Values that conflict become one that no state has.
            agreed = (known == evidence) | evidence.isnan()
            evidence = torch.where(known.isnan(), evidence, known.where(agreed, math.inf))
        return CircuitDistribution(self.circuit, self.encoding, parameters.observing(evidence))

    def in_float64(self) -> "CircuitDistribution":
        """The same distribution, for a query that float32 or huge logits would spoil."""
        return CircuitDistribution(self.circuit, self.encoding, self.parameters.in_float64())

    def _finite(self) -> "CircuitDistribution":
        """For queries that return states: without gradients, and with a valid state in every row."""
        parameters, stand_in = self.parameters.for_states()
        if parameters is self.parameters:
            return self
        finite = CircuitDistribution(self.circuit, self.encoding, parameters)
        finite._stand_in = stand_in
        return finite

    def _values(self, states: Tensor, log_value: Tensor, draw: bool = False) -> Tensor:
        """States `(..., rows, variables)` as users' values, once each row is known to have one."""
        if len(self.batch_shape) != 1:
            states = states.view(*states.shape[:-2], *self.batch_shape, states.shape[-1])
        states = (require_solution if self.encoding.has_reals else states_if_any)(states, log_value)
        if states.dtype != self._like.dtype:
            states = states.to(self._like.dtype)
        return self.encoding.values(states, self.parameters.factors.evidence, draw)

    def require_determinism(self, query: str, discrete: bool = True) -> None:
        if discrete and self.encoding.has_reals:
            raise IntractableError(f"{query} needs discrete variables")
        if self.parameters.mixing is not None or not self.circuit.deterministic:
            kind = "a circuit that is not deterministic" if self.parameters.mixing is None else "a mixture"
            raise IntractableError(
                f"{query} cannot be exact for {kind}. decode(), sample() and mean work on it"
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.circuit}, batch_shape={tuple(self.batch_shape)})"


@torch.no_grad()
def likeliest(
    candidates: Tensor, members: Sequence[CircuitDistribution], allowed: Tensor | None = None
) -> Tensor:
    """Each row's best of `(candidates, *batch, outputs)` under the average of some distributions.

    `allowed`, `(candidates, *batch)`, leaves out the others in each row that has one.
    """
    scores = torch.stack([member.scores(candidates) for member in members]).logsumexp(0)
    if allowed is not None:
        scores = scores.masked_fill(~allowed & allowed.any(0), -math.inf)
    return _picked(candidates, scores.argmax(0), 0)


def _picked(states: Tensor, choices: Tensor, axis: int) -> Tensor:
    """One state along the axis for each choice. `take_along_dim` would fix the batch size of an export."""
    places = choices.unsqueeze(-1).expand(*choices.shape, states.shape[-1])
    return states.gather(axis, places.unsqueeze(axis)).squeeze(axis)
