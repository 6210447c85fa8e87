"""The semantic loss with its gradient, beside KLay's faster mode.

python experiments/loss_speed.py [--device cuda] [--plot docs/speed.png]

KLay compiles for all circuits side by side, and then one library at a time is timed. Results are checked
against each other first. On a GPU, calls are timed as they are, and again as captured CUDA graphs.

The compiles take minutes for each circuit, and torch keeps them. So they can be made beforehand, with
`--compile-only` and the same `--seed` and number of threads.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import circuits
import torch
from klay_peer import klay_loss, without_own_graphs
from other_circuits import OTHERS
from timing import (
    TRAINED_LOGIT,
    alone,
    attempt,
    captured,
    gpu_seconds,
    hardware,
    header,
    line,
    peak_megabytes,
    seconds,
)
from torch.nn.functional import logsigmoid

import neurosym as ns

COMPILED_BATCHES = (1, 32, 33)  # The last shows that a compile serves other sizes too.
MOST_CHECKED = 32  # rows, of KLay against ours
MOST_WORK = {"cpu": 2.5e8, "cuda": 1.6e9}  # edges times rows that fit KLay in memory


class Timing(NamedTuple):
    """Each is a number, or a word that says why there is none."""

    eager_ms: float | str
    captured_ms: float | str = ""
    megabytes: int | str = ""

    @classmethod
    def missing(cls, why):
        return cls(why, why)


def loss_in(library, name, constraint, options):
    if library in ("neurosym", "trained"):
        return ns.SemanticLoss(constraint)
    if library == "floor":
        return lambda z: -logsigmoid(z).mean()
    return klay_loss(name, constraint.circuit, options.device, library == "compiled", options.static)


def step(loss, z):
    value = loss(z)
    return value, torch.autograd.grad(value, z)[0]


def fits_klay(constraint, batch, device):
    return batch * constraint.size <= MOST_WORK[device]


def prepared(library, name, constraint, options):
    """Compiles and checks. Returns a function that gives each batch's `Timing`."""
    device, loss = options.device, loss_in(library, name, constraint, options)
    is_peer = library in ("klay", "compiled")
    other = loss_in("klay" if library == "compiled" else "neurosym", name, constraint, options)
    peak = peak_megabytes(device)
    batches = [batch for batch in options.batches if not is_peer or fits_klay(constraint, batch, device)]

    def logits(batch):
        noise = torch.randn(batch, constraint.width, device=device)
        if library == "trained":  # Such a network is sure of some valid output.
            valid = ns.ConstrainedBernoulli(constraint, noise[0]).mode
            noise += TRAINED_LOGIT * (2 * valid - 1)
        return noise.requires_grad_()

    def check(batch):
        z = logits(batch)
        torch.testing.assert_close(step(loss, z), step(other, z), rtol=1e-3, atol=2e-3 / batch)

    if library == "compiled":
        for batch in batches if options.static else COMPILED_BATCHES:
            check(batch)
    elif library == "neurosym" and device == "cuda":
        for batch in batches:  # Each may need kernels of its own.
            step(loss, logits(batch))

    def timing(batch):
        if library == "klay" and batch <= MOST_CHECKED:
            check(batch)
        call = partial(step, loss, logits(batch))
        if device == "cpu":
            return Timing(1e3 * seconds(call), megabytes=round(peak()))
        rise = peak_megabytes(device)
        eager_ms, megabytes = attempt(lambda: 1e3 * gpu_seconds(call)), round(rise())
        with without_own_graphs() if library == "compiled" else nullcontext():
            captured_ms = attempt(lambda: 1e3 * gpu_seconds(captured(call)))
        return Timing(eager_ms, captured_ms, megabytes)

    def measure():
        found = {batch: timing(batch) for batch in batches}
        torch.cuda.empty_cache()
        return dict.fromkeys(options.batches, Timing.missing("no memory")) | found

    return measure


def serve(pipe, *arguments):
    measure = prepared(*arguments)
    pipe.send("ready")
    pipe.recv()
    pipe.send(measure())


class Apart:
    """`prepared`, in a process of its own."""

    def __init__(self, library, name, constraint, options):
        self._batches, self._why = options.batches, None
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = (theirs, library, name, constraint, options)
        self._process = multiprocessing.get_context("spawn").Process(
            target=serve, args=arguments, daemon=True
        )
        self._process.start()
        theirs.close()

    def wait(self, deadline=None):
        """Until it is prepared. One that is late is ended."""
        if not self._pipe.poll(deadline and max(deadline - time.monotonic(), 0)):
            self._why = "no time"
            self.end()

    def end(self):
        self._process.kill()
        self._process.join()

    def __call__(self):
        try:
            with suppress(EOFError, ConnectionError):
                if not self._why:
                    self._pipe.send(self._pipe.recv())
                    return self._pipe.recv()
            return dict.fromkeys(self._batches, Timing.missing(self._why or "failed"))
        finally:
            self.end()


def ratio(ours, *peers):
    """To the fastest peer that has a time."""
    times = [peer for peer in peers if not isinstance(peer, str)]
    return min(times) / ours if times and not isinstance(ours, str) else ""


def summary(label, ratios):
    if numbers := [each for each in ratios if not isinstance(each, str)]:
        mean, least = statistics.geometric_mean(numbers), min(numbers)
        print(f"- {label}: {mean:.1f}x in the geometric mean of {len(numbers)}, {least:.1f}x at least")


