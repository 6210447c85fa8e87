"""How the values that users see map to a circuit's variables."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from neurosym import engine
from neurosym.circuit import AnyCircuit
from neurosym.circuit.circuit import Indices
from neurosym.columns import Columns, Heads
from neurosym.distributions.parameters import Parameters
from neurosym.distributions.softmaxes import Choice, Softmaxes
from neurosym.frames import Values
from neurosym.logic.constraint import Constraint
from neurosym.logic.grouping import Classes
from neurosym.states import logit_count
from neurosym.tensors import side_by_side, widen
from neurosym.variables import Variables

_NORMALIZED_LOGITS = engine.Form(leaf_logits=True, normalized=True)
_NORMALIZED_LOGS = engine.Form(normalized=True)


class Encoding:
    """All that a distribution knows about its variables. The event is their outputs."""

    variables: Variables
    support: AnyCircuit | None = None  # a constraint's own circuit

    @property
    def num_outputs(self) -> int:
        return len(self.variables.outputs)

    @property
    def has_reals(self) -> bool:
        return self.variables.output_columns.has_reals

    def evidence(self, value: Values, like: Tensor, partial: bool = False) -> Tensor:
        """Users' values as one for each of the circuit's variables, with NaN for unknown."""
        raise NotImplementedError

    def are_states(self, value: Values, like: Tensor) -> tuple[Tensor, Tensor]:
        """Users' values as a tensor, and which of its entries are known states."""
        columns = self.variables.output_columns
        values = widen(columns.tensor(value, "the value")).to(like.device)
        return values, torch.from_numpy(~columns.not_states(values.numpy(force=True))).to(like.device)

    def values(self, states: Tensor, evidence: Tensor | None, draw: bool) -> Tensor:
        """Users' values from the engine's states. Continuous ones are drawn, or else at their peaks."""
        raise NotImplementedError

    def mean(self, leaves: Tensor, evidence: Tensor | None) -> Tensor:
        """What `mean` returns, from the leaves' probabilities."""
        raise NotImplementedError

    def factors(self, factors: engine.Factors, peaks: bool) -> engine.Factors:
        """What the engine is given. With `peaks`, unknown densities are at their mode."""
        return factors


class Outputs(Encoding):
    """A network's outputs: a sigmoid for each Boolean, and a softmax for each other variable."""

    takes_logits = False  # whether the engine is given the logits as they are

    def __init__(
        self, variables: Variables, support: AnyCircuit | None = None, classes: int | None = None
    ) -> None:
        """With `classes`, logits and marginals have an axis of that size after the one for the outputs."""
        self.variables, self.support, self.classes = variables, support, classes
        self.softmaxes = _softmaxes(variables.output_columns)
        self._inputs = _softmaxes(variables.input_columns)
        self.takes_logits = self.softmaxes.all_sigmoids and all(c.states == 2 for c, _ in self._inputs.runs)

    @classmethod
    def of(cls, constraint: Constraint, classes: Classes | None = None) -> "Outputs":
        if not isinstance(constraint, Constraint):
            raise TypeError(f"expected a compiled neurosym.Constraint, got {type(constraint).__name__}")
        key = classes if classes is None or isinstance(classes, int) else tuple(classes)
        if key not in constraint.encodings:
            grouped = None if key is None else constraint.grouped(key)
            variables, circuit = (
                (grouped.grouping.variables, grouped.circuit) if grouped else (constraint, constraint.circuit)
            )
            constraint.encodings[key] = cls(variables, circuit, key if isinstance(key, int) else None)
        return constraint.encodings[key]

    @cached_property
    def layout(self) -> Indices:
        """`(runs, 3)`: the states, the logits and the number of like variables. Inputs have no logits."""
        outputs = [(choice.states, choice.logits, count) for choice, count in self.softmaxes.runs]
        inputs = [(choice.states, 0, count) for choice, count in self._inputs.runs]
        return np.array(outputs + inputs, np.int32)

    def flatten(self, heads: Heads, what: str) -> Tensor:
        """A network's outputs as `(..., width)`, in a dtype that the engine takes."""
        if self.classes is None or isinstance(heads, Mapping):
            return widen(self.variables.output_columns.flat_logits(heads, what))
        if heads.shape[-2:] != (len(self.variables.outputs), self.classes):
            raise ValueError(
                f"{what} has shape {tuple(heads.shape)}, but must end in "
                f"{len(self.variables.outputs)} groups of {self.classes} classes"
            )
        return widen(heads).flatten(-2)

    def independent(self, logits: Tensor, inputs: Tensor | None) -> engine.Factors:
        """The leaves of outputs that are drawn from flat `logits`, and of inputs that are certain."""
        if not self.takes_logits:
            leaves = self.with_inputs(self.softmaxes.log_values(logits), inputs)
            return engine.Factors(leaves, None, None, _NORMALIZED_LOGS)
        leaves = logits if inputs is None else side_by_side(logits, (inputs.to(logits) - 0.5) * math.inf)
        return engine.Factors(leaves, None, None, _NORMALIZED_LOGITS)

    def parameters(self, logits: Tensor, inputs: Tensor | None, mixing: Tensor | None = None) -> Parameters:
        """The same for a distribution, where the inputs are evidence too."""
        return Parameters.of(
            logits, lambda z: self.independent(z, inputs), self.input_evidence(inputs), mixing
        )

    def with_inputs(self, leaves: Tensor, inputs: Tensor | None) -> Tensor:
        """The outputs' log-leaves, followed by the inputs'."""
        return leaves if inputs is None else side_by_side(leaves, self._inputs.certain(inputs.to(leaves)))

    def input_evidence(self, inputs: Tensor | None) -> Tensor | None:
        """The evidence that fixes the inputs alone. It outranks even infinite logits."""
        return None if inputs is None else pad(inputs, (len(self.variables.outputs), 0), value=math.nan)

    def frequency_logits(self, y: Values, pseudocount: float) -> Tensor:
        """The logits `(width,)` of how often the known labels have each state."""
        labels = self.variables.labels(y, "y").reshape(-1, len(self.variables.outputs))
        sizes = torch.tensor(self.variables.sizes[: labels.shape[1]], device=labels.device)
        rows, outputs = (~labels.isnan()).nonzero(as_tuple=True)
        leaves = (sizes.cumsum(0) - sizes)[outputs] + labels[rows, outputs].long()
        return self.softmaxes.logits_for(leaves.bincount(minlength=self.softmaxes.states) + pseudocount)

    def evidence(self, value: Values, like: Tensor, partial: bool = False) -> Tensor:
        labels = self.variables.labels(value, "the value", partial).to(like)
        return (
            pad(labels, (0, len(self.variables.inputs)), value=math.nan) if self.variables.inputs else labels
        )

    def values(self, states: Tensor, evidence: Tensor | None, draw: bool) -> Tensor:
        outputs = states[..., : len(self.variables.outputs)] if self.variables.inputs else states
        return outputs if self.softmaxes.all_sigmoids else outputs.long()

    def mean(self, leaves: Tensor, evidence: Tensor | None) -> Tensor:
        of_outputs = leaves[..., : self.softmaxes.states] if self.variables.inputs else leaves
        # Rounding may pass 1, which `binary_cross_entropy` rejects.
        flat = self.softmaxes.like_logits(of_outputs).contiguous().clamp(max=1)
        return (
            flat if self.classes is None else flat.unflatten(-1, (len(self.variables.outputs), self.classes))
        )


def _softmaxes(columns: Columns) -> Softmaxes:
    return Softmaxes([(Choice(domain.size, logit_count(domain)), count) for domain, count in columns.runs])
