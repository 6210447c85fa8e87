"""The kernel: factors in, every instruction, and the value and flows out, for each block of rows.

Slots are float64, so no result has to be checked on the host and repeated. Where no value can pass 1, rows
first try plain numbers, which need no `exp` or `log`. Those whose root is too small go again in logarithms.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from neurosym.engine.gpu.launching import unspecialized
from neurosym.engine.gpu.slots import (
    ABSENT,
    FLOWS,
    LOGIT_GRADIENTS,
    LOGS,
    PLAIN,
    TAMED_LOGS,
    Matrix,
    Result,
    Root,
    places,
    put_direction,
    put_factors,
    rule_out,
    take_flows,
)
from neurosym.engine.gpu.taming import INFINITY, LARGEST
from neurosym.engine.gpu.teams import Team, meet
from neurosym.engine.masks import SMALLEST_PLAIN

#: What a sweep is for. All but the first keep a note beside each slot: its tangent, or else by how much
#: its second edge outweighs its first.
SUMS, TANGENTS, DRAWS, BEST = map(tl.constexpr, range(4))
_SMALLEST_PLAIN = tl.constexpr(SMALLEST_PLAIN)
ARRIVALS_APART = tl.constexpr(16)  # so that each team's counter has its own cache line


class Code(NamedTuple):
    slots: tl.tensor
    count: tl.tensor
    ends: tl.tensor
    num_rounds: tl.tensor
    first_result: tl.tensor
    notes: tl.tensor  # how many slots further on a slot's note lies


class Edge(NamedTuple):
    """Slots or their values. Without weights, the last is not used."""

    left: tl.tensor
    right: tl.tensor
    weight: tl.tensor


@triton.jit
def _fetch(code: Code, at: tl.tensor, edge: tl.constexpr, WIDTH: tl.constexpr) -> Edge:
    own = code.slots + edge * WIDTH * code.count + tl.minimum(at, code.count - 1)
    left, right = tl.load(own), tl.load(own + code.count)
    return Edge(left, right, tl.load(own + 2 * code.count) if WIDTH == 3 else right)


@triton.jit
def _read(table: tl.tensor, edge: Edge, inside: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> Edge:
    left, right = tl.load(table + edge.left * ROWS, inside, 0), tl.load(table + edge.right * ROWS, inside, 0)
    return Edge(left, right, tl.load(table + edge.weight * ROWS, inside, 0) if WIDTH == 3 else right)


@triton.jit
def _sum(values: Edge, WIDTH: tl.constexpr) -> tl.tensor:
    return values.left + values.right + values.weight if WIDTH == 3 else values.left + values.right


@triton.jit
def _product(values: Edge, WIDTH: tl.constexpr) -> tl.tensor:
    return values.left * values.right * values.weight if WIDTH == 3 else values.left * values.right


@triton.jit
def _execute(
    team: Team,
    code: Code,
    form: tl.tensor,
    AIM: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Blocks are flat here, or Triton would pass them through shared memory at every step."""
    lane = tl.arange(0, LANES * ROWS) // ROWS
    table = team.table + tl.arange(0, LANES * ROWS) % ROWS
    notes = table + code.notes * ROWS
    at, done = team.member * LANES, 0
    end, next_end = tl.load(code.ends), tl.load(code.ends + 1)
    first, second = _fetch(code, at + lane, 0, WIDTH), _fetch(code, at + lane, 1, WIDTH)
    while done < code.num_rounds:
        inside, target = at + lane < end, (code.first_result + at + lane) * ROWS
        of_first, of_second = (
            _read(table, first, inside, WIDTH, ROWS),
            _read(table, second, inside, WIDTH, ROWS),
        )
        if AIM == TANGENTS:
            first_tangent = _sum(_read(notes, first, inside, WIDTH, ROWS), WIDTH)
            second_tangent = _sum(_read(notes, second, inside, WIDTH, ROWS), WIDTH)

        # The next instructions do not depend on these values, so they load meanwhile.
        ends_round = at + team.size * LANES >= end
        at = tl.where(ends_round, end + team.member * LANES, at + team.size * LANES)
        first, second = _fetch(code, at + lane, 0, WIDTH), _fetch(code, at + lane, 1, WIDTH)

        if AIM == SUMS and form == PLAIN:
            value = _product(of_first, WIDTH) + _product(of_second, WIDTH)
        else:
            x, y = _sum(of_first, WIDTH), _sum(of_second, WIDTH)
            value = tl.maximum(x, y)
            lead = tl.where(value > -INFINITY, y - x, -INFINITY)
            if AIM != BEST:
                odds = tl.exp(-tl.abs(lead.to(ROUNDING)))
                value += tl.log(1 + odds)
            if AIM == TANGENTS:
                likelier = tl.where(lead > 0, second_tangent, first_tangent)
                other = tl.where(lead > 0, first_tangent, second_tangent)
                tl.store(notes + target, likelier + odds / (1 + odds) * (other - likelier), inside)
            elif AIM != SUMS:
                tl.store(notes + target, lead, inside)
        tl.store(table + target, value, inside)
        if ends_round:
            done += 1
            end, next_end = next_end, tl.load(code.ends + done + 1)
            meet(team)


