"""Reads a launch file as people type it, and names its mistakes."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from colo_plugin.config import Settings, read_settings, refuse, unknown_key_problem

_SETTINGS = [field.name for field in dataclasses.fields(Settings) if field.compare]
_LEGACY_KEYS = ("fp16", "dynamo_backend")
_PRECISIONS = ("no", "fp16", "bf16", "fp8")
_SWITCHES = ("use_cpu", "debug", "same_network", "enable_cpu_affinity")
_NUMBERS = ("machine_rank", "main_process_port")


def read_launch_file(path: str | Path) -> dict[str, Any]:
    """Empty if there is no such file, which accelerate reports where it matters."""
    try:
        data = Path(path).read_bytes()
    except OSError:
        return {}
    if Path(path).suffix == ".json":
        data = data.replace(b"\t", b" ")  # JSON is YAML but for these
    try:
        content = yaml.safe_load(data)
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace("<byte string>", str(path)).split())
        hint = " It has non-breaking spaces; type plain ones." if "\N{NO-BREAK SPACE}".encode() in data else ""
        refuse([f"{path} is not valid YAML: {cause}{hint}"])
    if not isinstance(content, dict):
        found = "is empty" if content is None else "holds no 'key: value' lines"
        refuse([f"{path} {found}. A launch file needs lines such as 'num_processes: 2', and a colo: section."])
    if is_for_the_plugin(content):
        refuse(_repeated_keys(yaml.compose(data, yaml.SafeLoader), path))
    return content


def read_layout(path: Path, *count_keys: str) -> tuple[Settings, list[int], list[str]]:
    """The settings, the counts under these keys of accelerate's, and the settings' mistakes."""
    content = read_launch_file(path)
    if not isinstance(content.get("colo"), dict):
        raise ValueError(f"{path} is missing, is not YAML, or has no colo: section with settings.")
    settings, problems = read_settings(content["colo"])
    counts = {key: content.get(key, 1) for key in count_keys}
    wrong = [
        f"{key}: {count!r} is not valid. Give a whole number, 1 or more."
        for key, count in counts.items()
        if type(count) is not int or count < 1
    ]
    if wrong:
        refuse(problems + wrong)
    return settings, list(counts.values()), problems


def _repeated_keys(node: yaml.Node | None, path: str | Path) -> Iterator[str]:
    """YAML's readers keep the last one in silence."""
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        line = key.start_mark.line + 1
        if key.value in lines:
            yield f"{path} has {key.value}: twice, on lines {lines[key.value]} and {line}. Keep one."
        lines[key.value] = line
        if value.start_mark.index > key.start_mark.index:  # an alias points back, maybe at its own mapping
            yield from _repeated_keys(value, path)


def _resembles_colo(key: object) -> bool:
    name = str(key).lower()
    return name.startswith("colo") or bool(difflib.get_close_matches(name, ["colo"], cutoff=0.75))


def _misplaced(content: dict[str, Any]) -> Iterator[str]:
    for key, value in content.items():
        if key in _SETTINGS:
            yield f"{key} is one of the plugin's settings. Indent it under colo:."
        elif key != "colo" and _resembles_colo(key):
            yield f"{key!r} is not a known key. Did you mean 'colo'?"
        elif key != "colo" and isinstance(value, dict) and "colo" in value:
            yield f"colo: is indented under {key}:. Start it in the first column."


def is_for_the_plugin(content: dict[str, Any]) -> bool:
    """Whether the file has a `colo:` section, or was meant to."""
    return "colo" in content or any(_misplaced(content))


def settle(content: dict[str, Any]) -> list[str]:
    """Give the values the types that accelerate expects, in place. Returns the file's mistakes."""
    from accelerate.commands.config.config_args import ClusterConfig

    known = [*(field.name for field in dataclasses.fields(ClusterConfig)), "colo"]
    strangers = [key for key in content if key not in (*known, *_LEGACY_KEYS, *_SETTINGS) and not _resembles_colo(key)]
    problems = [*_misplaced(content), *(unknown_key_problem(key, known) for key in strangers)]
    _restore_the_word_no(content)
    problems += _value_problems(content)
    section = content["colo"] = {} if content.get("colo") is None else content["colo"]
    if not isinstance(section, dict):
        return [*problems, f"colo: must hold indented settings such as 'tp_degree: 2', not {section!r}."]
    problems += [f"{key} is one of accelerate's keys. Start it in the first column." for key in section if key in known]
    return problems + read_settings({key: value for key, value in section.items() if key not in known})[1]


def _restore_the_word_no(content: dict[str, Any]) -> None:
    """YAML reads it as false where it has no quotes."""
    if content.get("mixed_precision") is False:
        content["mixed_precision"] = "no"
    for holder in (content, content.get("dynamo_config")):
        if isinstance(holder, dict) and holder.get("dynamo_backend") is False:
            holder["dynamo_backend"] = "NO"


def _value_problems(content: dict[str, Any]) -> Iterator[str]:
    for key, value in content.items():
        if value is None:
            continue
        if key == "mixed_precision" and str(value).lower() not in _PRECISIONS:
            yield f"{key}: {value!r} is not valid. Choose from {', '.join(_PRECISIONS)}."
        elif key in _SWITCHES and value not in (True, False):  # any text would count as true
            yield f"{key}: {value!r} is not valid. Write true or false, with no quotes."
        elif key in _NUMBERS and not str(value).isdecimal():
            yield f"{key}: {value!r} is not valid. Give a whole number."
        elif key == "gpu_ids" and not isinstance(value, str | int):
            yield f"{key}: {value!r} is not valid. Write all, or ids with commas such as 0,1."
