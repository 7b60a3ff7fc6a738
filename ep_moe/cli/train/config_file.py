"""Reads the options of `ep-moe train` from a YAML file.

Each value is taken as the text that it is, and converted as on the command line. YAML's own types would make the
column `no` false, and `2e-5` a string. No object is built from the file, so its tags can run nothing.
"""

import difflib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import typer
import yaml

_SOURCES = ("data", "eval_data")


class _Mistake(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def use_config_file(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the command's defaults, so that the command line wins."""
    if path is not None:
        try:
            context.default_map = _read(yaml.compose(path.read_bytes(), yaml.SafeLoader), context)
        except OSError as error:
            raise typer.BadParameter(f"cannot read {path}: {error.strerror}") from error
        except (yaml.YAMLError, RecursionError) as error:
            reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
            raise typer.BadParameter(f"{path} is not YAML: {reason}") from error
        except _Mistake as error:
            raise typer.BadParameter(f"{path}, {error}") from error
    return path


def _read(root: yaml.Node | None, context: typer.Context) -> dict[str, Any]:
    parameters = {str(parameter.name): parameter for parameter in context.command.params if parameter.name != "config"}
    values = {}
    for name, node in _entries(root, parameters) if root else ():
        if name in _SOURCES:
            value: Any = [_source(item) for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])]
            if not value:
                continue
        else:
            value = _text(name, node)
        try:
            parameters[name].process_value(context, value)  # the command does so too, but could not name the line
        except typer.BadParameter as error:
            raise _Mistake(node, f"{name} is {value!r}: {error.message}") from error
        values[name] = value
    return values


def _entries(node: yaml.Node, known: Collection[str]) -> Iterator[tuple[str, yaml.Node]]:
    """The keys that have a value. `seq-len` and `seq_len` are one key."""
    if not isinstance(node, yaml.MappingNode):
        raise _Mistake(node, "expected options, each as in `seq_len: 1024`")
    seen = set()
    for key, value in node.value:
        if (name := _text("a key", key).replace("-", "_")) not in known:
            close = difflib.get_close_matches(name.lower(), known, 1)
            raise _Mistake(key, f"'{key.value}' is unknown" + (f": did you mean '{close[0]}'?" if close else ""))
        if name in seen:
            raise _Mistake(key, f"'{key.value}' is given twice")
        seen.add(name)
        if value.tag != "tag:yaml.org,2002:null":
            yield name, value


def _source(node: yaml.Node) -> str:
    """As it is written on the command line."""
    from ep_moe.trainer.data.sources import SETTINGS

    if not isinstance(node, yaml.MappingNode):
        return _text("a source", node)
    settings = {name: _text(name, value) for name, value in _entries(node, ("path", *SETTINGS))}
    if "path" not in settings:
        raise _Mistake(node, "the source has no 'path'")
    return ",".join([settings.pop("path"), *(f"{name}={value}" for name, value in settings.items())])


def _text(name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Mistake(
            node, f"{name} is a {'list' if isinstance(node, yaml.SequenceNode) else 'mapping'}, expected one value"
        )
    if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
        raise _Mistake(node, f"{name} has the tag {node.tag}, expected a plain value")
    return os.path.expanduser(node.value) if node.value.startswith("~/") else node.value  # as a shell would
