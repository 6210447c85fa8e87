"""From the root to one state's leaves, by the notes of a sweep. A program walks a row, breadth first.

Its work grows with the state, and not with the circuit. For the k best, each state is an earlier one with a
single later choice changed (Lawler, 1972).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from neurosym.engine.gpu.launching import unspecialized
from neurosym.engine.gpu.taming import INFINITY

_SCANNED = tl.constexpr(512)  # offers that are compared at once


class Map(NamedTuple):
    slots: tl.tensor
    count: tl.tensor
    root: tl.tensor
    first_result: tl.tensor
    leaf_variables: tl.tensor
    leaf_states: tl.tensor
    num_leaves: tl.tensor
    num_variables: tl.tensor


class Children(NamedTuple):
    first_left: tl.tensor
    first_right: tl.tensor
    second_left: tl.tensor
    second_right: tl.tensor


@triton.jit
def _fill(start: tl.tensor, count: tl.tensor, value: tl.constexpr, LANES: tl.constexpr) -> None:
    first = 0
    while first < count:
        place = first + tl.arange(0, LANES)
        tl.store(start + place, value, place < count)
        first += LANES


@triton.jit
def _start(map: Map, queue: tl.tensor, state: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Returns the length of the queue. A row of value zero may miss some variables, so all start at 0."""
    tl.debug_barrier()
    _fill(state, map.num_variables, 0, LANES)
    tl.store(queue, map.root)
    tl.debug_barrier()
    return (map.root >= map.first_result).to(tl.int32)


@triton.jit
def _look(
    map: Map, leads: tl.tensor, nodes: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, Children]:
    """By how much the second edge of some queued nodes outweighs the first, and the children of both."""
    node = tl.load(nodes, inside, map.first_result)
    first = map.slots + node - map.first_result
    second = first + WIDTH * map.count
    children = Children(
        tl.load(first), tl.load(first + map.count), tl.load(second), tl.load(second + map.count)
    )
    return tl.load(leads + node * ROWS), children


