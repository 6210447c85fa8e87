"""How a graph names its circuit: by a key and, once exported, with a tensor that holds the circuit too."""

import threading

import torch
from torch import Tensor

from neurosym.circuit import AnyCircuit
from neurosym.circuit.chain import ChainCircuit, Link
from neurosym.circuit.circuit import live
from neurosym.formats import archive

_KIND = "circuit of an exported graph"
_MOST_KEPT = 64  # circuits of other processes' graphs
_kept: dict[str, AnyCircuit | Link] = {}
_keeping = threading.Lock()


def packed(key: str) -> Tensor:
    """The bytes of an archive."""
    owner = live[key]
    if "program" not in owner.prepared:
        is_link = isinstance(owner, Link)
        fields = {"table": owner.table, "accepting": owner.accepting} if is_link else {"circuit": owner}
        owner.prepared["program"] = torch.frombuffer(
            bytearray(archive.pack(_KIND, fields)), dtype=torch.uint8
        )
    return owner.prepared["program"]


def circuit_of(key: str, program: Tensor | None, num_variables: int) -> AnyCircuit:
    """Keys are random, so no other circuit of any process has this one."""
    owner = live.get(key) or _kept.get(key) or _unpacked(key, program)
    return ChainCircuit(owner, num_variables) if isinstance(owner, Link) else owner


def _unpacked(key: str, program: Tensor | None) -> AnyCircuit | Link:
    if program is None:
        raise RuntimeError("this graph was compiled with rules that are gone, or belong to another process")
    with archive.unpacked(program.numpy(force=True).tobytes(), _KIND, "the graph") as fields:
        owner = fields["circuit"] if "circuit" in fields else Link(fields["table"], fields["accepting"])
    with _keeping:
        if len(_kept) >= _MOST_KEPT:
            del _kept[next(iter(_kept))]
        _kept[key] = owner
    return owner
