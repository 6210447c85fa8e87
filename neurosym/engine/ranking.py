"""The k best choices of edges. The search is sequential, and runs on the CPU.

After one max pass, each solution is an earlier one with a single later choice changed (Lawler, 1972).
"""

import heapq
import math

import numpy as np
import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.circuit.circuit import Indices
from neurosym.engine.backend import Factors
from neurosym.engine.cpu.kernels import Matrix
from neurosym.engine.cpu.threads import Part, Threaded, split_rows
from neurosym.engine.levelwise import fill_factors
from neurosym.engine.schedule import schedule_of


def best_states(circuit: AnyCircuit, factors: Factors, k: int) -> tuple[Tensor, Tensor]:
    """Log-values `(k, rows)`, best first, and states `(k, rows, variables)`.

    A row with fewer than `k` states repeats its best one with `-inf`.
    """
    schedule, template = schedule_of(circuit), factors.template()
    rows = template.shape[0]
    given = torch.zeros(rows, schedule.one + 1, dtype=torch.float64)
    defined = fill_factors(circuit, factors.each(Tensor.cpu), given.T)
    scores = torch.full((k, rows), -math.inf, dtype=torch.float64)
    states = torch.zeros((k, rows, len(schedule.cardinalities)), dtype=torch.int32)
    arrays = (
        schedule.starts,
        schedule.edges,
        circuit.leaf_variables,
        circuit.leaf_states,
        given.numpy(),
        scores.numpy(),
        states.numpy(),
    )
    _search(split_rows(rows, 16 * (len(schedule.edges) + k * schedule.num_leaves)), *arrays)
    states = states.where(scores[..., None] > -math.inf, states[:1])
    return scores.where(defined, math.nan).to(template), states.to(template)


@Threaded
def _search(
    part: Part,
    starts: Indices,
    edges: Indices,
    leaf_variables: Indices,
    leaf_states: Indices,
    given: Matrix,
    scores: Matrix,
    states: Matrix,
) -> None:
    k, first_inner, num_leaves = len(scores), given.shape[1], len(leaf_states)
    values, terms = np.empty(first_inner + len(starts) - 1), np.empty(len(edges))
    best = np.empty(len(starts) - 1, np.int32)
    for row in range(part[1], part[2]):
        for node in range(first_inner):
            values[node] = given[row, node]
        for inner in range(len(best)):
            choice, top = starts[inner], -np.inf
            for edge in range(starts[inner], starts[inner + 1]):
                terms[edge] = term = values[edges[edge, 0]] + values[edges[edge, 1]] + values[edges[edge, 2]]
                choice, top = (edge, term) if term > top else (choice, top)
            best[inner], values[first_inner + inner] = choice, top
        if not values[-1] > -np.inf:
            continue

        # A candidate: its cost, where its parent's choices start in `choices`, a position, the new edge.
        candidates = [(-values[-1], 0, -1, 0)]
        cheapest = [values[-1]]  # the k best scores on offer so far: nothing below them can be needed
        choices, pending = [0], [0]
        pending.pop()
        for rank in range(k):
            if not candidates:
                break
            cost, parent, changed, replacement = heapq.heappop(candidates)
            scores[rank, row], own = -cost, len(choices)
            pending.append(len(values) - 1)
            while pending:
                node = pending.pop()
                if node < first_inner:
                    if node < num_leaves:
                        states[rank, row, leaf_variables[node]] = leaf_states[node]
                    continue
                inner, position = node - first_inner, len(choices) - own
                if position <= changed:
                    edge = replacement if position == changed else choices[parent + position]
                else:
                    edge = best[inner]
                    for other in range(starts[inner], starts[inner + 1]):
                        score = -cost - (terms[edge] - terms[other])
                        if other != edge and score > (cheapest[0] if len(cheapest) >= k else -np.inf):
                            heapq.heappush(candidates, (-score, own, position, other + 0))
                            heapq.heappush(cheapest, score)
                            if len(cheapest) > k:
                                heapq.heappop(cheapest)
                choices.append(edge)
                pending.append(edges[edge, 0])
                pending.append(edges[edge, 1])
