"""Run the rows of docs/results.md, and print them as Markdown.

python experiments/reproduce.py [GROUP ...] [--seeds 0 1 2] [--out runs/results]

Finished runs are reused, so several processes may share the work by group.
"""

import argparse
import json
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path

from timing import spread

from neurosym.cli import main
from neurosym.commands.runs import METHODS

FUN = [f"{name}_FUN" for name in ("cellcycle", "derisi", "eisen", "gasch1", "seq", "spo")]
HMC = [*FUN, "Diatoms", "Enron", "ImCLEF07A", "cellcycle_GO", "eisen_GO", "spo_GO"]
DENSITY = ["nltcs", "msnbc", "kdd", "plants", "baudio", "jester", "bnetflix", "accidents", "dna", "book"]
LEARNERS = ["chow_liu", "cutset_network", "learn_spn", "learn_psdd", "rat_spn", "hclt"]
WIDE = " --model.noise=0.9 --model.dropout=0.3 --trainer.epochs=80"  # for a set of many features
FEW = "--loss.labelled=200 --search=[] --trainer.epochs=40 --trainer.batch_size=32"
GROUPS = {
    "demo": [f"grid --method={method}" for method in (*METHODS, "semantic_loss --loss.decode=true")],
    "grid": [
        *(f"configs/grid/paper.yaml --method={method}" for method in METHODS),
        "configs/grid/paper.yaml --method=semantic_loss --loss.decode=true",
        "configs/grid/evidence.yaml --method=spl",
    ],
    "sushi": [*(f"sushi --method={method}" for method in METHODS), "configs/sushi/places.yaml --method=spl"],
    "terrain": [f"terrain --method={method}" for method in METHODS],
    "hmc_unlabelled": [f"hmc {FEW} --method={method}" for method in ("independent", "semantic_loss")],
    "hmc": [f"configs/hmc/{name}.yaml" for name in HMC],
    "hmc_defaults": [f"hmc --data.name={name}" for name in HMC],
    "hmc_exact": [
        f"configs/hmc/exact_match.yaml --data.name={name}{WIDE * (name == 'seq_FUN')}" for name in FUN
    ],
    "msnbc": ["configs/density/msnbc.yaml"],
    "semi_supervised": [
        f"{target} --method={method}"
        for target in ("semi_supervised", "configs/semi_supervised/fashion.yaml")
        for method in ("independent", "semantic_loss")
    ],
    "addition": [f"addition --data.digits={digits}" for digits in (4, "4 --trainer.epochs=15", 15, 100)],
    "sudoku": [f"sudoku --method={method}" for method in (*METHODS[1:], "spl --loss.entropy=0")],
    **{each: [f"density --data.name={name} --model.learner={each}" for name in DENSITY] for each in LEARNERS},
}


def metrics_of(command, seed, root):
    out = root / "".join(c if c.isalnum() else "_" for c in command) / str(seed)
    if not (out / "metrics.json").exists():
        with redirect_stdout(sys.stderr):
            if main(["run", *command.split(), f"--seed={seed}", f"--out={out}"]):
                raise SystemExit(1)
    return json.loads((out / "metrics.json").read_text())


def row(command, seeds, root):
    seeded = not command.endswith(("chow_liu", "cutset_network", "learn_psdd"))  # These draw nothing.
    runs = [metrics_of(command, seed, root) for seed in (seeds if seeded else seeds[:1])]
    cells = {"command": f"`{command}`"}
    for name in runs[0]["test"]:
        cells[name] = spread([run["test"][name] for run in runs], 4)
    if "nll" in cells:
        cells["validation"] = f"{statistics.mean(run['valid']['nll'] for run in runs):.4f}"
    return cells | {"seconds": f"{statistics.mean(run['seconds'] for run in runs):.0f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for group in options.groups:
        for index, command in enumerate(GROUPS[group]):
            cells = row(command, options.seeds, options.out)
            if index == 0:
                print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
            print(f"| {' | '.join(cells.values())} |", flush=True)
