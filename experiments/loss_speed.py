"""The semantic loss with its gradient, beside KLay's faster mode.

python experiments/loss_speed.py [--device cuda] [--plot docs/speed.png]

Each library and circuit gets a process of its own, one at a time. KLay's results are checked against ours
before they are timed.
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import circuits
import torch
from matplotlib.figure import Figure
from timing import data_folder, hardware, header, line, peak_megabytes, seconds
from torch.nn.functional import logsigmoid

import neurosym as ns


def klay_circuit(name, circuit):
    """KLay's own reading of an SDD file, or else our circuit without the nodes `x or not x`."""
    import klay

    result = klay.Circuit()
    if name in circuits.SDDS:
        result.set_root(result.add_sdd_from_file(str(data_folder() / "sdd" / name)))
        return result
    literals = [sign * v for v in range(1, circuit.num_variables + 1) for sign in (-1, 1)]
    nodes = [*map(result.literal_node, literals), None]
    edges = zip(circuit.left.tolist(), circuit.right.tolist(), strict=True)
    for arity in circuit.arities.tolist():
        pairs = list(itertools.islice(edges, arity))
        terms = [[nodes[child] for child in pair if nodes[child] is not None] for pair in pairs]
        free = arity == 2 and max(map(min, pairs)) < circuit.one and len(terms[0] + terms[1]) == 2
        if not terms[0] or (free and min(pairs[0]) ^ 1 == min(pairs[1])):
            nodes.append(None)
        else:
            products = [term[0] if len(term) == 1 else result.and_node(term) for term in terms]
            nodes.append(products[0] if arity == 1 else result.or_node(products))
    result.set_root(nodes[-1])
    return result


def captured(call):
    """The call as a CUDA graph, which is how KLay's compiled mode runs too."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def measure(name, seed, mode, batches, options):
    """For each batch, seconds and peak megabytes."""
    if mode == "compiled" and name not in (options.compile or circuits.NAMES):
        return {}
    constraint, device = circuits.constraint(name, seed), options.device
    loss = ours = ns.SemanticLoss(constraint)
    if mode == "floor":
        loss = lambda z: -logsigmoid(z).mean()  # noqa: E731
    elif mode != "neurosym":
        peer = klay_circuit(name, constraint.circuit)
        module = peer.to_torch_module(semiring="log", compile=mode == "compiled").to(device)

        def loss(z):
            positive, negative = logsigmoid(z), logsigmoid(-z)
            if mode == "compiled" and device == "cpu" and len(z) > 1:  # One compile serves all batches.
                torch._dynamo.maybe_mark_dynamic(positive, 0)
                torch._dynamo.maybe_mark_dynamic(negative, 0)
            return -module(positive, negative).mean()

    def step(function, z):
        value = function(z)
        return value, torch.autograd.grad(value, z)[0]

    results, peak = {}, peak_megabytes(device)
    for batch in batches:
        z = torch.randn(batch, len(constraint.outputs), device=device, requires_grad=True)
        if mode in ("eager", "compiled") and batch <= 32:
            torch.testing.assert_close(step(loss, z), step(ours, z), rtol=1e-3, atol=2e-3 / batch)
        call = partial(step, loss, z)
        results[batch] = seconds(captured(call) if device == "cuda" and mode == "neurosym" else call), peak()
    return results


def plot(ratios, path):
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    batches = sorted({batch for by_batch in ratios.values() for batch in by_batch})
    for shift, batch in enumerate(batches):
        bars = [(at + (shift - 2) / 6, row[batch]) for at, row in enumerate(ratios.values()) if batch in row]
        axes.bar(*zip(*bars, strict=True), 1 / 6, label=f"batch {batch:,}", color=f"C{shift}")
    axes.set(yscale="log", ylim=(1, None), ylabel="times faster than KLay")
    axes.set_xticks(range(len(ratios)), ratios, rotation=25, ha="right")
    figure.legend(ncols=len(batches), loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--circuits", nargs="+", default=circuits.NAMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 128, 1024, 16384])
    parser.add_argument(
        "--compile", nargs="+", help="compile KLay for these circuits only, as each takes minutes"
    )
    parser.add_argument(
        "--max-work", type=float, default=2.5e8, help="edges times rows that fit KLay in memory"
    )
    parser.add_argument("--plot", type=Path)
    options, seed, ratios = parser.parse_args(), random.randrange(10**6), {}
    print(f"{hardware(options.device)}; the random formula has seed {seed}")
    header(
        "circuit",
        "edges",
        "batch",
        "ms",
        "KLay ms",
        "compiled ms",
        "ratio",
        "floor ms",
        "moved MB",
        "peak MB",
        "KLay MB",
    )
    for name in options.circuits:
        circuit, results = circuits.constraint(name, seed).circuit, {}
        batches = [batch for batch in options.batches if batch * circuit.size <= options.max_work]
        for mode in ("neurosym", "eager", "compiled", "floor"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[mode] = pool.submit(measure, name, seed, mode, batches, options).result()
        for batch in batches:
            ours, eager, compiled, floor = (
                1e3 * each[batch][0] if each else None for each in results.values()
            )
            ratios.setdefault(name, {})[batch] = ratio = min(eager, compiled or eager) / ours
            # The logits in, their gradients out, and each choice's share written once and read once.
            moved = (
                8 * batch * (circuit.num_variables + int(circuit.arities[circuit.arities > 1].sum())) / 1e6
            )
            memory = (round(results[mode][batch][1]) for mode in ("neurosym", "eager"))
            line(name, circuit.size, batch, ours, eager, compiled or "", ratio, floor, moved, *memory)
    for label, wanted in (
        ("Batch 1", lambda batch: batch == 1),
        ("Batches of 32 and more", lambda batch: batch >= 32),
    ):
        if chosen := [ratio for row in ratios.values() for batch, ratio in row.items() if wanted(batch)]:
            print(
                f"{label}: {statistics.geometric_mean(chosen):.1f}x in the geometric mean, "
                f"{min(chosen):.1f}x at least"
            )
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()
