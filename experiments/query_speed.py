"""Every other call that users make.

python experiments/query_speed.py [queries] [layers] [start] [epochs]

It takes a GPU if there is one.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import circuits
import torch
from timing import (
    alone,
    attempt,
    captured,
    data_folder,
    gpu_seconds,
    hardware,
    header,
    line,
    peak_megabytes,
    seconds,
)

import neurosym as ns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MOST_WORK = 2.5e8  # edges times rows


def gradient(function, z):
    return torch.autograd.grad(function(z).sum(), z)


def query_calls(constraint, batch):
    z = torch.randn(batch, len(constraint.outputs), device=DEVICE)
    tracked, dist = z.clone().requires_grad_(), partial(ns.ConstrainedBernoulli, constraint)
    y = dist(z).sample()
    return {
        "loss": partial(gradient, ns.SemanticLoss(constraint), tracked),
        "mode": lambda: dist(z).mode,
        "sample": lambda: dist(z).sample(),
        "mean": lambda: dist(z).mean,
        "entropy": lambda: dist(z).entropy(),
        "log_prob": lambda: dist(z).log_prob(y),
        "topk(10)": lambda: dist(z).topk(10),
        "satisfied": lambda: constraint.satisfied(y),
    }


def queries(names, batches):
    """The loss with its gradient in milliseconds, and each query as a multiple of it."""
    constraints = {name: circuits.constraint(name) for name in names}
    cases = {
        (name, batch): query_calls(constraint, batch)
        for name, constraint in constraints.items()
        for batch in batches
        if batch * constraint.size <= MOST_WORK
    }
    timers = {"eager": partial(seconds, budget=0.05)}
    if DEVICE == "cuda":
        timers = {
            "eager": partial(gpu_seconds, budget=0),
            "captured": lambda call: gpu_seconds(captured(call), 0),
        }
        for calls in cases.values():  # Kernels compile now, and not in the benchmark's turn.
            for call in calls.values():
                attempt(call)
    with alone():
        for way, timer in timers.items():
            query_table(cases, way, timer)


def query_table(cases, way, timer):
    multiples = {name: [] for name in next(iter(cases.values())) if name != "loss"}
    header("circuit", "batch", f"{way} loss ms", *multiples)
    for case, calls in cases.items():
        loss = timer(calls["loss"])
        for name, column in multiples.items():
            found = attempt(partial(timer, calls[name]))
            column.append(found if isinstance(found, str) else found / loss)
        line(*case, 1e3 * loss, *(column[-1] for column in multiples.values()))
    numbers = [[cell for cell in column if not isinstance(cell, str)] for column in multiples.values()]
    for label, summary in (("median", statistics.median), ("worst", max)):
        line(label, "", "", *(summary(column) if column else "" for column in numbers))


def layer_calls(constraint, options, batch=32):
    """Milliseconds to build, to load, for a training step and to decode; and the step's megabytes."""
    x = torch.randn(batch, 32, device=DEVICE)
    y = ns.ConstrainedBernoulli(constraint, x.new_zeros(len(constraint.outputs))).sample((batch,))
    build = partial(ns.SemanticProbabilisticLayer, 32, constraint, **options)
    layer, file, peak = build().to(DEVICE), io.BytesIO(), peak_megabytes(DEVICE)
    step = seconds(lambda: layer(x).log_prob(y).mean().backward(), 0.1)
    memory = round(peak())
    torch.save(layer.state_dict(), file)
    calls = (
        build,
        lambda: type(layer).from_state_dict(torch.load(io.BytesIO(file.getvalue()))),
        lambda: layer(x).decode(),
    )
    building, loading, decoding = (1e3 * seconds(call, 0) for call in calls)
    return layer.circuit.size, building, loading, 1e3 * step, memory, decoding


