"""An epoch of mini-batch EM for a hidden Chow-Liu tree on MNIST, beside PyJuice.

python experiments/hclt_speed.py [--device cuda] [--latents 32 128 256] [--batches 512 2048]

Both sides get the same circuit, first weights, batches, step and pseudocount, so they should reach the same
likelihood. PyJuice replays its CUDA graphs, has one block for each region, and counts by its faster kind of
flows. It needs a GPU, so on the CPU only neurosym runs. Each size is built in a process of its own.
"""

import argparse
import math
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import BrokenBarrierError

import numpy as np
import torch
from filelock import FileLock
from timing import hardware, header, line

import neurosym as ns
from neurosym import pc
from neurosym.pc.learn.fitting import CountedRows, generator

STATES, STEP, PSEUDOCOUNT, SEED = 256, 0.2, 2.0, 0
EPOCHS = 3  # The first is not timed.
TREE_ROWS = 4096  # from which the tree and the first weights are learned
TEST_ROWS = 8192  # PyJuice compiles its kernels again for a last, smaller batch.
FLOWS = [
    {"logspace_flows": True, "allow_modify_flows": False},
    {"logspace_flows": False, "allow_modify_flows": True},
]


def bits(log_likelihood):
    return f"{-log_likelihood / math.log(2) / 784:.4f}"


def epoch_seconds(ends):
    return statistics.median(np.diff(ends).tolist())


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
        return epoch_seconds(ends)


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
    def fit(self, train, batch, flows):
        """The seconds of an epoch."""
        torch._foreach_copy_(self.weights, self.start)
        shuffler, batches, ends = generator(SEED), len(train) // batch, []
        for _ in range(EPOCHS):
            for rows in train[torch.randperm(len(train), generator=shuffler)].split(batch):
                self.model(rows, record_cudagraph=True)
                self.model.backward(rows, flows_memory=0.0, record_cudagraph=True, **flows)
                self.model.mini_batch_em(STEP, PSEUDOCOUNT / batches)  # neurosym's is for all the rows.
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
        return epoch_seconds(ends)

    @torch.no_grad()
    def log_likelihood(self, test, batch):
        return torch.cat([self.model(rows) for rows in test.split(batch)]).double().mean().item()


@contextmanager
def alone(barrier):
    """No other process prepares or times anything meanwhile."""
    barrier.wait()
    with FileLock(Path(tempfile.gettempdir()) / "timing.lock"):
        yield
    barrier.wait()


def measure(latents, options, barrier):
    """A row of the table for each batch size."""
    torch.set_num_threads(1)
    images = ns.load_images("mnist")[0].flatten(1)
    train = images[: options.rows].to(options.device)
    test = ns.load_images("mnist", train=False)[0].flatten(1)[:TEST_ROWS].to(options.device)
    model = pc.hclt(images[: min(TREE_ROWS, options.rows)], latents, states=STATES, seed=SEED)
    theirs = Theirs(model) if options.device == "cuda" else None
    ours, results = Ours(model, options.device), []
    in_our_order = CountedRows(model, train).values.byte()
    for batch in options.batches:
        ours.fit(train[: 2 * batch], batch)  # compiles the kernels
        for flows in FLOWS if theirs else ():
            theirs.fit(train[:batch], batch, flows)
        with alone(barrier):
            seconds = ours.fit(train, batch)
            row = [latents, len(model.logits), batch, seconds, bits(pc.log_likelihood(model, test))]
            if theirs:
                faster = min(FLOWS, key=lambda flows: theirs.fit(train[: 2 * batch], batch, flows))
                their_seconds = theirs.fit(in_our_order, batch, faster)
                row += [their_seconds, bits(theirs.log_likelihood(test, batch)), their_seconds / seconds]
        results.append(row)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--latents", type=int, nargs="+", default=[32, 128, 256])
    parser.add_argument("--batches", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--rows", type=int, default=29 * 2048, help="a multiple of each batch size")
    options = parser.parse_args()
    if any(options.rows % batch or TEST_ROWS % batch for batch in options.batches):
        parser.error(f"each batch size must divide {options.rows} and {TEST_ROWS}")

    context, count = multiprocessing.get_context("spawn"), len(options.latents)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier = manager.Barrier(count)
        jobs = [pool.submit(measure, latents, options, barrier) for latents in options.latents]
        for job in jobs:  # If one fails, the others must not wait for it.
            job.add_done_callback(lambda job: job.exception() and barrier.abort())
        for job in jobs:
            if not isinstance(job.exception(), BrokenBarrierError | None):
                job.result()
        table = [row for job in jobs for row in job.result()]
    print(f"{hardware(options.device)}; {options.rows:,} rows; bits on test rows after {EPOCHS} epochs")
    names = ["latents", "weights", "batch", "epoch s", "bits", "PyJuice epoch s", "PyJuice bits", "ratio"]
    header(*names[: len(table[0])])
    for row in table:
        line(*row)