def cpu_table(constraints, compiled, options):
    """Each library has a new process, so that its memory can be told."""
    times = ["ms", "KLay ms", "compiled ms", "ratio", "trained ms", "floor ms"]
    header("circuit", "edges", "batch", *times, "moved MB", "peak MB", "KLay MB")
    ratios = {}
    for name, constraint in constraints.items():
        libraries = ("neurosym", "trained", "klay", "floor")
        results = [Apart(library, name, constraint, options)() for library in libraries]
        results.append(compiled[name]())
        arities = constraint.circuit.arities
        for batch in options.batches:
            ours, trained, klay, floor, fused = (each[batch] for each in results)
            times = [ours.eager_ms, klay.eager_ms, fused.eager_ms]
            ratios[name, batch] = ratio(*times)
            # The logits in, their gradients out, and each choice's share written once and read once.
            moved = 8 * batch * (constraint.width + int(arities[arities > 1].sum())) / 1e6
            rest = [trained.eager_ms, floor.eager_ms, moved, ours.megabytes, klay.megabytes]
            line(name, constraint.size, batch, *times, ratios[name, batch], *rest)
    print()
    summary("Batch 1", [each for (_, batch), each in ratios.items() if batch == 1])
    summary("Batches of 32 and more", [each for (_, batch), each in ratios.items() if batch >= 32])
    return ratios


def gpu_table(constraints, contenders, options):
    ways = ("eager", "captured")
    columns = [column for way in ways for column in (f"{way} ms", "KLay ms", "compiled ms", "ratio")]
    header("circuit", "edges", "batch", *columns, "peak MB", "KLay MB")
    ratios, of_compiled = {way: {} for way in ways}, set()
    for name, constraint in constraints.items():
        results = [measure() for measure in contenders[name]]
        for batch in options.batches:
            *by_way, megabytes = zip(*(each[batch] for each in results), strict=True)
            cells = []
            for way, times in zip(ways, by_way, strict=True):
                ratios[way][name, batch] = ratio(*times)
                cells += [*times, ratio(*times)]
                if not isinstance(times[-1], str):
                    of_compiled.add((way, name, batch))
            line(name, constraint.size, batch, *cells, *megabytes[:2])
    print()
    for way, found in ratios.items():
        summary(f"All, {way}", found.values())
        summary(f"The other circuits, {way}", [found[case] for case in found if case[0] in OTHERS])
        summary(f"Where KLay compiled, {way}", [found[case] for case in found if (way, *case) in of_compiled])
    return ratios["captured"]


def plot(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    names, batches = (list(dict.fromkeys(axis)) for axis in zip(*ratios, strict=True))
    for shift, batch in enumerate(batches):
        bars = [(at + (shift - 2) / 6, ratios[name, batch] or 0) for at, name in enumerate(names)]
        axes.bar(*zip(*bars, strict=True), 1 / 6, label=f"batch {batch:,}", color=f"C{shift}")
    axes.set(yscale="log", ylim=(1, None), ylabel="times faster than KLay")
    axes.set_xticks(range(len(names)), names, rotation=25, ha="right")
    figure.legend(ncols=len(batches), loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=100)


def parsed():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--circuits", nargs="+", help="default: the benchmark's, and on a GPU some others too")
    add("--batches", nargs="+", type=int, default=circuits.BATCHES)
    add("--seed", type=int, default=random.randrange(10**6), help="of the random formula; default: a new one")
    add("--compile", nargs="*", help="compile KLay for these circuits only")
    add("--compile-seconds", type=float, help="give up the compiles that take longer")
    add("--compile-only", action="store_true", help="time nothing")
    add("--static", action="store_true", help="compile KLay anew for each batch above 1")
    add("--plot", type=Path)
    options = parser.parse_args()
    options.circuits = options.circuits or [*circuits.NAMES, *(OTHERS if options.device == "cuda" else ())]
    return options


def main():
    options = parsed()
    deadline = options.compile_seconds and time.monotonic() + options.compile_seconds
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Each circuit has a process already.
    print(f"{hardware(options.device)}; the random formula has seed {options.seed}")
    constraints = {
        name: OTHERS[name]() if name in OTHERS else circuits.constraint(name, options.seed)
        for name in options.circuits
    }
    wanted = [name for name in constraints if options.compile is None or name in options.compile]
    with ThreadPoolExecutor(len(constraints)) as pool:  # A start waits until the process has its circuit.
        processes = pool.map(lambda name: Apart("compiled", name, constraints[name], options), wanted)
        started = dict(zip(wanted, processes, strict=True))
    untried = partial(dict.fromkeys, options.batches, Timing.missing(""))
    compiled = dict.fromkeys(constraints, untried) | started
    table = partial(cpu_table, constraints, compiled)
    if options.device == "cuda":
        contenders = {
            name: [
                *(prepared(each, name, constraint, options) for each in ("neurosym", "klay")),
                compiled[name],
            ]
            for name, constraint in constraints.items()
        }
        table = partial(gpu_table, constraints, contenders)
    for process in started.values():
        process.wait(deadline)
        if options.compile_only:
            process.end()
    if options.compile_only:
        return
    with alone():
        ratios = table(options)
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()
