"""The GPU backend for circuits that are given edge by edge: it allocates, and starts the kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.engine.backend import Factors, Flows, Want
from neurosym.engine.gpu import slots, sweep, tiling, walks
from neurosym.engine.gpu.instructions import Instructions, instructions_of
from neurosym.engine.gpu.launching import by_rows, launch, processors, scratch

_ABSENT, _LOG_VALUES, _LOGITS = slots.ABSENT.value, slots.LOG_VALUES.value, slots.LOGITS.value
_NOTHING, _FLOWS, _TERMS = slots.NOTHING.value, slots.FLOWS.value, slots.TERMS.value
_LOGIT_GRADIENTS, _PLAIN, _LOGS = slots.LOGIT_GRADIENTS.value, slots.PLAIN.value, slots.LOGS.value
_SUMS, _TANGENTS, _DRAWS, _BEST = sweep.SUMS.value, sweep.TANGENTS.value, sweep.DRAWS.value, sweep.BEST.value
_WALKERS_A_PROCESSOR = 32
_LONG_WALK = 2048  # From here on, a walk gets four warps.


class _Answer(NamedTuple):
    """A matrix for the kernel to fill."""

    values: Tensor
    holds: int


class _Sweep:
    """One launch of the kernel, and the slots that it leaves."""

    def __init__(self, circuit: AnyCircuit, code: Instructions, factors: Factors, aim: int) -> None:
        self.circuit, self.code, self.factors, self.aim = circuit, code, factors, aim
        self.template = factors.template()
        self.rows, self.slots_a_row = self.template.shape[0], _slots_a_row(code, aim)
        self.tiling = tiling.tiling_for(
            code.count,
            code.num_rounds,
            max(self.rows, 1),
            tiling.WORKSPACE_SLOTS // self.slots_a_row,
            processors(self.template.device),
            aim >= _DRAWS,
        )
        self.tables = scratch(
            self.tiling.teams * self.tiling.rows * self.slots_a_row, torch.float64, self.template
        )

    def empty(self, *shape: int) -> Tensor:
        return scratch(shape, self.template.dtype, self.template)

    def run(
        self,
        log_values: Tensor,
        of_leaves: _Answer | None = None,
        of_weights: _Answer | None = None,
        scale: Tensor | None = None,
        direction: Tensor | None = None,
    ) -> Tensor:
        circuit, code, tiles = self.circuit, self.code, self.tiling
        leaves, weights, evidence, form = self.factors
        is_probability = circuit.deterministic and weights is None and (form.normalized or form.leaf_logits)
        arrivals = code.ends
        if tiles.members > 1:
            arrivals = log_values.new_zeros(tiles.teams * sweep.ARRIVALS_APART.value, dtype=torch.int64)
        launch(
            sweep.sweep,
            (tiles.teams if self.rows else 0, tiles.members),
            *(log_values, self.tables, arrivals),
            *(code.code, code.ends, code.derivatives, code.leaf_variables, code.leaf_states),
            *(code.count, code.num_rounds, code.root, circuit.one, circuit.num_weights),
            *(self.rows, self.slots_a_row, _PLAIN if is_probability and self.aim == _SUMS else _LOGS),
            *_given(leaves, form.leaf_logits, log_values),
            *_given(weights, form.weight_logits, log_values),
            *_given(evidence, False, log_values),
            *_wanted(of_leaves, log_values),
            *_wanted(of_weights, log_values),
            *((log_values, 0) if scale is None else (scale.contiguous(), 1)),
            log_values if direction is None else direction.contiguous(),
            AIM=self.aim,
            WIDTH=code.width,
            LANES=tiles.lanes,
            ROWS=tiles.rows,
            HAS_MEMBERS=tiles.members > 1,
            num_warps=tiles.warps,
            maxnreg=tiling.REGISTERS,
            launch_cooperative_grid=tiles.members > 1,
        )
        return log_values

    def walk(
        self, kernel: object, walkers: int, states: Tensor, *more: Tensor | int, **constants: bool
    ) -> None:
        """Fill `states`, `(copies, rows, variables)`, from the slots."""
        circuit, code = self.circuit, self.code
        warps = 1 if code.longest_walk < _LONG_WALK else 4
        launch(
            kernel,
            (walkers,),
            *(states, self.tables, scratch(walkers * code.longest_walk, torch.int32, states)),
            *(code.code, code.count, code.root, code.num_slots - code.count),
            *(code.leaf_variables, code.leaf_states, circuit.one, circuit.num_variables),
            *(code.longest_walk, self.slots_a_row, self.rows, len(states), *more),
            **constants,
            WIDTH=code.width,
            LANES=32 * warps,
            ROWS=self.tiling.rows,
            num_warps=warps,
        )

    def walkers(self, walks: int, slots_each: int) -> int:
        resident = _WALKERS_A_PROCESSOR * processors(self.template.device)
        return min(walks, resident, max(1, tiling.WORKSPACE_SLOTS // slots_each))


def _slots_a_row(code: Instructions, aim: int) -> int:
    """One more slot flags a NaN among the factors."""
    return (code.num_slots + 1) * (1 if aim == _SUMS else 2)


def _given(matrix: Tensor | None, is_logits: bool, anything: Tensor) -> tuple[Tensor, int, int]:
    if matrix is None or not matrix.numel():
        return anything, 0, _ABSENT
    return *by_rows(matrix), _LOGITS if is_logits else _LOG_VALUES


def _wanted(answer: _Answer | None, anything: Tensor) -> tuple[Tensor, int, int]:
    if answer is None or not answer.values.numel():
        return anything, 0, _NOTHING
    return answer.values, answer.values.stride(0), answer.holds


def flows(circuit: AnyCircuit, factors: Factors, want: Want, scale: Tensor | None) -> Flows:
    template, form = factors.template(), factors.form
    code = instructions_of(circuit, template.device, want, want.skips_free(form))
    job, (leaf_width, weight_width) = _Sweep(circuit, code, factors, _SUMS), want.widths(circuit, form)
    leaves = job.empty(job.rows, leaf_width)
    if scale is None:
        weights = job.empty(job.rows, weight_width)
    else:  # Each team adds up into a row of its own.
        weights = template.new_zeros((job.tiling.teams, weight_width))
    log_values = job.run(
        job.empty(job.rows),
        _Answer(leaves, _LOGIT_GRADIENTS if want.gradients and form.leaf_logits else _FLOWS),
        _Answer(weights, _LOGIT_GRADIENTS if want.gradients and form.weight_logits else _FLOWS),
        scale,
    )
    return Flows(log_values, leaves, weights if scale is None else weights.sum(0, keepdim=True))


def mean_log(circuit: AnyCircuit, factors: Factors) -> tuple[Tensor, Tensor]:
    template, want = factors.template(), Want(factors.leaves is not None, factors.weights is not None)
    job = _Sweep(circuit, instructions_of(circuit, template.device, want), factors, _SUMS)
    leaf_width, weight_width = want.widths(circuit, factors.form)
    terms = job.empty(job.rows, leaf_width + weight_width)
    of_leaves, of_weights = _Answer(terms[:, :leaf_width], _TERMS), _Answer(terms[:, leaf_width:], _TERMS)
    return job.run(job.empty(job.rows), of_leaves, of_weights), terms.sum(1)


def tangents(circuit: AnyCircuit, factors: Factors, direction: Tensor, scale: Tensor) -> Tensor:
    code = instructions_of(circuit, direction.device, Want(True, True))
    job = _Sweep(circuit, code, factors, _TANGENTS)
    result = job.empty(*direction.shape)
    of_leaves, of_weights = result.split([circuit.one, circuit.num_weights], 1)
    job.run(
        job.empty(job.rows),
        _Answer(of_leaves, _FLOWS),
        _Answer(of_weights, _FLOWS),
        scale,
        direction,
    )
    return result


def states(circuit: AnyCircuit, factors: Factors, draws: int | None) -> tuple[Tensor, Tensor]:
    def walked(job: _Sweep) -> tuple[Tensor, Tensor]:
        log_values = job.run(job.empty(job.rows))
        copies = 1 if draws is None else draws
        found = job.empty(copies, job.rows, circuit.num_variables)
        # A seed on the device is drawn anew whenever a graph is replayed.
        seed = found if draws is None else torch.randint(2**62, (), device=found.device)
        walkers = job.walkers(copies * job.rows, job.code.longest_walk)
        job.walk(walks.walk, walkers, found, seed, DRAW=draws is not None)
        return log_values, found

    return _in_pieces(walked, circuit, factors, _BEST if draws is None else _DRAWS)


def best_states(circuit: AnyCircuit, factors: Factors, k: int) -> tuple[Tensor, Tensor]:
    def ranked(job: _Sweep) -> tuple[Tensor, Tensor]:
        scores = job.run(job.empty(k, job.rows))
        found = job.empty(k, job.rows, circuit.num_variables)
        offers_each = k * (job.code.longest_walk + 1)
        walkers = job.walkers(job.rows, offers_each)
        offers, changes = (
            scratch(walkers * offers_each, dtype, found) for dtype in (torch.float64, torch.int8)
        )
        job.walk(walks.rank, walkers, found, scores, offers, changes)
        return scores, found

    return _in_pieces(ranked, circuit, factors, _BEST)


def _in_pieces(
    finish: Callable[[_Sweep], tuple[Tensor, Tensor]], circuit: AnyCircuit, factors: Factors, aim: int
) -> tuple[Tensor, Tensor]:
    """Scores `(..., rows)` and states `(copies, rows, variables)`, for as many rows at once as have slots."""
    template = factors.template()
    code = instructions_of(circuit, template.device)
    rows_at_once = max(1, tiling.WORKSPACE_SLOTS // _slots_a_row(code, aim))
    if len(template) <= rows_at_once:
        return finish(_Sweep(circuit, code, factors, aim))
    whole_blocks = 1 << (rows_at_once.bit_length() - 1)
    parts = [finish(_Sweep(circuit, code, piece, aim)) for _, piece in factors.pieces(whole_blocks)]
    scores, found = zip(*parts, strict=True)
    return torch.cat(scores, -1), torch.cat(found, 1)
