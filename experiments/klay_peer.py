"""The semantic loss in KLay, as it comes and under `torch.compile`."""

import itertools
import math
from contextlib import contextmanager

import circuits
import klay
import torch
from timing import data_folder
from torch.nn.functional import logsigmoid


def klay_circuit(name, circuit):
    """KLay's own reading of an SDD file, or else our circuit without the nodes `x or not x`."""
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


def klay_loss(name, circuit, device, compiled, static):
    """A function from logits to their mean loss.

    KLay's compiled mode is `torch.compile`, which on a GPU also replays each pass as a CUDA graph. A compile
    takes minutes, so one serves all batches above 1, unless each is to have a `static` one.
    """
    module = klay_circuit(name, circuit).to_torch_module(semiring="log", compile=compiled).to(device)
    if device == "cuda":
        _keep_constants_on(device, module._orig_mod if compiled else module)

    def loss(z):
        positive, negative = logsigmoid(z), logsigmoid(-z)
        if compiled and not static and len(z) > 1:
            torch._dynamo.maybe_mark_dynamic(positive, 0)
            torch._dynamo.maybe_mark_dynamic(negative, 0)
        return -module(positive, negative).mean()

    if compiled and static:
        torch._dynamo.config.automatic_dynamic_shapes = False
    if compiled and device == "cpu" and name in circuits.SDDS:
        # With AVX2, torch 2.13 fails to compile these files' wide roots for one row and several threads.
        with torch._inductor.config.patch({"cpp.threads": 1}):
            loss(torch.zeros(1, circuit.num_variables, requires_grad=True)).backward()
    return loss


def _keep_constants_on(device, module):
    """KLay uploads its zero and its one in every call, which makes the call wait, and cannot be captured."""
    module.register_buffer("units", torch.tensor([-math.inf, 0.0], device=device))

    def encode_input(positive, negative):
        literals = torch.stack([positive, negative], dim=-1).flatten(-2)
        return torch.cat([module.units.expand(len(literals), 2), literals], dim=-1).mT

    module.encode_input = encode_input


@contextmanager
def without_own_graphs():
    """Compiled code launches its kernels one by one, so that a whole step can be captured around it."""
    no_graphs = torch._inductor.config.patch({"triton.cudagraph_capture_sizes": ()})
    with no_graphs, torch.autograd.set_multithreading_enabled(False):  # Settings are a thread's own.
        yield
