"""Compiling DIMACS files beside `SddManager.from_cnf_file`, and the builders. Nothing is cached.

python experiments/compile_speed.py [--timeout 120] [published] [fresh] [builders]

Our time has all of `Constraint.from_dimacs`, its child process included; PySDD's is the one call. Both sizes
are edges of the smooth circuit. Where PySDD runs out of time, the limit stands in for its time.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from circuits import random_clauses
from timing import data_folder, header, line, peak_megabytes

import neurosym as ns

PYSDD = """
import sys, time
from pysdd.sdd import SddManager
start = time.perf_counter()
manager, root = SddManager.from_cnf_file(sys.argv[1].encode())
print("seconds", time.perf_counter() - start)
root.save(b"peer.sdd"), manager.vtree().save(b"peer.vtree")
"""


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def compare(paths, folder, timeout):
    header("formula", "seconds", "PySDD seconds", "ratio", "edges", "PySDD edges", "ratio")
    speeds, sizes = [], []
    for path in paths:
        ours, seconds = timed(lambda path=path: ns.Constraint.from_dimacs(path, timeout=timeout))
        try:
            command = [sys.executable, "-c", PYSDD, path.resolve()]
            output = subprocess.run(
                command, cwd=folder, timeout=timeout, capture_output=True, text=True, check=True
            ).stdout
        except subprocess.TimeoutExpired:
            speeds.append(timeout / seconds)
            line(path.stem, seconds, f"over {timeout}", f"over {speeds[-1]:.0f}", ours.size, "", "")
            continue
        theirs, peer = float(output.split("seconds")[1].split()[0]), ns.read_constraint(folder / "peer.sdd")
        assert ours.equivalent(peer)
        speeds.append(theirs / seconds)
        sizes.append(ours.size / peer.size)
        line(path.stem, seconds, theirs, speeds[-1], ours.size, peer.size, sizes[-1])
    speed, size = map(statistics.geometric_mean, (speeds, sizes))
    print(f"Geometric means: {speed:.1f}x faster, {size:.2f}x as large")


def published(folder, timeout):
    """Neither compiler finishes the two files that are left out."""
    paths = sorted((data_folder() / "cnf").glob("*.cnf"))
    compare([path for path in paths if path.stem not in ("sudoku_9", "logistics.a")], folder, timeout)


def colouring(seed, side):
    """Three colours for a grid that has lost a fifth of its edges."""
    rng, nodes = random.Random(seed), side * side
    edges = [(a, b) for a in range(nodes) for b in (a + 1, a + side) if b < nodes and (b % side or b > a + 1)]
    clauses = [[3 * node + colour for colour in (1, 2, 3)] for node in range(nodes)]
    clauses += [[-3 * node - a, -3 * node - b] for node in range(nodes) for a, b in ((1, 2), (1, 3), (2, 3))]
    return clauses + [[-3 * a - c, -3 * b - c] for a, b in edges if rng.random() < 0.8 for c in (1, 2, 3)]


def fresh(folder, timeout):
    seed = random.randrange(10**6)
    formulas = {f"random-{n}": random_clauses(seed, n, 2 * n) for n in (25, 35)}
    formulas |= {f"banded-{n}": random_clauses(seed, n, 2 * n, reach) for n, reach in ((80, 12), (200, 8))}
    formulas |= {f"colouring-{side}": colouring(seed, side) for side in (5, 6)}
    for name, clauses in formulas.items():
        variables = max(abs(x) for c in clauses for x in c)
        body = "".join(f"{' '.join(map(str, c))} 0\n" for c in clauses)
        (folder / f"{name}.cnf").write_text(f"p cnf {variables} {len(clauses)}\n{body}")
    print(f"\nSeed {seed}")
    compare([folder / f"{name}.cnf" for name in formulas], folder, timeout)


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
