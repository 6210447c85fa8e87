"""Imported only while torch traces, since this decorator imports torch's compiler, which takes a second."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.assume_constant_result
def assumed_constant(function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)
