"""Compiling DIMACS files beside PySDD's default and dsharp alone, and the builders. Nothing is cached.

python experiments/compile_speed.py [--timeout 20] [published] [fresh] [builders] [ontologies]

Each side goes from the file to a `Constraint`, so the peers' output is read, smoothed and shrunk by our
readers. Times are CPU seconds of all processes, but for PySDD's start. A peer's limit stands in for its time.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from formulas import generated
from timing import data_folder, header, line, peak_megabytes

import neurosym as ns
from neurosym.compiler.top_down import dsharp_path
from neurosym.formats.arff import read_arff
from neurosym.logic.builders.hierarchies import Taxonomy

PYSDD = """
import sys, time
from pysdd.sdd import SddManager
print("start", time.process_time())
manager, root = SddManager.from_cnf_file(sys.argv[1].encode())
root.save(b"peer.sdd"), manager.vtree().save(b"peer.vtree")
"""
NOTICEABLE_SECONDS = 0.1


class Result(NamedTuple):
    constraint: ns.Constraint | None
    seconds: float


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(call):
    start = cpu_seconds()
    return Result(call(), cpu_seconds() - start)


def peer(command, output, timeout):
    limit = partial(resource.setrlimit, resource.RLIMIT_CPU, (timeout, timeout))
    run = partial(
        subprocess.run, command, cwd=output.parent, capture_output=True, text=True, preexec_fn=limit
    )
    process, compiling = timed(run)
    if process.returncode:
        return Result(None, timeout)
    constraint, reading = timed(partial(ns.read_constraint, output))
    starting = sum(
        float(text.split()[1]) for text in process.stdout.splitlines() if text.startswith("start ")
    )
    return Result(constraint, compiling - starting + reading)


def compare(paths, folder, timeout):
    header("formula", "seconds", "PySDD", "dsharp", "edges", "PySDD", "dsharp")
    rows = []
    for path in map(Path.resolve, paths):
        ours = timed(partial(ns.Constraint.from_dimacs, path))
        peers = [
            peer([sys.executable, "-c", PYSDD, path], folder / "peer.sdd", timeout),
            peer([dsharp_path(), "-q", "-Fnnf", "peer.nnf", path], folder / "peer.nnf", timeout),
        ]
        assert all(
            ours.constraint.equivalent(each.constraint) for each in peers if each.constraint is not None
        )
        times = [f"over {timeout}" if each.constraint is None else each.seconds for each in (ours, *peers)]
        line(
            path.stem,
            *times,
            *("" if each.constraint is None else each.constraint.size for each in (ours, *peers)),
        )
        rows.append((ours, peers))
    summarise(rows)


def summarise(rows):
    """Over the formulas on which we, or the faster peer, take a noticeable time."""
    speeds, sizes = [], []
    for ours, peers in rows:
        times = [each.seconds for each in peers]
        if max(ours.seconds, min(times)) > NOTICEABLE_SECONDS:
            speeds.append([seconds / ours.seconds for seconds in (*times, min(times))])
            if finished := [each.constraint.size for each in peers if each.constraint is not None]:
                sizes.append(ours.constraint.size / min(finished))
    header(
        "formulas",
        "times faster than PySDD",
        "than dsharp",
        "than the faster",
        "times the smaller size",
        "at most",
    )
    means = map(statistics.geometric_mean, [*zip(*speeds, strict=True), sizes])
    line(len(speeds), *means, max(sizes))


def published(folder, timeout):
    """No compiler finishes the file that is left out."""
    paths = sorted((data_folder() / "cnf").glob("*.cnf"))
    compare([path for path in paths if path.stem != "sudoku_9"], folder, timeout)


def fresh(folder, timeout):
    seed = random.randrange(10**6)
    formulas = generated(seed)
    for name, clauses in formulas.items():
        variables = max(abs(x) for c in clauses for x in c)
        body = "".join(f"{' '.join(map(str, c))} 0\n" for c in clauses)
        (folder / f"{name}.cnf").write_text(f"p cnf {variables} {len(clauses)}\n{body}")
    print(f"\nSeed {seed}")
    compare([folder / f"{name}.cnf" for name in formulas], folder, timeout)


def ontologies(folder, timeout):
    header("hierarchy", "by", "edges", "seconds")
    for name in ("eisen_GO", "spo_GO", "cellcycle_GO"):
        parents = read_arff(data_folder() / "hmc" / f"{name}.valid.arff").parents
        for way, build in {
            "hierarchy": partial(ns.hierarchy, parents),
            "dsharp": partial(ns.Constraint.compile, Taxonomy(parents), route="top_down"),
        }.items():
            start = cpu_seconds()
            try:
                outcome = build(timeout=timeout).size
            except ns.CompileLimitError as error:
                outcome = str(error).partition(". ")[0]
            line(name, way, outcome, cpu_seconds() - start)


def builders(folder, timeout):
    header("builder", "edges", "seconds", "peak MB", "again, seconds")
    for name, build in {
        "cell_path(12, 12)": lambda: ns.cell_path(12, 12),
        "grid_path(12, 12, 0, 143)": lambda: ns.grid_path(12, 12, 0, 143),
        "exactly(50, 1000)": lambda: ns.exactly(50, 1000),
        "exactly(50, 10000)": lambda: ns.exactly(50, 10000),
        "20,000 labels, bushy": lambda: ns.hierarchy({str(i): str(i // 8) for i in range(1, 20_000)}),
        "20,000 labels, one chain": lambda: ns.hierarchy({str(i): str(i - 1) for i in range(1, 20_000)}),
        "200,000 labels, bushy": lambda: ns.hierarchy({str(i): str(i // 8) for i in range(1, 200_000)}),
    }.items():
        peak = peak_megabytes()
        constraint, seconds = timed(build)
        line(name, constraint.size, seconds, round(peak()), timed(build)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["published", "fresh", "builders"])
    parser.add_argument("--timeout", type=int, default=120)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["NEUROSYM_CACHE"] = name
        ns.Constraint.from_clauses([[1, 2]], 2)  # imports
        for part in options.parts:
            globals()[part](Path(name), options.timeout)
