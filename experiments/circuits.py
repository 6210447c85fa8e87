"""The benchmark's constraints: tiny and huge, deep and shallow, narrow and wide."""

import random

from timing import data_folder

import neurosym as ns

SDDS = ["road_r.sdd", "sudoku_4.sdd", "4-grid.sdd", "seq_fun.sdd"]
BUILT = {
    "exactly(50,1000)": lambda: ns.exactly(50, 1000),
    "permutation(10)": lambda: ns.permutation(10),
    "cell_path(12,12)": lambda: ns.cell_path(12, 12),
}
NAMES = [*SDDS, "road_r.cnf", "s420.scan.cnf", "tire-1.cnf", *BUILT, "random"]
BATCHES = [1, 32, 128, 1024, 16384]


def random_clauses(seed, variables=36, clauses=80, reach=None):
    """Satisfiable 3-CNF. With a `reach`, each clause lies in a window of a shuffled order."""
    rng = random.Random(seed)
    planted, result = [rng.choice([-v, v]) for v in rng.sample(range(1, variables + 1), variables)], []
    while len(result) < clauses:
        start = rng.randrange(variables - (reach or variables) + 1)
        first, *rest = rng.sample(planted[start : start + (reach or variables)], 3)
        result.append([first, *(rng.choice([-x, x]) for x in rest)])
    return result


def constraint(name, seed=0):
    """Formulas become SDDs, as in KLay's own benchmark."""
    if name == "random":
        return ns.Constraint.from_clauses(random_clauses(seed, 30, 50), 30, route="sdd")
    return (
        BUILT[name]() if name in BUILT else ns.read_constraint(data_folder() / name[-3:] / name, route="sdd")
    )
