"""From a task's name or a YAML file, and `--section.key=value` overrides, to a `Config`."""

import json
import math
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jsonargparse

from neurosym.errors import FormatError
from neurosym.files import parse_yaml, read_text
from neurosym.training.column_settings import restore_names, with_names_in_overrides
from neurosym.training.config import Config, Method
from neurosym.training.registry import TASKS, task_named
from neurosym.training.task import Task

_LARGEST_SEED = 2**32 - 1  # NumPy's
#: The least and the most of a number, by key. Any other must only not be negative.
_RANGES = {
    "seed": (0, _LARGEST_SEED),
    "loss.entropy": (-math.inf, math.inf),
    "loss.ramp": (0, 1),
    "model.dropout": (0, 1),
    "model.ensemble": (1, math.inf),
    "trainer.step": (0, 1),
}
_PER_METHOD = ("model", "loss", "trainer", "search")
Settings = dict[str, Any]


class Source(NamedTuple):
    """A task, and a file's settings for it. The file may be a pipe, so it is read once."""

    target: str
    name: str
    settings: Settings
    by_method: dict[str, Settings]

    @classmethod
    def of(cls, target: str) -> "Source":
        is_file = target not in TASKS and (target.lower().endswith((".yaml", ".yml")) or _is_readable(target))
        settings = _read(target) if is_file else {"task": target}
        name = settings.pop("task")
        task = task_named(name)
        methods = settings.pop("methods", None) if "loss" in task.sections else None
        by_method = _by_method(target, methods, name) if methods else {}
        return cls(target, name, _filled_sections(target, settings, task), by_method)

    def resolve(self, overrides: Sequence[str]) -> Config:
        """The task's defaults, then the file's settings, then the overrides.

        The task and the file may each have further settings for one method, which follow their shared ones.
        """
        task = task_named(self.name)
        parser = _parser(self.name, task)
        overrides = with_names_in_overrides(task, overrides)
        chosen = self._parsed(parser, {}, overrides)
        method = chosen.get("method")
        if method and method not in task.methods:
            raise ValueError(f"the {self.name} task is learnt by {', '.join(task.methods)}, not by {method}")
        own = self.by_method.get(method or "", {})
        if own or method in task.method_defaults:
            parser.set_defaults(task.method_defaults.get(chosen["method"], {}))
            chosen = self._parsed(parser, own, overrides)
        for key, value in dotted(chosen).items():
            _check(task, key, value)
        config = Config.of({"task": self.name, **chosen}, task.sections)
        if config.search and config.search == task.defaults.get("search"):
            config.search = _without(
                config.search, {*dotted(self.settings), *dotted(own), *_keys_of(overrides)}
            )
        config.search = [_typed(option, config, parser) for option in config.search]
        return config

    def _parsed(
        self, parser: jsonargparse.ArgumentParser, own: Settings, overrides: Sequence[str]
    ) -> Settings:
        try:
            values = parser.parse_object(own, parser.parse_object(self.settings))
        except jsonargparse.ArgumentError as error:
            raise FormatError(f"{self.target}: {error}") from None
        try:
            return parser.parse_args(list(overrides), values).as_dict()
        except jsonargparse.ArgumentError as error:
            raise ValueError(f"{error}. `neurosym run {self.name} --help` lists the settings") from None


def resolve(target: str, overrides: Sequence[str] = ()) -> Config:
    return Source.of(target).resolve(overrides)


def _filled_sections(path: str, settings: Settings, task: Task) -> Settings:
    """Without the sections all of whose lines are commented out."""
    for section in task.sections.keys() & settings.keys():
        if not isinstance(settings[section], dict | None):
            raise FormatError(f"{path}: `{section}:` needs settings below it, not {settings[section]!r}")
    return {key: value for key, value in settings.items() if not (key in task.sections and value is None)}


def dotted(settings: Mapping[str, object]) -> dict[str, object]:
    """The settings of all sections, as `section.key`."""
    flat: dict[str, object] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": each for key, each in value.items()}
        else:
            flat[name] = value
    return flat


def _is_readable(target: str) -> bool:
    return Path(target).exists() and not Path(target).is_dir()


