"""The settings that name columns. One name stands for a list of it, and each is kept as it was written.

Left to YAML, the names `010`, `1.10` and `no` would become 8, 1.1 and false.
"""

import json
import typing
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from neurosym.errors import FormatError
from neurosym.files import parse_yaml
from neurosym.training.task import Task


def with_names_in_overrides(task: Task, overrides: Sequence[str]) -> list[str]:
    """The same words, with the columns' names in JSON, which the parser cannot misread."""
    containers, words = _containers(task), list(overrides)
    for place, word in enumerate(overrides):
        option, equals, text = word.partition("=")
        key = option.removeprefix("--")
        if key == option or key not in containers:
            continue
        if equals:
            words[place] = f"{option}={_as_json(key, containers[key], text)}"
        elif place + 1 < len(words) and not words[place + 1].startswith("--"):
            words[place + 1] = _as_json(key, containers[key], words[place + 1])
    return words


def restore_names(task: Task, settings: dict[str, Any], as_written: dict[str, Any]) -> None:
    """Mend a file's `settings`, given a second reading of it in which numbers are still text."""
    section = as_written.get("data")
    for key, container in _containers(task).items():
        name = key.removeprefix("data.")
        if key in as_written:
            settings[key] = _names(key, container, as_written[key])
        if isinstance(section, dict) and name in section:
            settings["data"][name] = _names(key, container, section[name])


def _containers(task: Task) -> dict[str, type]:
    """`list` or `dict` for each setting of the `data` section whose items or keys are texts."""
    return {
        f"data.{name}": container
        for name, hint in typing.get_type_hints(task.sections["data"]).items()
        if (container := typing.get_origin(hint)) in (list, dict) and typing.get_args(hint)[0] is str
    }


def _as_json(key: str, container: type, text: str) -> str:
    return json.dumps(_names(key, container, text), ensure_ascii=False)


def _names(key: str, container: type, written: object) -> object:
    """What has the wrong type is left for the parser to refuse."""
    if not isinstance(written, str):
        return written
    with suppress(FormatError):  # A name such as `@home` is not YAML.
        if isinstance(parsed := parse_yaml(written, key, as_written=True), container):
            return parsed
    return [_one_name(key, written)] if container is list else written


def _one_name(key: str, text: str) -> str:
    if not text.strip():
        raise ValueError(f"{key} needs a column's name, or [] for none")
    if "," in text:
        several = json.dumps([part.strip() for part in text.split(",")], ensure_ascii=False)
        one = json.dumps([text], ensure_ascii=False)
        raise ValueError(f"{key}: {text!r} could be several columns or one. Write {several} or {one}")
    return text
