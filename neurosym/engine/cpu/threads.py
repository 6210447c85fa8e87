"""Sharing a kernel's rows among torch's own threads.

Those threads spin for a while after each torch operation, so a second pool would only fight them for the
cores. numba's parallel loops are no option: they abort the process after a fork or under concurrent calls.
The threads enter the kernel's machine code directly, since passing the GIL around outlasts a small batch.
"""

import ctypes
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from neurosym.circuit.jit import cached, uncached_jit
from neurosym.engine.cpu.lanes import Lowering

Part = tuple[int, int, int]  # its number, its first row and its end row
_WORK_PER_THREAD = 20_000  # edges times rows that repay a thread
_WORK_PER_POOL_THREAD = 150_000  # A plain pool's threads have to be woken, and to take the GIL.
_IMPORTED_IN = os.getpid()
_NO_TEAM = 0
_TASK = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_GOMP_PARALLEL = ir.FunctionType(
    ir.VoidType(), [_TASK.as_pointer(), cgutils.voidptr_t, cgutils.int32_t, cgutils.int32_t]
)


class Split(NamedTuple):
    rows: int
    rows_each: int
    parts: int


def split_rows(rows: int, work_per_row: int, tile: int = 1) -> Split:
    """Into parts of whole tiles, for as many threads as the job repays."""
    tiles, threads = -(-rows // tile), rows * work_per_row // _WORK_PER_THREAD
    if threads > 1 and isinstance(_team(os.getpid()), ThreadPoolExecutor):
        threads = rows * work_per_row // _WORK_PER_POOL_THREAD
    if tiles <= 1 or threads <= 1:
        return Split(rows, rows, 1)
    rows_each = -(-tiles // min(threads, torch.get_num_threads())) * tile
    return Split(rows, rows_each, -(-rows // rows_each))


class Threaded:
    """`work(part, *arguments)` as a kernel, whose call `(split, *arguments)` runs all parts at once."""

    def __init__(self, work: Callable[..., None], **options: Any) -> None:
        one_part = uncached_jit(work, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)

        def parts(team: int, threads: int, plan: tuple[int, int, int, int], *arguments: Any) -> None:
            if not _take_turns(team, threads, plan, one_part, arguments):
                raise MemoryError("a CPU kernel ran out of memory")

        parts.__qualname__ = f"{work.__module__}.{work.__name__}"  # Machine code is linked by name.
        self.compiled = cached(uncached_jit(parts, no_cfunc_wrapper=True, **options), work)

    def __call__(self, split: Split, *arguments: object) -> None:
        rows, rows_each, parts = split
        team = _NO_TEAM if parts == 1 else _team(os.getpid())
        if isinstance(team, int):
            return self.compiled(team, torch.get_num_threads(), (0, parts, rows_each, rows), *arguments)
        first, *others = [(_NO_TEAM, 1, (part, part + 1, rows_each, rows)) for part in range(parts)]
        calls = [team.submit(self.compiled, *own, *arguments) for own in others]
        try:
            self.compiled(*first, *arguments)
        finally:  # The next call must not find them still in the workspace.
            wait(calls)
        for call in calls:
            call.result()


@cache
def _team(process: int) -> int | ThreadPoolExecutor:
    """OpenMP's entry point; or a plain pool where torch has none, or a fork may have broken it."""
    is_fresh = multiprocessing.parent_process() is None or multiprocessing.get_start_method() == "spawn"
    if process == _IMPORTED_IN and is_fresh:
        start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", _NO_TEAM)
        if address := ctypes.cast(start, ctypes.c_void_p).value:
            return address
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="neurosym")


@intrinsic
def _take_turns(
    typing: TypingContext,
    team: types.Type,
    threads: types.Type,
    plan: types.Type,
    work: types.Type,
    arguments: types.Type,
) -> Lowering:
    """The team's threads, or else this one, take parts until none is left. Returns whether all succeeded.

    `plan` has the first and the end part, the rows of each, and all the rows.
    """
    of_part = work.get_call_type(typing, (types.UniTuple(types.int64, 3), *arguments), {})
    compiled = work.dispatcher.overloads[of_part.args]

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        address, count, parts, _, given = values
        fields = [*cgutils.unpack_tuple(builder, parts), given, cgutils.true_bit]
        job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        task = _task(context, builder.module, job.type, compiled)
        data = builder.bitcast(job, cgutils.voidptr_t)
        with builder.if_else(cgutils.is_null(builder, address)) as (alone, together):
            with alone:
                builder.call(task, [data])
            with together:
                start = builder.inttoptr(address, _GOMP_PARALLEL.as_pointer())
                builder.call(start, [task, data, builder.trunc(count, cgutils.int32_t), cgutils.int32_t(0)])
        return builder.load(cgutils.gep_inbounds(builder, job, 0, len(fields) - 1))

    return types.boolean(team, threads, plan, work, arguments), emit


def _task(context: BaseContext, module: ir.Module, job_type: ir.Type, compiled: Any) -> ir.Function:
    """What each thread runs on the job that `_take_turns` lays out."""
    task = ir.Function(module, _TASK, module.get_unique_name("task"))
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    job = builder.bitcast(task.args[0], job_type)
    following, *constants, succeeded = (cgutils.gep_inbounds(builder, job, 0, field) for field in range(6))
    end, rows_each, rows, given = map(builder.load, constants)
    take = task.append_basic_block()
    builder.branch(take)

    builder.position_at_end(take)
    number = builder.atomic_rmw("add", following, end.type(1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", number, end)):
        builder.ret_void()
    first_row = builder.mul(number, rows_each)
    full = builder.add(first_row, rows_each)
    end_row = builder.select(builder.icmp_signed("<", full, rows), full, rows)
    part = cgutils.pack_array(builder, [number, first_row, end_row])
    arguments = [part, *cgutils.unpack_tuple(builder, given)]
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, arguments)
    with builder.if_then(status.is_error):
        builder.store(cgutils.false_bit, succeeded)
    builder.branch(take)
    return task
