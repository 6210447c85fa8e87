"""Compiles the CPU kernels for other processors and systems, which shows that they need no x86 instruction.

Running each query here gives the kernels their types. Their LLVM code is lowered for each target, not run.
"""

import os
import re
import tempfile

cache = tempfile.TemporaryDirectory()
os.environ["NUMBA_CACHE_DIR"] = cache.name  # Cached kernels keep no LLVM code.
os.environ["NUMBA_OPT"] = "0"  # The optimiser would bring in instructions of this processor.
os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = "generic", ""

import llvmlite.binding as llvm  # noqa: E402
import torch  # noqa: E402

import neurosym as ns  # noqa: E402
from neurosym.engine.cpu import chain_kernels, kernels, plain_kernels  # noqa: E402

TARGETS = ("aarch64-unknown-linux-gnu", "arm64-apple-macosx11", "x86_64-pc-windows-msvc")
ENTRIES = [getattr(kernels, f"{name}_kernel") for name in ("flow", "state", "tangent")]
ENTRIES += [chain_kernels.flow_rows, chain_kernels.best_rows]
ENTRIES += [plain_kernels.circuit_kernel, plain_kernels.chain_kernel]

for dtype in (torch.float32, torch.float64):
    logits = torch.randn(4, 3, dtype=dtype, requires_grad=True)
    rules = ns.Constraint.parse("a | b | c")
    ns.SemanticLoss(rules)(logits)
    rows = ns.ConstrainedBernoulli(rules, logits)
    rows.mean.sum().backward()
    rows.decode()
    rows.sample()
    layer = ns.SequenceLayer(3, ns.Automaton.from_regex("(a b)*", ["a", "b"])).to(dtype)
    ns.SemanticLoss(layer.automaton)(logits[:, :2])
    sequences = layer(logits[None])
    sequences.log_prob(sequences.decode()).sum().backward()

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
for triple in TARGETS:
    machine, count, vector_lines = llvm.Target.from_triple(triple).create_target_machine(), 0, 0
    for kernel in (entry.compiled for entry in ENTRIES):
        assert kernel.signatures, kernel
        for code in kernel.inspect_llvm().values():
            assert not (own := set(re.findall(r"llvm\.x86[\w.]+", code))), own
            module = llvm.parse_assembly(re.sub(r'"target-(cpu|features)"="[^"]*"', "", code))
            module.triple, module.data_layout = triple, str(machine.target_data)
            vector_lines += len(re.findall(r"\.4s|\.2d|[ps][sd]\s+%xmm", machine.emit_assembly(module)))
            count += 1
    print(f"{triple}: {count} kernels, {vector_lines:,} vector operands")
