"""A driver for Triton that compiles for an H100, and runs the PTX on this processor.

Each launch runs twice from the same memory, with blocks, warps and lanes in opposite orders. A race shows as
a difference between the two.
"""

import ctypes
import hashlib
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
import triton
from filelock import FileLock
from triton.backends.compiler import GPUTarget

from simulated_gpu import device
from simulated_gpu.ptx import Translation

MACHINE = Path(__file__).with_name("machine.h")
C_OPTIONS = "-O1 -march=native -shared -fPIC -fwrapv -fno-strict-aliasing -ffp-contract=off -w"
FAULTS = (None, "an access outside the tensors", "an access outside shared memory", "a misaligned access")
FAULTS += ("threads that miss a barrier", "blocks that wait for ever", "the end of the time")
SHARED_BYTES, MOST_THREADS = 232_448, 1024
MOST_BLOCKS = (2**31 - 1, 65_535, 65_535)


class Launch(ctypes.Structure):
    _fields_ = (
        ("grid", 3 * ctypes.c_int64),
        *[(name, ctypes.c_int64) for name in ("threads", "shared", "cooperative", "reversed", "num_tensors")],
        ("deadline", ctypes.c_double),
        ("bounds", ctypes.POINTER(ctypes.c_uint64)),
        ("parameters", ctypes.POINTER(ctypes.c_uint64)),
        ("line", ctypes.c_int64),
    )


@cache
def library_of(ptx):
    try:
        code = Translation(ptx.read_text()).code
    except NotImplementedError as error:  # Another Triton may choose other instructions.
        pytest.skip(f"{ptx} cannot be simulated: {error}")
    name = hashlib.sha256((code + MACHINE.read_text()).encode()).hexdigest()
    path = Path(triton.knobs.cache.dir, f"simulated-{name}.so")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command = ["cc", *C_OPTIONS.split(), f"-I{MACHINE.parent}", "-xc", "-", "-lm", "-o", path]
            subprocess.run(command, input=code, text=True, check=True)
    return ctypes.CDLL(path)


def as_word(kind, value):
    if kind.startswith("*"):
        if device.place_of(value) == device.HOST:
            raise ValueError("a kernel was given a tensor on the CPU")
        return value.data_ptr()
    if kind in ("fp32", "fp64"):
        return int.from_bytes((ctypes.c_float if kind == "fp32" else ctypes.c_double)(value), "little")
    if not -(2 ** (int(kind[1:]) - 1)) <= value < 2 ** (int(kind[1:]) - kind.startswith("i")):
        raise OverflowError(f"{value} is no {kind}")
    return value % 2**64


def words(values):
    return (len(values) * ctypes.c_uint64)(*values)


class Launcher:
    def __init__(self, source, metadata):
        self.metadata, self.signature = metadata, source.signature
        files = triton.runtime.cache.get_cache_manager(metadata.hash)
        self.ptx = Path(files.get_file(f"{metadata.name}.ptx"))

    def __call__(self, x, y, z, _stream, _function, _metadata, _launch_metadata, _enter, _exit, *arguments):
        assert all(count <= most for count, most in zip((x, y, z), MOST_BLOCKS, strict=True)), (x, y, z)
        named = zip(self.signature.items(), arguments, strict=True)
        given = {name: (kind, value) for (name, kind), value in named if kind != "constexpr"}
        device.enqueue(lambda: self._run_twice((x, y, z), given))

    def _run_twice(self, grid, given):
        storages = {name: value.untyped_storage() for name, (kind, value) in given.items() if "*" in kind}
        spans = {name: (storage.data_ptr(), storage.nbytes()) for name, storage in storages.items()}
        bounds = [end for start, size in set(spans.values()) for end in (start, start + size)]
        parameters = [as_word(*pair) for pair in given.values()] + [0, 0]  # and Triton's scratch memory
        threads, shared = 32 * self.metadata.num_warps, self.metadata.shared
        launch = Launch(grid, threads, shared, self.metadata.launch_cooperative_grid, False, len(bounds) // 2)
        launch.bounds, launch.parameters = words(bounds), words(parameters)

        before = {span: ctypes.string_at(*span) for span in spans.values()}
        self._run(launch)
        first = {span: ctypes.string_at(*span) for span in before}
        for (start, size), content in before.items():
            ctypes.memmove(start, content, size)
        launch.reversed = True
        self._run(launch)
        if raced := [name for name, span in spans.items() if ctypes.string_at(*span) != first[span]]:
            raise RuntimeError(f"the order of the threads changes {raced} in {self.ptx}")

    def _run(self, launch):
        launch.deadline = device.state.deadline
        fault = FAULTS[library_of(self.ptx).run(ctypes.byref(launch))]
        device.check_time()
        if fault:
            raise RuntimeError(f"{fault} at {self.ptx}:{launch.line + 1}")


class Driver:
    launcher_cls = Launcher

    def __init__(self):
        self.utils = self

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_active_torch_device(self):
        return torch.device("cuda", 0)

    def get_device_properties(self, _device):
        return {"max_shared_mem": SHARED_BYTES}

    def load_binary(self, *_):
        """A module, a function, the registers, the spills, and the most threads."""
        return self, self, 0, 0, MOST_THREADS

    def unload_module(self, _module):
        """Nothing was loaded."""
