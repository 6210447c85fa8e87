"""What the benchmarks share."""

import math
import os
import platform
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

LOCK, READY = "timing.lock", "Ready to time."
TRAINED_LOGIT = 14  # how much further towards a valid output a trained network lies
_BURST_SECONDS = 0.002


def data_folder():
    if "NEUROSYM_DATA" not in os.environ:
        raise SystemExit("Set NEUROSYM_DATA to the data folder; docs/benchmarks.md lists what it must hold.")
    return Path(os.environ["NEUROSYM_DATA"])


def seconds(call, budget=0.3):
    """The median of at least three calls after a first one; or of two, if each takes seconds."""
    times = []
    while len(times) < (2 if times and times[-1] > 2 else 4) or sum(times[1:]) < budget:
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def gpu_seconds(call, budget=0.02):
    """Of one call among others. Waiting for the GPU after each would take longer than the quickest do."""
    for _ in range(2):  # A compiled function records its graphs in its second call.
        call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    calls = math.ceil(_BURST_SECONDS / (time.perf_counter() - start))

    def burst():
        for _ in range(calls):
            call()

    return seconds(burst, budget) / calls


def captured(call):
    """A function that replays a warm call as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")  # A wait during the capture would spoil later calls too.
    try:
        with torch.cuda.stream(stream):
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def attempt(measure):
    """What it gives, or a word that says why it gave nothing."""
    try:
        return measure()
    except torch.OutOfMemoryError:
        return "no memory"
    except RuntimeError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return "failed"


@contextmanager
def alone():
    """Benchmarks warm up side by side, and take turns to time."""
    torch.cuda.empty_cache()
    print(READY, file=sys.stderr, flush=True)
    with FileLock(Path(tempfile.gettempdir(), LOCK)):
        yield


def timed(call, *arguments, **options):
    """The result of one call, and this process's CPU seconds for it."""
    start = time.process_time()
    return call(*arguments, **options), time.process_time() - start


def hardware(device="cpu"):
    processor = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def header(*names):
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def line(*cells):
    def text(cell):
        if isinstance(cell, float):
            return f"{cell:,.0f}" if cell >= 1000 else f"{cell:.3g}"
        return f"{cell:,}" if isinstance(cell, int) else cell

    print(f"| {' | '.join(map(text, cells))} |", flush=True)


def spread(values, digits=3):
    """The mean ± the standard deviation. One value has none, and any that is not finite leaves a blank."""
    values = list(map(float, values))
    if not all(map(math.isfinite, values)):
        return ""
    mean = f"{statistics.mean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def spreads(runs, digits=3):
    """The `spread` of each figure that the runs list."""
    return [spread(values, digits) for values in zip(*runs, strict=True)]


def peak_megabytes(device="cpu"):
    """A function that tells how far memory has risen since this call. On the CPU it needs Linux."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        return lambda: (torch.cuda.max_memory_allocated() - start) / 1e6

    def highest():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3

    Path("/proc/self/clear_refs").write_text("5")
    start = highest()
    return lambda: highest() - start
