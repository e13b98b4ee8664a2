"""A launch file's YAML: its values, the line of each, and where YAML reads something other than what was meant."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from colo_plugin.config import refuse

_INDENT = "Line up the keys of a section, and put a space after each colon."
_FIXES = {  # by a phrase of PyYAML's
    r"'\t'": "Use spaces, not tabs.",
    "another document": "Remove the second document's '---'.",
    "end of stream": "Close the quote or the bracket that is open.",
}


@dataclass(frozen=True)
class LaunchFile:
    """`content` may be changed. `tree` stays as it was typed."""

    path: Path
    content: dict[str, Any]
    tree: yaml.MappingNode

    def _entry(self, keys: tuple[object, ...]) -> tuple[yaml.Node, yaml.Node] | None:
        """Of a repeated key the last, as in `content`."""
        entry: tuple[yaml.Node, yaml.Node] | None = (self.tree, self.tree)
        for key in keys:
            pairs = entry[1].value if entry and isinstance(entry[1], yaml.MappingNode) else []
            entry = next((pair for pair in reversed(pairs) if pair[0].value == str(key)), None)
        return entry

    def at(self, *keys: object) -> str:
        """The file, and the line of this key within its sections."""
        entry = self._entry(keys)
        return f"{self.path}, line {_line(entry[0])}" if entry else str(self.path)

    def how_read(self, *keys: object) -> str:
        """A sentence for an error that shows True or False where the user typed another word."""
        entry = self._entry(keys)
        if entry and entry[1].tag.endswith(":bool") and entry[1].value.lower() not in ("true", "false"):
            return f" YAML reads an unquoted {entry[1].value} as a boolean."
        return ""

    def misreadings(self) -> Iterator[str]:
        """What YAML's readers change in silence."""
        return self._misreadings(self.tree)

    def _misreadings(self, node: yaml.Node) -> Iterator[str]:
        if node.tag.endswith(":int") and re.fullmatch(r"0+[1-7]\d+|\d+(:\d+)+", node.value):
            yield (
                f"{self.path}, line {_line(node)}: YAML reads {node.value} as {yaml.safe_load(node.value)}. "
                "Write a number with no leading zero and no colon, or put text in quotes."
            )
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            if isinstance(item, yaml.ScalarNode):
                yield from self._misreadings(item)
        lines: dict[str, int] = {}
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.value in lines:
                yield f"{self.path} has {key.value}: twice, on lines {lines[key.value]} and {_line(key)}. Keep one."
            lines[key.value] = _line(key)
            if value.start_mark.index > key.start_mark.index:  # an alias points back, maybe at its own mapping
                yield from self._misreadings(value)


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def read_launch_file(name: str | Path) -> LaunchFile:
    path = Path(name)
    try:
        data = path.read_bytes()
    except OSError as error:
        refuse([f"{path} is missing or cannot be read: {error.strerror}. Give --config the path of a launch file."])
    if path.suffix == ".json":
        data = data.replace(b"\t", b" ")  # JSON is YAML but for these
    try:
        content = yaml.safe_load(data)
    except (yaml.YAMLError, ValueError) as error:
        refuse([_syntax_problem(path, data, error)])
    tree: Any = yaml.compose(data, yaml.SafeLoader)
    if not isinstance(content, dict):
        found = f"{path} is empty" if content is None else f"{path}, line {_line(tree)}: no 'key: value' lines here"
        refuse([f"{found}. A launch file needs lines such as 'num_processes: 2', with no dash, and a colo: section."])
    return LaunchFile(path, content, tree)


def _syntax_problem(path: Path, data: bytes, error: Exception) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        line = data[: error.position].count(b"\n") + 1
        return f"{path}, line {line}: {error.reason} ({error.character:#x}). Save the file as plain UTF-8 text."
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path} is not valid YAML: {error}. Put that value in quotes."
    cause = str(error.problem)
    if error.context and error.context_mark:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    fix = next((fix for phrase, fix in _FIXES.items() if phrase in cause), _INDENT)
    if "\N{NO-BREAK SPACE}".encode() in data:
        fix = "It has non-breaking spaces; type plain ones."
    return f"{path}, line {error.problem_mark.line + 1} is not valid YAML: {cause}. {fix}"