def _read(path: str) -> Settings:
    text = read_text(path)
    settings = parse_yaml(text, path)
    if not isinstance(settings, dict) or "task" not in settings:
        raise FormatError(f"{path}: a config needs a `task:` line, with one of {', '.join(TASKS)}")
    task = task_named(settings["task"])
    try:
        restore_names(task, settings, parse_yaml(text, path, as_written=True))
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None
    try:
        json.dumps(settings)  # as the checkpoint will
    except (TypeError, ValueError) as error:
        raise FormatError(f"{path}: settings are numbers, texts, lists and mappings ({error})") from None
    if settings.get("search", []) is None:  # All its entries are commented out.
        settings["search"] = []
    return settings


def _by_method(path: str, methods: object, name: str) -> dict[str, Settings]:
    """A file's `methods:` section, checked for every method and not just the one that runs."""
    task, known = task_named(name), typing.get_args(Method)
    if not isinstance(methods, dict) or not methods.keys() <= set(known):
        raise FormatError(f"{path}: `methods:` takes settings below some of {', '.join(known)}")
    by_method = {method: own or {} for method, own in methods.items()}
    for method, own in by_method.items():
        if not isinstance(own, dict) or not own.keys() <= set(_PER_METHOD):
            raise FormatError(f"{path}: `{method}:` takes only {', '.join(_PER_METHOD)}")
        if "trainer.devices" in dotted(own):
            raise FormatError(f"{path}: trainer.devices is the same for all methods")
        by_method[method] = _filled_sections(path, own, task)
        try:
            _parser(name, task).parse_object(by_method[method])
        except jsonargparse.ArgumentError as error:
            raise FormatError(f"{path}: {method}: {error}") from None
    return by_method


def _parser(name: str, task: Task) -> jsonargparse.ArgumentParser:
    parser = jsonargparse.ArgumentParser(
        prog=f"neurosym run {name}", description=task.__doc__, exit_on_error=False, allow_abbrev=False
    )
    parser.epilog = " ".join(
        f"For --method={method}, these defaults differ: {json.dumps(own)}."
        for method, own in task.method_defaults.items()
    )
    if "loss" in task.sections:
        parser.add_argument("--method", type=Method, default="spl")
        parser.add_argument(
            "--search",
            type=list[dict[str, Any]],
            default=[],
            help="alternative settings, of which the best on validation is kept",
        )
    parser.add_argument("--seed", type=int, default=0)
    for section, kind in task.sections.items():
        parser.add_class_arguments(kind, section)
    parser.set_defaults(task.defaults)
    return parser


def _check(task: Task, key: str, value: object) -> None:
    """What the parser lets through: a blank for any type, and numbers that mean nothing."""
    section, _, name = key.partition(".")
    if value is None:
        kind = typing.get_type_hints(task.sections[section])[name] if name else None
        if type(None) not in typing.get_args(kind):
            raise ValueError(f"{key} needs a value")
    elif isinstance(value, int | float):
        least, most = _RANGES.get(key, (0, math.inf))
        if not least <= value <= most or abs(value) == math.inf:
            raise ValueError(f"{key} must be a finite number from {least} to {most}, got {value}")


def _keys_of(overrides: Sequence[str]) -> Iterator[str]:
    return (word.removeprefix("--").partition("=")[0] for word in overrides)


def _without(search: list[Settings], given: set[str]) -> list[Settings]:
    """What the user sets is not searched."""
    options = [{key: value for key, value in option.items() if key not in given} for option in search]
    return options if any(options) else []


def _typed(option: Settings, config: Config, parser: jsonargparse.ArgumentParser) -> Settings:
    """One alternative of a search, read and checked as the settings themselves are."""
    if fixed := [key for key in ("trainer.devices", "trainer.loggers", "loss.labelled") if key in option]:
        raise ValueError(f"search: {fixed[0]} cannot be searched")
    if sections := [key for key in option if "." not in str(key)]:
        raise ValueError(f"search: {sections[0]!r} is not a dotted key, such as model.dropout")
    try:
        parsed = parser.parse_object(option)
    except jsonargparse.ArgumentError as error:
        raise ValueError(f"search: {error}") from None
    typed = {key: parsed.get(key) for key in option}
    for key, value in typed.items():
        _check(task_named(config.task), key, value)
    config.with_settings(typed)
    return typed
