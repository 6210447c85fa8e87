"""How a batch is spread over the device."""

from functools import lru_cache
from typing import NamedTuple

WORKSPACE_SLOTS = 1 << 27  # 1 GiB. A single row may take more.
_THREADS_A_PROCESSOR = 1024
REGISTERS = 65536 // _THREADS_A_PROCESSOR
_THREADS = (256, 1024)
#: Nanoseconds that a processor needs for an instruction, by the rows in its block.
_INSTRUCTION_COST = {1: 1.5, 4: 2.5, 16: 5.0}
_STEP_COST = 300  # to wait for a load and a barrier
_THREAD_COST = 0.25  # in each step, even for a thread without work
_MEETING_COST = 1500  # for each round, in a team of several members


class Tiling(NamedTuple):
    rows: int  # in a block
    lanes: int  # instructions that a program does at once
    warps: int
    teams: int
    members: int


@lru_cache(maxsize=1024)
def tiling_for(count: int, rounds: int, rows: int, rows_that_fit: int, processors: int, keep: bool) -> Tiling:
    """The quickest by a rough model. To `keep` the slots of all rows, each block needs its own team."""
    options = []
    for block, instruction_cost in _INSTRUCTION_COST.items():
        blocks, room = -(-rows // block), rows_that_fit // block
        if block > 1 and (not room or (keep and blocks > room)):
            continue
        work = count * instruction_cost
        for threads in _THREADS:
            resident = _THREADS_A_PROCESSOR // threads * processors
            teams = blocks if keep else max(1, min(blocks, room, resident))
            for members in {1, max(1, processors // teams)}:
                steps = rounds + count * block / (threads * members)
                meetings = rounds if members > 1 else 0
                latency = steps * (_STEP_COST + threads * _THREAD_COST) + meetings * _MEETING_COST
                sharing = -(-min(teams, resident) // processors)
                turns = -(-blocks // min(teams, resident))
                cost = turns * max(latency, sharing * work / members)
                options.append((cost, Tiling(block, threads // block, threads // 32, teams, members)))
    return min(options)[1]
