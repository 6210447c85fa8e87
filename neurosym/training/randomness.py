"""The global random generators, which shuffling, dropout and users' own networks draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

States = dict[str, Any]


def random_states(device: str) -> States:
    """Plain values and tensors, so that they load with `weights_only`."""
    kind, key, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(key).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if device == "cuda" else None,
    }


def set_random_states(states: States) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"])


@contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[None]:
    """The block repeats exactly. After it, the generators go on as if it had not run."""
    before, was_deterministic = random_states(device), torch.backends.cudnn.deterministic
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
            torch.backends.cudnn.deterministic = True  # Some of its convolutions add in no fixed order.
        yield
    finally:
        torch.backends.cudnn.deterministic = was_deterministic
        set_random_states(before)
