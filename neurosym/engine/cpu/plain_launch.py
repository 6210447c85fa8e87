"""Handing the rows of a loss to the plain kernels."""

import math
from typing import NamedTuple, TypeGuard

import numpy as np

from neurosym.circuit import AnyCircuit, Circuit
from neurosym.circuit.chain import ChainCircuit
from neurosym.circuit.circuit import Indices
from neurosym.engine.cpu.kernels import Matrix
from neurosym.engine.cpu.launch import ABSENT, workspace
from neurosym.engine.cpu.plain_kernels import chain_kernel, circuit_kernel, walk_vectors
from neurosym.engine.cpu.plain_programs import PlainProgram, plain_program_of, step_programs_of
from neurosym.engine.cpu.plain_tiles import ROWS, tile_vectors
from neurosym.engine.cpu.threads import Threaded, split_rows

_MOST_INNER_SLOTS = 1 << 17  # They take 16 MB. Outside the cache, the passes in float32 are twice as fast.
_MOST_EDGES = 1_000_000  # Larger circuits have too many slots, which would take a second to find out.
_MOST_EDGES_FOR_ONE_ROW = 200_000  # The passes take it alone, and not in a tile.
_MOST_WALKED = 2_000_000  # labels and states along a chain; a thread's tables then take up to 512 MB
_PRODUCTS_A_UNIT = 4  # of `split_rows`
_WORK_PER_LEAF = 2


class Losses(NamedTuple):
    each: Matrix  # (rows,)
    total: float
    gradient: Matrix  # (rows, width), or empty


def suits(circuit: AnyCircuit | None, rows: int) -> TypeGuard[Circuit | ChainCircuit]:
    if isinstance(circuit, Circuit):
        return circuit.deterministic and circuit.size <= (
            _MOST_EDGES if rows > 1 else _MOST_EDGES_FOR_ONE_ROW
        )
    if not isinstance(circuit, ChainCircuit):
        return False
    states, labels = circuit.link.table.shape
    return states * labels <= _MOST_EDGES and circuit.num_variables * (states + labels) <= _MOST_WALKED


def losses_of(
    circuit: Circuit | ChainCircuit,
    layout: Indices,
    logits: Matrix,
    inputs: Matrix | None,
    is_entropy: bool,
    scale: float | None,
) -> Losses | None:
    """With a `scale`, also that multiple of the gradient. `None` leaves the batch to the passes."""
    if isinstance(circuit, Circuit):
        # A free variable changes no probability, but has an entropy.
        program = plain_program_of(circuit, scale is not None, skip_free=not is_entropy)
        in_order = 2 * program.num_leaves  # The leaves and their derivatives stream through the cache.
        if program.num_slots - in_order > _MOST_INNER_SLOTS:
            return None
        kernel, code, work, vectors = _for_circuit(program, is_entropy)
    else:
        kernel, code, work, vectors = _for_chain(circuit, is_entropy)
    rows, dtype = len(logits), logits.dtype.type
    split = split_rows(rows, work, ROWS)
    memory = workspace.take((split.parts, vectors * ROWS), np.float64)
    each, totals = np.empty(rows, dtype), np.empty(split.parts)
    gradient = ABSENT[dtype] if scale is None else np.empty(logits.shape, dtype)
    known = ABSENT[dtype] if inputs is None else inputs
    kernel(split, code, memory, layout, logits, known, is_entropy, scale or 0.0, each, totals, gradient)
    total = sum(totals.tolist())
    return None if math.isnan(total) else Losses(each, total, gradient)


#: A kernel, its code, the work for a row, and the vectors of a thread's workspace.
_Plan = tuple[Threaded, object, int, int]


def _for_circuit(program: PlainProgram, is_entropy: bool) -> _Plan:
    vectors = tile_vectors(program, is_entropy) + program.num_leaves  # and the staged columns
    return circuit_kernel, program.code, _work(program), vectors


def _for_chain(chain: ChainCircuit, is_entropy: bool) -> _Plan:
    link, length = chain.link, chain.num_variables
    forward, backward = step_programs_of(link)
    of_tiles = tile_vectors(forward, is_entropy) + tile_vectors(backward, is_entropy)
    vectors = of_tiles + walk_vectors(link.num_labels, length, len(link.table), is_entropy)
    work = length * (_work(forward) + _work(backward))
    return chain_kernel, (forward.code, backward.code, link.accepting), work, vectors


def _work(program: PlainProgram) -> int:
    return program.num_edges // _PRODUCTS_A_UNIT + _WORK_PER_LEAF * program.num_leaves
