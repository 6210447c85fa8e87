"""A team is the programs that work on one block of rows. Most have one member; large circuits need more."""

from typing import NamedTuple

import triton
import triton.language as tl


class Team(NamedTuple):
    """As one of its members sees it."""

    table: tl.tensor  # its slots, `(slots, ROWS)` in float64
    arrivals: tl.tensor  # counts the members that have reached a barrier, from 0
    member: tl.tensor
    size: tl.tensor


@triton.jit
def meet(team: Team) -> None:
    """Wait until every member's stores can be read. Several members need a cooperative launch."""
    tl.debug_barrier()
    if team.size > 1:
        ticket = tl.atomic_add(team.arrivals, 1, sem="acq_rel")
        everyone = (ticket // team.size + 1) * team.size
        arrived = ticket + 1
        while arrived < everyone:
            arrived = tl.atomic_add(team.arrivals, 0, sem="acquire")
        tl.debug_barrier()