@triton.jit
def _follow(
    map: Map,
    queue: tl.tensor,
    length: tl.tensor,
    state: tl.tensor,
    children: Children,
    takes_second: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Chosen leaves go into the state, and other children into the queue. Returns its new length."""
    left = tl.where(takes_second, children.second_left, children.first_left)
    right = tl.where(takes_second, children.second_right, children.first_right)
    queues_left, queues_right = inside & (left >= map.first_result), inside & (right >= map.first_result)
    added = queues_left.to(tl.int32) + queues_right.to(tl.int32)
    end = length + tl.cumsum(added, 0)
    tl.store(queue + end - added, left, queues_left)
    tl.store(queue + end - 1, right, queues_right)
    for side in tl.static_range(2):
        leaf = right if side else left
        is_leaf = inside & (leaf < map.num_leaves)
        variable = tl.load(map.leaf_variables + leaf, is_leaf, 0)
        tl.store(state + variable, tl.load(map.leaf_states + leaf, is_leaf, 0), is_leaf)
    tl.debug_barrier()
    return tl.max(end, 0)


@triton.jit
def _leads(tables: tl.tensor, row: tl.tensor, slots_a_row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The notes are the second half of a block's slots."""
    return tables + (row // ROWS * slots_a_row + slots_a_row // 2) * ROWS + row % ROWS


@unspecialized
def walk(
    states: tl.tensor,
    tables: tl.tensor,
    queues: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    root: tl.tensor,
    first_result: tl.tensor,
    leaf_variables: tl.tensor,
    leaf_states: tl.tensor,
    num_leaves: tl.tensor,
    num_variables: tl.tensor,
    longest: tl.tensor,
    slots_a_row: tl.tensor,
    rows: tl.tensor,
    copies: tl.tensor,
    seed: tl.tensor,
    DRAW: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """States `(copies, rows, variables)`: draws, or else the best."""
    map = Map(slots, count, root, first_result, leaf_variables, leaf_states, num_leaves, num_variables)
    number = tl.program_id(0).to(tl.int64)
    queue, key = queues + number * longest, tl.load(seed) if DRAW else 0
    while number < copies.to(tl.int64) * rows:
        state, leads = states + number * num_variables, _leads(tables, number % rows, slots_a_row, ROWS)
        done, length = 0, _start(map, queue, state, LANES)
        while done < length:
            place = done + tl.arange(0, LANES)
            inside, done = place < length, tl.minimum(done + LANES, length)
            lead, children = _look(map, leads, queue + place, inside, WIDTH, ROWS)
            takes_second = lead > 0
            if DRAW:
                takes_second = tl.rand(key, number * longest + place) < tl.sigmoid(lead.to(tl.float32))
            length = _follow(map, queue, length, state, children, takes_second, inside)
        number += tl.num_programs(0)


@triton.jit
def _highest(values: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and its first place."""
    tl.debug_barrier()
    best, best_place, first = tl.full((), -INFINITY, tl.float64), 0, 0
    while first < count:
        place = first + tl.arange(0, _SCANNED)
        top, lane = tl.max(tl.load(values + place, place < count, -INFINITY), 0, return_indices=True)
        best_place = tl.where(top > best, first + lane, best_place)
        best = tl.maximum(best, top)
        first += _SCANNED
    return best, best_place


@unspecialized
def rank(
    states: tl.tensor,
    tables: tl.tensor,
    queues: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    root: tl.tensor,
    first_result: tl.tensor,
    leaf_variables: tl.tensor,
    leaf_states: tl.tensor,
    num_leaves: tl.tensor,
    num_variables: tl.tensor,
    longest: tl.tensor,
    slots_a_row: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    scores: tl.tensor,
    all_offers: tl.tensor,
    all_changes: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The `k` best states of each row, and their `scores`, of which the sweep has left the first.

    For each place on the walk of each state, a program keeps whether it left the best edge there, and offers
    the score of doing so. After those offers come each state's best one.
    """
    map = Map(slots, count, root, first_result, leaf_variables, leaf_states, num_leaves, num_variables)
    row = tl.program_id(0).to(tl.int64)
    queue, changes = queues + row * longest, all_changes + row * k * longest
    offers = all_offers + row * k * (longest + 1)
    best_offers = offers + k.to(tl.int64) * longest
    while row < rows:
        leads = _leads(tables, row, slots_a_row, ROWS)
        is_undefined = tl.load(scores + row) != tl.load(scores + row)
        score = tl.load(leads + (root - slots_a_row // 2) * ROWS)
        found, parent, changed = tl.zeros((), tl.int64), tl.zeros((), tl.int64), -1
        while found < k:
            state, own = states + (found * rows + row) * num_variables, found * longest
            _fill(offers + own, longest, -INFINITY, LANES)
            done, length = 0, _start(map, queue, state, LANES)
            tl.store(scores + found * rows + row, tl.where(is_undefined, float("nan"), score))
            while done < length:
                place = done + tl.arange(0, LANES)
                inside, done = place < length, tl.minimum(done + LANES, length)
                lead, children = _look(map, leads, queue + place, inside, WIDTH, ROWS)
                inherited = tl.load(changes + parent * longest + place, inside & (place < changed), 0)
                is_changed, offer = (inherited != 0) | (place == changed), score - tl.abs(lead)
                tl.store(changes + own + place, is_changed.to(tl.int8), inside)
                tl.store(offers + own + place, offer, inside & (place > changed) & (offer > -INFINITY))
                length = _follow(map, queue, length, state, children, (lead > 0) != is_changed, inside)

            tl.store(best_offers + found, _highest(offers + own, length)[0])
            found += 1
            score, taken = _highest(best_offers, found)
            parent = taken.to(tl.int64)
            _, changed = _highest(offers + parent * longest, longest)
            tl.debug_barrier()
            tl.store(offers + parent * longest + changed, -INFINITY)
            tl.store(best_offers + parent, _highest(offers + parent * longest, longest)[0])
            changed = tl.where(score > -INFINITY, changed, -1)  # With none left, the best state repeats.
        row += tl.num_programs(0)
