"""Constraints that the GPU kernels were not tuned to. Keep them out of the work on those."""

import circuits

import neurosym as ns

OTHERS = {
    "at_most(2,12)": lambda: ns.at_most(2, 12),
    "cell_path(3,12)": lambda: ns.cell_path(3, 12),
    "s298.scan.cnf": lambda: circuits.constraint("s298.scan.cnf"),
    "tree of 4,000": lambda: ns.hierarchy({f"n{label}": f"n{(label - 1) // 8}" for label in range(1, 4000)}),
    "at_most(100,300)": lambda: ns.at_most(100, 300),
    "permutation(14)": lambda: ns.permutation(14),
}
