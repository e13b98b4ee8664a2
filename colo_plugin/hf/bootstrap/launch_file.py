"""Reads a launch file as people type it, and names each mistake with its line."""

from __future__ import annotations

import dataclasses
import difflib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from colo_plugin.config import Settings, read_settings, refuse, unknown_key_problem
from colo_plugin.hf.bootstrap.launch_yaml import LaunchFile, read_launch_file

logger = logging.getLogger("colo_plugin")
_SETTINGS = [field.name for field in dataclasses.fields(Settings) if field.compare]
_LEGACY_KEYS = ("fp16", "dynamo_backend")
_PRECISIONS = ("no", "fp16", "bf16", "fp8")
_SWITCHES = ("use_cpu", "debug", "same_network", "enable_cpu_affinity")
_NUMBERS = ("machine_rank", "main_process_port")
_COUNTS = ("num_processes", "num_machines")
_LEAST_BYTES = 1024  # a smaller size has lost its unit


def read_layout(path: Path, *count_keys: str) -> tuple[Settings, list[int]]:
    """The settings, and the counts under these keys of accelerate's. It refuses any file that the launcher would."""
    file = read_launch_file(path)
    if not is_for_the_plugin(file):
        refuse([f"{path} has no colo: section. Add one, with indented settings such as 'zero_stage: 3'."])
    refuse(settle(file))
    return read_settings(file.content["colo"])[0], [file.content.get(key, 1) for key in count_keys]


def _resembles_colo(key: object) -> bool:
    name = str(key).lower()
    return name.startswith("colo") or bool(difflib.get_close_matches(name, ["colo"], cutoff=0.75))


def _misplaced(file: LaunchFile) -> Iterator[str]:
    for key, value in file.content.items():
        if key in _SETTINGS:
            yield f"{file.at(key)}: {key} is one of the plugin's settings. Indent it under colo:."
        elif key != "colo" and _resembles_colo(key):
            yield f"{file.at(key)}: {key!r} is not a known key. Did you mean 'colo'?"
        elif key != "colo" and isinstance(value, dict) and "colo" in value:
            yield f"{file.at(key, 'colo')}: colo: is indented under {key}:. Start it in the first column."


def is_for_the_plugin(file: LaunchFile) -> bool:
    """Whether the file has a `colo:` section, or was meant to."""
    return "colo" in file.content or any(_misplaced(file))


def settle(file: LaunchFile) -> list[str]:
    """Give the values the types that accelerate expects, in place. Returns the file's mistakes."""
    from accelerate.commands.config.config_args import ClusterConfig

    content = file.content
    known = [*(field.name for field in dataclasses.fields(ClusterConfig)), "colo"]
    _restore_the_word_no(content)
    problems = [*file.misreadings(), *_misplaced(file)]
    for key, value in content.items():
        if key in (*known, *_LEGACY_KEYS):
            problems += _value_problems(file, key, value)
        elif key not in _SETTINGS and not _resembles_colo(key):
            problems.append(f"{file.at(key)}: {unknown_key_problem(key, [*known, *_SETTINGS])}")
    if content.get("colo") is None:
        content["colo"] = {}
    return [*problems, *_section_problems(file, known)]


def _restore_the_word_no(content: dict[str, Any]) -> None:
    """YAML reads it as false where it has no quotes."""
    if content.get("mixed_precision") is False:
        content["mixed_precision"] = "no"
    for holder in (content, content.get("dynamo_config")):
        if isinstance(holder, dict) and holder.get("dynamo_backend") is False:
            holder["dynamo_backend"] = "NO"


def _value_problems(file: LaunchFile, key: str, value: Any) -> Iterator[str]:
    """Of one of accelerate's keys."""
    if fix := _fix_for(key, value):
        yield f"{file.at(key)}: {key}: {value!r} is not valid. {fix}{file.how_read(key)}"
    elif isinstance(value, dict) and key not in ("colo", "deepspeed_config"):  # which has a zero_stage of its own
        for name in value:
            if name in _SETTINGS:
                yield f"{file.at(key, name)}: {name} is indented under {key}:. Move it under colo:."


def _fix_for(key: str, value: Any) -> str | None:
    if key in _COUNTS and (type(value) is not int or value < 1):
        return "Give a whole number, 1 or more, with no quotes. It counts all machines."
    if value is None:
        return None
    if key == "mixed_precision" and str(value).lower() not in _PRECISIONS:
        return f"Choose from {', '.join(_PRECISIONS)}."
    if key in _SWITCHES and value not in (True, False):  # any text would count as true
        return "Write true or false, with no quotes."
    if key in _NUMBERS and not str(value).isdecimal():
        return "Give a whole number."
    if key == "gpu_ids" and type(value) not in (str, int):
        return "Write all, or ids with commas such as 0,1."
    return None


def _section_problems(file: LaunchFile, accelerates_keys: list[str]) -> Iterator[str]:
    section = file.content["colo"]
    if not isinstance(section, dict):
        yield (
            f"{file.at('colo')}: colo: must hold indented settings, not {section!r}. "
            "Write one a line, such as 'tp_degree: 2', with a space after the colon and no dash."
        )
        return
    for key, value in section.items():
        where = file.at("colo", key)
        if key in accelerates_keys:
            yield f"{where}: {key} is one of accelerate's keys. Start it in the first column."
            continue
        if value is None and key in _SETTINGS:
            logger.warning(f"[colo] {where}: {key} has no value, so it is left unset.")
        settings, problems = read_settings({key: value})
        yield from (f"{where}: {problem}{file.how_read('colo', key)}" for problem in problems)
        if (settings.device_memory or _LEAST_BYTES) < _LEAST_BYTES:
            yield f"{where}: device_memory: {value} is read as bytes. Add a unit, as in 24GiB."
