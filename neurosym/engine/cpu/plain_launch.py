"""Handing the rows of a loss to the plain kernel."""

import math
from typing import NamedTuple

import numpy as np

from neurosym.circuit import Circuit
from neurosym.circuit.circuit import Indices
from neurosym.engine.cpu.kernels import Matrix
from neurosym.engine.cpu.launch import ABSENT, workspace
from neurosym.engine.cpu.plain_kernel import ROWS, plain_kernel
from neurosym.engine.cpu.plain_programs import plain_program_of
from neurosym.engine.cpu.threads import split_rows

_PRODUCTS_A_UNIT = 4  # of `split_rows`
_WORK_PER_LEAF = 2


class Losses(NamedTuple):
    each: Matrix  # (rows,)
    total: float
    gradient: Matrix  # (rows, width), or empty


def losses_of(
    circuit: Circuit, layout: Indices, logits: Matrix, inputs: Matrix | None, scale: float | None
) -> Losses | None:
    """With a `scale`, also that multiple of the gradient. `None` if some row needs the general kernel."""
    program, rows, dtype = plain_program_of(circuit, scale is not None), len(logits), logits.dtype.type
    split = split_rows(rows, program.num_edges // _PRODUCTS_A_UNIT + _WORK_PER_LEAF * circuit.one, ROWS)
    memory = workspace.take((split.parts, (program.num_slots + circuit.one) * ROWS), np.float64)
    each, totals = np.empty(rows, dtype), np.empty(split.parts)
    gradient = ABSENT[dtype] if scale is None else np.empty(logits.shape, dtype)
    known = ABSENT[dtype] if inputs is None else inputs
    plain_kernel(split, program.code, memory, layout, logits, known, scale or 0.0, each, totals, gradient)
    total = sum(totals.tolist())
    return None if math.isnan(total) else Losses(each, total, gradient)
