"""How the factors get into a team's slots, and their flows out of them. Blocks are `(LANES, ROWS)`."""

from typing import NamedTuple

import triton
import triton.language as tl

from neurosym.engine.gpu.launching import INFINITY
from neurosym.engine.gpu.taming import shrinkage, shrunk
from neurosym.engine.gpu.teams import Team

#: What a matrix holds.
ABSENT, LOG_VALUES, LOGITS = map(tl.constexpr, range(3))
#: What slots hold. Rows try these in turn, until one serves.
PLAIN, LOGS, TAMED_LOGS = map(tl.constexpr, range(3))
#: What is returned for each factor. A term is its flow times its log-value.
NOTHING, FLOWS, LOGIT_GRADIENTS, TERMS = map(tl.constexpr, range(4))


class Matrix(NamedTuple):
    """The leaves or the weights of a block of rows."""

    rows: tl.tensor  # (1, ROWS) pointers
    holds: tl.tensor
    first_slot: tl.tensor
    num_slots: tl.tensor


class Result(NamedTuple):
    rows: tl.tensor  # (1, ROWS) pointers
    holds: tl.tensor
    total: tl.tensor  # where the team adds up its rows instead
    is_total: tl.tensor


class Root(NamedTuple):
    """What the flows of a block of rows need of their root."""

    divisor: tl.tensor  # (1, ROWS): its reciprocal if slots are plain, and else its logarithm
    scale: tl.tensor  # (1, ROWS)
    is_settled: tl.tensor  # (1, ROWS)
    form: tl.tensor
    derivatives: tl.tensor  # the slot of its derivative by each factor
    notes: tl.tensor  # how many slots further on the tangents lie


@triton.jit
def places(team: Team, slot: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return team.table + slot * ROWS + tl.arange(0, ROWS)[None, :]


@triton.jit
def _sigmoids(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    odds = tl.exp(-tl.abs(z))
    larger = 1 / (1 + odds)
    smaller = odds * larger
    return tl.where(z < 0, larger, smaller), tl.where(z < 0, smaller, larger)


@triton.jit
def _log_sigmoids(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    tail = tl.log(1 + tl.exp(-tl.abs(z)))
    return tl.minimum(-z, 0) - tail, tl.minimum(z, 0) - tail


@triton.jit
def put_factors(
    team: Team, matrix: Matrix, form: tl.tensor, flag: tl.tensor, LANES: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """A row with a NaN factor gets NaN in the slot `flag`."""
    columns = tl.where(matrix.holds == LOGITS, matrix.num_slots // 2, matrix.num_slots)
    given = tl.where(matrix.holds == ABSENT, 0, columns)
    scale = tl.full((1, ROWS), 1, tl.float64)
    if form == TAMED_LOGS:
        scale = shrinkage(matrix.rows, given, LANES)
    first = team.member * LANES
    while first < columns:
        column = first + tl.arange(0, LANES)[:, None]
        x = tl.load(matrix.rows + column, column < given, 0).to(tl.float64)
        is_undefined = ~(x < INFINITY)
        if matrix.holds == LOGITS:  # An infinite logit is a certainty.
            is_undefined = x != x
        tl.store(places(team, flag + 0 * column, ROWS), float("nan"), is_undefined)
        if form == TAMED_LOGS:
            x = shrunk(x, scale)
        if matrix.holds == LOGITS:
            if form == PLAIN:
                off, on = _sigmoids(x)
            else:
                off, on = _log_sigmoids(x)
            tl.store(places(team, matrix.first_slot + 2 * column, ROWS), off, column < columns)
            tl.store(places(team, matrix.first_slot + 2 * column + 1, ROWS), on, column < columns)
        else:
            if form == PLAIN:
                x = tl.exp(x)
            tl.store(places(team, matrix.first_slot + column, ROWS), x, column < columns)
        first += team.size * LANES


@triton.jit
def rule_out(
    team: Team,
    evidence: tl.tensor,
    leaf_variables: tl.tensor,
    leaf_states: tl.tensor,
    num_leaves: tl.tensor,
    zero: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first = team.member * LANES
    while first < num_leaves:
        leaf = first + tl.arange(0, LANES)[:, None]
        inside = leaf < num_leaves
        known = tl.load(evidence + tl.load(leaf_variables + leaf, inside, 0))
        contradicts = tl.abs(known - tl.load(leaf_states + leaf, inside, 0)) > 0
        tl.store(places(team, leaf, ROWS), zero, inside & contradicts)
        first += team.size * LANES


@triton.jit
def put_direction(
    team: Team,
    direction: tl.tensor,
    one: tl.tensor,
    notes: tl.tensor,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The tangents of the factors, and 0 for the two constants. They lie `notes` slots further on."""
    first = team.member * LANES
    while first < one + 2:
        slot = first + tl.arange(0, LANES)[:, None]
        tl.store(places(team, notes + slot, ROWS), tl.load(direction + slot, slot < one, 0), slot < one + 2)
        first += team.size * LANES


@triton.jit
def _flow(
    team: Team, root: Root, slot: tl.tensor, inside: tl.tensor, TANGENTS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """A factor's share of the root is its value times the root's derivative by it, over the root."""
    partner = tl.load(root.derivatives + slot, inside, 0)
    value = tl.load(places(team, slot, ROWS), inside, 0)
    derivative = tl.load(places(team, partner, ROWS), inside, 0)
    if root.form == PLAIN:
        flow = value * (derivative * root.divisor)
    else:
        flow = tl.exp(value + derivative - root.divisor)
    scale = root.scale
    if TANGENTS:
        scale += tl.load(places(team, root.notes + slot, ROWS), inside, 0)
        scale += tl.load(places(team, root.notes + partner, ROWS), inside, 0)
    return flow * scale


@triton.jit
def take_flows(
    team: Team,
    root: Root,
    matrix: Matrix,
    result: Result,
    TANGENTS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    slots_a_column = tl.where(result.holds == LOGIT_GRADIENTS, 2, 1)
    columns = tl.where(result.holds == NOTHING, 0, matrix.num_slots // slots_a_column)
    first = team.member * LANES
    while first < columns:
        column = first + tl.arange(0, LANES)[:, None]
        inside, slot = column < columns, matrix.first_slot + slots_a_column * column
        answer = _flow(team, root, slot, inside, TANGENTS, ROWS)
        if result.holds == LOGIT_GRADIENTS:
            through_on = _flow(team, root, slot + 1, inside, TANGENTS, ROWS)
            off, on = _sigmoids(tl.load(matrix.rows + column, inside, 0).to(tl.float64))
            answer = through_on * off - answer * on
        if result.holds == TERMS:
            log_value = tl.load(places(team, slot, ROWS), inside, 0)
            if root.form == PLAIN:
                log_value = tl.log(log_value)
            answer *= tl.where(log_value == -INFINITY, 0, log_value)
        if result.is_total:
            added = tl.sum(tl.where(root.is_settled, answer, 0), 1, keep_dims=True)
            tl.store(result.total + column, tl.load(result.total + column, inside, 0) + added, inside)
        else:
            tl.store(result.rows + column, answer, inside & root.is_settled)
        first += team.size * LANES
