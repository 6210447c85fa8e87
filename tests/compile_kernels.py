"""Compile for an H100, without one, each kernel that some calls would launch. Run it as a script."""

import torch
import triton
from simulated_gpu.launcher import Driver

import neurosym as ns
from neurosym import engine
from neurosym.engine.gpu import launching, softmax, taming, taped, tiling


def compile_instead(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants, **launching.OPTIONS)
    assert compiled.asm["cubin"]
    return compiled


def main(launch=compile_instead):
    triton.runtime.driver.set_active(Driver())
    taped.launch = taming.launch = softmax.launch = launch
    plain = ns.exactly(2, 4).circuit
    weighted = plain.with_edge_weights()
    logits = engine.Factors(torch.zeros(3, 4), form=engine.Form(leaf_logits=True))
    weights = engine.Factors(None, torch.zeros(3, weighted.size).double())

    tiling.tiling_for = lambda *_: tiling.Tiling(rows=16, lanes=16, warps=8, teams=1, members=1)
    taped.flows(plain, logits, engine.LEAVES, None)
    taped.states(plain, logits, 2)
    tiling.tiling_for = lambda *_: tiling.Tiling(rows=1, lanes=1024, warps=32, teams=3, members=2)
    taped.tangents(weighted, weights, torch.zeros(3, 8 + weighted.size).double(), torch.zeros(3).double())
    taped.best_states(weighted, weights, 2)
    taming.finite(logits.leaves)
    softmax.log_softmax(weights.weights, 1e300)


if __name__ == "__main__":
    main()
