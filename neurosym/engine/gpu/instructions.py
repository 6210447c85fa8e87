"""A circuit as the few integer tensors that the GPU reads.

Every instruction is `a * b + c * d`, with a third factor in each product if the circuit has weights. The
derivatives of the root are sums of products too, so they are more instructions of the same kind. Those
gather from a node's parents, which needs no atomics, and start as soon as their factors are ready.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.circuit.chain import ChainCircuit
from neurosym.circuit.circuit import Indices
from neurosym.circuit.jit import jit
from neurosym.engine.backend import VALUE, Want
from neurosym.engine.derivatives import with_derivatives
from neurosym.engine.pairing import pairs_of
from neurosym.engine.schedule import Schedule, schedule_of

_TENSORS = ("code", "ends", "derivatives", "leaf_variables", "leaf_states")


@dataclass(eq=False)
class Instructions:
    """A row's slots hold its leaves and weights, 1, 0, and then the result of each instruction."""

    code: Tensor  # (2 edges, factors, instructions): the slots that each reads
    ends: Tensor  # (rounds + 2,) where each round of independent instructions ends, and padding
    derivatives: Tensor  # (leaves + weights,) the slot of the root's derivative by each
    leaf_variables: Tensor  # (leaves,)
    leaf_states: Tensor  # (leaves,)
    root: int
    longest_walk: int  # the most instructions on the way from the root to one state's leaves

    def __post_init__(self) -> None:
        _, self.width, self.count = self.code.shape
        self.num_rounds = len(self.ends) - 2
        self.num_slots = len(self.derivatives) + 2 + self.count

    def to(self, device: torch.device) -> "Instructions":
        with torch.inference_mode(False):  # An inference tensor would break later training.
            return replace(self, **{name: getattr(self, name).to(device) for name in _TENSORS})


def instructions_of(
    circuit: AnyCircuit, device: torch.device, want: Want = VALUE, skip_free: bool = False
) -> Instructions:
    """For the root's value and the derivatives that are wanted. They are uploaded once."""
    schedule, key = schedule_of(circuit, skip_free), (device, want.leaves, want.weights)
    if key not in schedule.prepared:
        schedule.prepared[key] = _assembled(circuit, schedule, want).to(device)
    if (
        isinstance(circuit, ChainCircuit)
        and device.type == "cuda"
        and torch.cuda.is_current_stream_capturing()
    ):
        circuit.link.prepared[schedule] = schedule  # A chain forgets other lengths, but a graph reads on.
    return schedule.prepared[key]


def _assembled(circuit: AnyCircuit, schedule: Schedule, want: Want) -> Instructions:
    one, root = schedule.one, schedule.num_nodes - 1
    edges, starts = schedule.edges[:, : 3 if schedule.num_weights else 2], schedule.starts
    has_derivatives = want.leaves or want.weights
    if has_derivatives:
        edges, starts = with_derivatives(schedule, edges, want)
    pairs = pairs_of(edges, starts, one, keep_copies=not has_derivatives)
    return Instructions(
        code=torch.from_numpy(pairs.edges.transpose(1, 2, 0).copy()),
        ends=torch.from_numpy(np.pad(pairs.rounds, (0, 2)).cumsum(dtype=np.int32)),
        derivatives=torch.from_numpy(pairs.numbers[::-1][:one].copy()),
        leaf_variables=torch.tensor(circuit.leaf_variables),
        leaf_states=torch.tensor(circuit.leaf_states),
        root=int(pairs.numbers[root]),
        longest_walk=0 if has_derivatives else _longest_walk(pairs.edges, one + 2),
    )


@jit
def _longest_walk(pairs: Indices, first_pair: int) -> int:
    lengths = np.zeros(first_pair + len(pairs), np.int64)
    for pair in range(len(pairs)):
        first, second = pairs[pair]
        below = max(lengths[first[0]] + lengths[first[1]], lengths[second[0]] + lengths[second[1]])
        lengths[first_pair + pair] = 1 + below
    return max(lengths[-1], 1)