def heavier_queries(constraint, batch=32):
    z, other = torch.randn(2, batch, len(constraint.outputs), device=DEVICE)
    tracked, dist = z.clone().requires_grad_(), partial(ns.ConstrainedBernoulli, constraint)
    half = dist(z).sample().where(other > 0, torch.nan)
    return {
        **{f"topk({k})": partial(dist(z).topk, k) for k in (10, 100, 1000)},
        "mean, gradient": partial(gradient, lambda z: dist(z).mean.square(), tracked),
        "entropy, gradient": partial(gradient, lambda z: dist(z).entropy(), tracked),
        "EntropyLoss": partial(gradient, ns.EntropyLoss(constraint), tracked),
        "kl_divergence": partial(torch.distributions.kl_divergence, dist(z), dist(other)),
        "conditioned mean": lambda: dist(z).condition(half).mean,
    }


def layers():
    """At batch 32, in milliseconds."""
    constraints = {name: circuits.constraint(name) for name in ("4-grid.sdd", "cell_path(12,12)")}
    header("circuit", *heavier_queries(ns.exactly(1, 2)))
    for name, constraint in constraints.items():
        line(name, *(1e3 * seconds(call, 0.05) for call in heavier_queries(constraint).values()))
    header("circuit", "q", "edges", "build", "load", "training step", "step MB", "decode")
    for name, constraint in {
        "4-grid.sdd": constraints["4-grid.sdd"],
        "cell_path(10,10)": ns.cell_path(10, 10),
    }.items():
        kinds = {"independent": {}, "4 components": {"components": 4}, "local": {"q": "local"}}
        kinds |= {
            "2 replicas": {"q": "local", "replicas": 2},
            "hidden tree of 2": {"q": ns.hidden_tree(constraint, 2)},
        }
        for kind, options in kinds.items():
            line(name, kind, *layer_calls(constraint, options))
    line("cell_path(12,12)", "independent", *layer_calls(constraints["cell_path(12,12)"], {}))


FIRST_LOSS = """
import time, torch
z, start = torch.zeros(8, 10, requires_grad=True), time.perf_counter()
import neurosym as ns
ns.SemanticLoss(ns.exactly(1, 10))(z).backward()
print(time.perf_counter() - start)
"""


def python(*words, **environment):
    done = subprocess.run(
        [sys.executable, *words], env=os.environ | environment, capture_output=True, text=True, check=True
    )
    return done.stdout


def start():
    header("call", "seconds")
    line("`import neurosym`, with Python's own start", seconds(partial(python, "-c", "import neurosym")))
    line("`neurosym --help`", seconds(partial(python, "-m", "neurosym", "--help")))
    line(
        "`neurosym compile`, cached",
        seconds(partial(python, "-m", "neurosym", "compile", data_folder() / "cnf/s420.scan.cnf")),
    )
    with tempfile.TemporaryDirectory() as folder:
        for label in ("the first time ever", "with warm caches"):
            line(
                f"import and first loss, after torch, {label}",
                float(python("-c", FIRST_LOSS, NUMBA_CACHE_DIR=folder)),
            )
        outs = iter(range(9))
        line(
            "`neurosym run grid`",
            seconds(lambda: python("-m", "neurosym", "run", "grid", f"--out={folder}/{next(outs)}")),
        )


def epochs():
    def epoch(name, method):
        with tempfile.TemporaryDirectory() as out:
            words = [
                f"--data.name={name}",
                f"--method={method}",
                "--search=[]",
                "--model.hidden=[512,512]",
                "--model.trees=0",
                "--trainer.epochs=12",
                "--trainer.test=false",
            ]
            python("-m", "neurosym", "run", "hmc", *words, f"--out={out}")
            return 1e3 * json.loads(Path(out, "metrics.json").read_text())["epoch_seconds"]

    header("set", "independent epoch ms", "SPL epoch ms", "ratio")
    for name in ("eisen_FUN", "cellcycle_FUN", "eisen_GO"):
        plain, layer = (epoch(name, method) for method in ("independent", "spl"))
        line(name, plain, layer, layer / plain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["queries", "layers", "start", "epochs"])
    parser.add_argument("--circuits", nargs="+", default=circuits.NAMES, help="for the queries")
    parser.add_argument("--batches", nargs="+", type=int, default=circuits.BATCHES, help="for the queries")
    options = parser.parse_args()
    print(hardware(DEVICE))
    parts = {"layers": layers, "start": start, "epochs": epochs}
    parts["queries"] = partial(queries, options.circuits, options.batches)
    for part in options.parts:
        parts[part]()
