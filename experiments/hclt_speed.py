"""An epoch of mini-batch EM for a hidden Chow-Liu tree on MNIST, beside PyJuice.

python experiments/hclt_speed.py [--device cuda] [--latents 32 128 256] [--batches 512 2048]

Both sides get the same circuit, first weights, batches, step and pseudocount, so they should reach the same
likelihood. PyJuice replays its CUDA graphs, has one block for each region, and counts by its faster kind of
flows. It needs a GPU, so on the CPU only neurosym runs. Each size is built in a process of its own.

PyJuice multiplies in bfloat16 on the way up and in TF32 on the way down, which keep 8 and 11 bits. neurosym
takes each factor as a sum of two bfloat16s, which keep 17. PyJuice uses its CUTLASS kernels if it finds those
headers, and else warns.
"""

import argparse
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from threading import BrokenBarrierError

import numpy as np
import torch
from timing import alone, hardware, header, line

import neurosym as ns
from neurosym import pc
from neurosym.pc.learn.fitting import CountedRows, generator

STATES, STEP, PSEUDOCOUNT, SEED = 256, 0.2, 2.0, 0
EPOCHS = 2  # The last is timed.
TRIED_BATCHES = 4  # to find PyJuice's faster kind of flows
TREE_ROWS = 4096  # from which the tree and the first weights are learned
TEST_ROWS = 8192  # PyJuice compiles its kernels again for a last, smaller batch.
FLOWS = [
    {"logspace_flows": True, "allow_modify_flows": False},
    {"logspace_flows": False, "allow_modify_flows": True},
]


def bits(log_likelihood):
    return f"{-log_likelihood / math.log(2) / 784:.4f}"


class Ours:
    def __init__(self, model, device):
        self.model = model.to(device)
        self.start = model.logits.detach().clone()

    def fit(self, train, batch):
        """The seconds of an epoch."""
        self.model.logits.data.copy_(self.start)
        ends = []
        pc.fit_em(
            self.model,
            train,
            epochs=EPOCHS,
            batch_size=batch,
            step=(STEP, STEP),
            pseudocount=PSEUDOCOUNT,
            seed=SEED,
            on_epoch=lambda _: ends.append(time.perf_counter()),  # It has waited for the epoch's score.
        )
        return ends[-1] - ends[-2]


class Theirs:
    def __init__(self, model):
        import pyjuice as juice

        circuit, weights = model.circuit, model.log_weights().detach().exp().cpu()
        factors = []  # for each region, the nodes whose product it is
        for step in circuit.steps:
            for member, matrix in enumerate(weights[step.weights].view(step.shape)):
                if step.kind == "input":
                    leaf = juice.distributions.Categorical(num_cats=STATES)
                    node = juice.inputs(int(step.variables[member]), 1, leaf, block_size=circuit.units)
                else:
                    below = [node for child in step.sources[member, 0] for node in factors[child]]
                    if step.kind == "product":
                        factors.append(below)
                        continue
                    node = juice.summate(juice.multiply(*below), num_node_blocks=1, block_size=len(matrix))
                node.set_params(matrix.clone(), normalize=False)
                factors.append([node])
        self.model = juice.compile(factors[-1][0], verbose=False).to(torch.device("cuda", 0))
        self.weights = [self.model.params, *(layer.params for layer in self.model.input_layer_group)]
        self.start = [part.detach().clone() for part in self.weights]

    @torch.no_grad()
    def fit(self, train, batch, flows, graphs=True):
        """The seconds of an epoch."""
        torch._foreach_copy_(self.weights, self.start)
        shuffler, batches, ends = generator(SEED), len(train) // batch, []
        for _ in range(EPOCHS):
            for rows in train[torch.randperm(len(train), generator=shuffler)].split(batch):
                self.model(rows, record_cudagraph=graphs)
                self.model.backward(rows, flows_memory=0.0, record_cudagraph=graphs, **flows)
                self.model.mini_batch_em(STEP, PSEUDOCOUNT / batches)  # neurosym's is for all the rows.
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
        return ends[-1] - ends[-2]

    @torch.no_grad()
    def log_likelihood(self, test, batch):
        return torch.cat([self.model(rows) for rows in test.split(batch)]).double().mean().item()


def measure(latents, options, barrier, turn):
    """A row of the table for each batch size. Nothing is timed until all processes have compiled."""
    torch.set_num_threads(1)
    images = ns.load_images("mnist")[0].flatten(1)[: options.rows]
    train = images.to(options.device)
    test = ns.load_images("mnist", train=False)[0].flatten(1)[:TEST_ROWS].to(options.device)
    model = pc.hclt(images[:TREE_ROWS], latents, states=STATES, seed=SEED)
    theirs = Theirs(model) if options.device == "cuda" else None
    ours, results = Ours(model, options.device), []
    in_our_order = CountedRows(model, train).values.byte()
    for batch in options.batches:
        ours.fit(train[: 2 * batch], batch)
        for flows in FLOWS if theirs else ():
            theirs.fit(train[:batch], batch, flows, graphs=False)
    barrier.wait()
    barrier.wait()  # Other benchmarks have had their turn.
    with turn:
        for batch in options.batches:
            seconds = ours.fit(train, batch)
            row = [latents, len(model.logits), batch, seconds, bits(pc.log_likelihood(model, test))]
            if theirs:
                tried = [theirs.fit(train[: TRIED_BATCHES * batch], batch, flows) for flows in FLOWS]
                their_seconds = theirs.fit(in_our_order, batch, FLOWS[np.argmin(tried)])
                row += [their_seconds, bits(theirs.log_likelihood(test, batch)), their_seconds / seconds]
            results.append(row)
    return results


def measure_all(options):
    context, count = multiprocessing.get_context("spawn"), len(options.latents)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier, turn = manager.Barrier(count + 1), manager.Lock()
        jobs = [pool.submit(measure, latents, options, barrier, turn) for latents in options.latents]
        for job in jobs:  # If one fails, the others must not wait for it.
            job.add_done_callback(lambda job: job.exception() and barrier.abort())
        with suppress(BrokenBarrierError):
            barrier.wait()
            with alone():
                barrier.wait()
                wait(jobs)
        causes_first = sorted(jobs, key=lambda job: isinstance(job.exception(), BrokenBarrierError))
        return [row for job in causes_first for row in job.result()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--latents", type=int, nargs="+", default=[32, 128, 256])
    parser.add_argument("--batches", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--rows", type=int, default=29 * 2048, help="a multiple of each batch size")
    options = parser.parse_args()
    if any(options.rows % batch or TEST_ROWS % batch for batch in options.batches):
        parser.error(f"each batch size must divide {options.rows} and {TEST_ROWS}")

    table = measure_all(options)
    print(f"{hardware(options.device)}; {options.rows:,} rows; bits on test rows after {EPOCHS} epochs")
    names = ["latents", "weights", "batch", "epoch s", "bits", "PyJuice epoch s", "PyJuice bits", "ratio"]
    header(*names[: len(table[0])])
    for row in table:
        line(*row)
