"""The main jobs from their commands to their scores, on a GPU or on the CPU.

python experiments/job_speed.py [JOB ...] [--device cuda] [--out runs/jobs]

Each first runs for an epoch, so that no time includes compiling kernels. The table also shows the runs that
the folder already holds for the other device.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from timing import alone, hardware, header, line

from neurosym.cli import main

GRID = Path(__file__).parents[1] / "configs" / "grid" / "paper.yaml"


class Job(NamedTuple):
    words: list[str]
    score: str
    #: A GPU draws other numbers. This is three standard deviations of the difference between two seeds.
    tolerance: float
    to_warm_up: str  # a setting that makes the first run short


JOBS = {
    "grid": Job([str(GRID)], "exact_match", 0.06, "--data.unlabelled=0"),
    "eisen_FUN": Job(["hmc", "--data.name=eisen_FUN"], "auprc", 0.005, "--search=[{}]"),
    "eisen_GO": Job(["hmc", "--data.name=eisen_GO"], "auprc", 0.005, "--search=[{}]"),
    "terrain": Job(["terrain"], "optimal", 0.01, "--data.maps=1000"),
}


def run(words, device, out):
    with redirect_stdout(sys.stderr):
        return main(["run", *words, f"--trainer.accelerator={device}", f"--out={out}"])


def figures(name, device, out):
    """The score, the seconds, and an epoch's milliseconds; or blanks."""
    path = out / f"{name}-{device}" / "metrics.json"
    if not path.exists():
        return "", "", ""
    metrics = json.loads(path.read_text())
    return metrics["test"][JOBS[name].score], metrics["seconds"], 1e3 * metrics["epoch_seconds"]


def table(names, out):
    """Prints it. Returns whether each job reached the CPU's score on the GPU."""
    kinds = ("", " seconds", " epoch ms")
    header("job", "score", *(device + kind for kind in kinds for device in ("GPU", "CPU")), "reached")
    verdicts = []
    for name in names:
        scores, seconds, epochs = zip(figures(name, "cuda", out), figures(name, "cpu", out), strict=True)
        is_known = "" not in scores
        verdicts.append(is_known and scores[0] >= scores[1] - JOBS[name].tolerance)
        shown = [score if score == "" else f"{score:.4f}" for score in scores]
        verdict = ("yes" if verdicts[-1] else "no") if is_known else ""
        line(name, JOBS[name].score, *shown, *seconds, *epochs, verdict)
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--out", type=Path, default=Path("runs/jobs"))
    parser.add_argument("--epochs", type=int, help="fewer, for a trial")
    options = parser.parse_args()
    shortened = [f"--trainer.epochs={options.epochs}"] if options.epochs else []
    print(hardware(options.device))
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            run([*JOBS[name].words, JOBS[name].to_warm_up, "--trainer.epochs=1"], options.device, scratch)
    with alone():
        statuses = [
            run([*JOBS[name].words, *shortened], options.device, options.out / f"{name}-{options.device}")
            for name in options.jobs
        ]
    table(options.jobs, options.out)
    sys.exit(max(statuses))
