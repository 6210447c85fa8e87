"""A run's checkpoint, which holds all that prediction needs and loads without running code."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from neurosym.compiler.formula import Formula
from neurosym.errors import FormatError
from neurosym.files import PathLike
from neurosym.formats.archive import boolean_variables
from neurosym.logic.constraint import Constraint
from neurosym.logic.rules import Rules
from neurosym.training.config import Config
from neurosym.training.module import RuleModule
from neurosym.training.registry import task_named
from neurosym.training.storage import read_tensors, write_tensors
from neurosym.training.task import Layout, Task
from neurosym.variables import Variables

VERSION = 2
Module = TypeVar("Module", bound=nn.Module)


class Checkpoint(NamedTuple):
    """Tensors, and plain values that say what to build around them."""

    path: PathLike
    about: dict[str, Any]
    tensors: dict[str, Any]

    @staticmethod
    def write(
        path: PathLike, module: nn.Module, config: Config, about: dict[str, Any], **more: Tensor
    ) -> None:
        text = json.dumps({"version": VERSION, "config": dataclasses.asdict(config), **about})
        state = module.state_dict()
        state.update({name: values.cpu() for name, values in state.items() if isinstance(values, Tensor)})
        write_tensors(path, {"state_dict": state, **more, "neurosym": text})

    @classmethod
    def read(cls, path: PathLike) -> "Checkpoint":
        tensors = read_tensors(Path(path).read_bytes(), path, "state_dict")
        try:
            about = json.loads(tensors.pop("neurosym"))
        except (KeyError, TypeError, ValueError):
            raise FormatError(f"{path}: not a checkpoint of a finished run") from None
        if about["version"] > VERSION:
            raise FormatError(f"{path}: checkpoint version {about['version']} needs a newer neurosym")
        return cls(path, about, tensors)

    @property
    def task(self) -> str:
        return self.about["config"]["task"]

    def fill(self, module: Module) -> Module:
        """The module with the stored weights, ready to predict."""
        try:
            module.load_state_dict(self.tensors["state_dict"])
        except RuntimeError as error:
            raise FormatError(f"{self.path}: its weights do not fit the network. {error}") from None
        return module.eval()


def save_module(module: RuleModule, path: PathLike) -> None:
    rules, tensors = module.rules, {}
    about: dict[str, Any] = {"layout": dataclasses.asdict(module.layout)}
    if isinstance(rules, Constraint):
        tensors["constraint"] = torch.frombuffer(bytearray(rules.to_bytes()), dtype=torch.uint8)
    else:
        about["rules"] = [rules.formula.to_json(), rules.to_json()]
    Checkpoint.write(path, module, module.config, about, **tensors)


def load_module(path: PathLike, class_path: str | None = None) -> RuleModule:
    return restore_module(Checkpoint.read(path), class_path)


def restore_module(checkpoint: Checkpoint, class_path: str | None) -> RuleModule:
    """A file never names code to run: `class_path` must repeat that of a user's own network."""
    path, about, tensors = checkpoint
    if "layout" not in about:
        raise ValueError(f"{path} is from the {checkpoint.task} task, which does not predict rows of labels")
    config = Config.of(about["config"], Task.sections)
    if config.model.class_path not in (None, class_path):
        raise ValueError(
            f"{path} holds the network {config.model.class_path}. To let it be imported, "
            "pass that as class_path (--class_path on the command line)"
        )
    if "rules" in about:
        formula, *stored = about["rules"]
        variables = boolean_variables(*stored) if about["version"] == 1 else stored[0]
        rules: Constraint | Rules = Rules(Formula.from_json(formula), Variables.from_json(variables))
    else:
        rules = Constraint.from_bytes(tensors["constraint"].numpy().tobytes(), path)
    return checkpoint.fill(RuleModule(config, Layout(**about["layout"]), rules, task_named(config.task)))