@triton.jit
def _read_root(
    value: tl.tensor, form: tl.tensor, may_tame: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its logarithm, what divides the flows, and whether the row must try the next form."""
    if form == PLAIN:
        log_value, divisor, goes_again = tl.log(value), 1 / value, value < _SMALLEST_PLAIN
    else:
        log_value, divisor = value, tl.where(value == -INFINITY, 0, value)
        # Under a huge mask that has to be broken, the value is right but the flows are not.
        goes_again = tl.abs(divisor) > tl.where(may_tame & (form == LOGS), LARGEST, INFINITY)
    return log_value, divisor, goes_again


@unspecialized
def sweep(
    log_values: tl.tensor,
    tables: tl.tensor,
    arrivals: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    derivatives: tl.tensor,
    leaf_variables: tl.tensor,
    leaf_states: tl.tensor,
    count: tl.tensor,
    num_rounds: tl.tensor,
    root_slot: tl.tensor,
    num_leaves: tl.tensor,
    num_weights: tl.tensor,
    rows: tl.tensor,
    slots_a_row: tl.tensor,
    first_form: tl.tensor,
    leaves: tl.tensor,
    leaves_stride: tl.tensor,
    leaves_hold: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    weights_hold: tl.tensor,
    evidence: tl.tensor,
    evidence_stride: tl.tensor,
    evidence_holds: tl.tensor,
    of_leaves: tl.tensor,
    of_leaves_stride: tl.tensor,
    of_leaves_hold: tl.tensor,
    of_weights: tl.tensor,
    of_weights_stride: tl.tensor,
    of_weights_hold: tl.tensor,
    scales: tl.tensor,
    is_scaled: tl.tensor,
    direction: tl.tensor,
    AIM: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    HAS_MEMBERS: tl.constexpr,
) -> None:
    """The grid is `(teams, members)`. A team takes every so many blocks of rows, in the same slots."""
    ROUNDING: tl.constexpr = tl.float32 if AIM == DRAWS else log_values.dtype.element_ty
    number, one = tl.program_id(0).to(tl.int64), num_leaves + num_weights
    size = tl.num_programs(1) if HAS_MEMBERS else 1
    table = tables + number * slots_a_row * ROWS
    team = Team(table, arrivals + number * ARRIVALS_APART, tl.program_id(1), size)
    flag = one + 2 + count  # the slot after the last result
    code = Code(slots, count, ends, num_rounds, one + 2, flag + 1)
    gives_flows = (of_leaves_hold == FLOWS) | (of_leaves_hold == LOGIT_GRADIENTS)
    gives_flows |= (of_weights_hold == FLOWS) | (of_weights_hold == LOGIT_GRADIENTS)

    first_row = number * ROWS
    while first_row < rows:
        row = first_row + tl.arange(0, ROWS)[None, :]
        is_pending, row = row < rows, tl.minimum(row, rows - 1)
        own_leaves = Matrix(leaves + row * leaves_stride, leaves_hold, 0 * num_leaves, num_leaves)
        own_weights = Matrix(weights + row * weights_stride, weights_hold, num_leaves, num_weights)
        for_leaves = Result(of_leaves + row * of_leaves_stride, of_leaves_hold, of_leaves, False)
        total, is_total = of_weights + number * of_weights_stride, (is_scaled != 0) & (AIM == SUMS)
        for_weights = Result(of_weights + row * of_weights_stride, of_weights_hold, total, is_total)
        form = first_form
        while form <= TAMED_LOGS:
            zero = tl.where(form == PLAIN, 0, -INFINITY).to(tl.float64)
            tl.store(places(team, one, ROWS), tl.where(form == PLAIN, 1, 0))
            tl.store(places(team, one + 1, ROWS), zero)
            tl.store(places(team, flag, ROWS), 0)
            meet(team)
            put_factors(team, own_leaves, form, flag, LANES, ROWS)
            if WIDTH == 3:
                put_factors(team, own_weights, form, flag, LANES, ROWS)
            if AIM == TANGENTS:
                put_direction(team, direction + row * one, one, code.notes, LANES, ROWS)
            meet(team)
            if evidence_holds != ABSENT:
                known = evidence + row * evidence_stride
                rule_out(team, known, leaf_variables, leaf_states, num_leaves, zero, LANES, ROWS)
                meet(team)

            _execute(team, code, form, AIM, ROUNDING, WIDTH, LANES, ROWS)

            value = tl.load(places(team, root_slot, ROWS)) + tl.load(places(team, flag, ROWS))
            log_value, divisor, goes_again = _read_root(value, form, gives_flows & (AIM == SUMS))
            if first_form == PLAIN:  # Rounding may end just above 1.
                log_value = tl.where(log_value > 0, 0, log_value)
            if (form != TAMED_LOGS) & (team.member == 0):
                tl.store(log_values + row, log_value, is_pending)

            if AIM <= TANGENTS:
                scale = tl.load(scales + row, row < rows * is_scaled, 1).to(tl.float64)
                if AIM == TANGENTS:
                    scale -= tl.load(places(team, code.notes + root_slot, ROWS))
                root = Root(divisor, scale, is_pending & ~goes_again, form, derivatives, code.notes)
                take_flows(team, root, own_leaves, for_leaves, AIM == TANGENTS, LANES, ROWS)
                if WIDTH == 3:
                    take_flows(team, root, own_weights, for_weights, AIM == TANGENTS, LANES, ROWS)
            is_pending &= goes_again
            form = tl.where(tl.max(is_pending.to(tl.int32)) > 0, form + 1, TAMED_LOGS + 1)
            meet(team)
        first_row += tl.num_programs(0) * ROWS
