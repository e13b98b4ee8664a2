"""The plugin's settings, and every check that needs no model."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

ENVIRONMENT_VARIABLE = "COLO_PLUGIN_CONFIG"
PLACEMENTS = ("cuda", "cpu", "auto")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
TP_STYLES = ("colwise", "rowwise", "packed_colwise", "qkv", "grouped_qkv", "replicate")
# In a data set's `info.description`, which survives `map` and `select`. The Trainer then checks that it holds.
ISOLATED_DOCUMENTS = "Packed documents that must not attend to each other."
_PREFIXES = "kmgt"


class Refusal(ValueError):
    """A job that the plugin will not run, with the cause and the fix."""


def refuse(problems: Iterable[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    if distinct := list(dict.fromkeys(problems)):
        raise Refusal("ColoPlugin cannot run this job:" + "".join(f"\n  - {problem}" for problem in distinct))


def parse_bytes(value: object) -> int:
    """Read 1024, "24GiB" or "1.5 GB" as a positive number of bytes. "80G" is 80 GiB, as in Slurm and Docker."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?b?)|b)?", str(value).strip().lower())
    if match:
        number, prefix, suffix = match.groups()
        unit = (1000 if suffix == "b" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
        if 1 <= (size := float(number) * unit) < 2**63:
            return int(size)
    raise ValueError(f"{value!r} is not a size. Give bytes, or text such as '24GiB' or '500MB'.")


def format_bytes(size: float) -> str:
    for unit, power in [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)]:
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size:.0f} B"


@dataclass(frozen=True)
class Settings:
    """What the user asked for. `None` leaves a choice open."""

    tp_degree: int | None = None
    pp_degree: int | None = None
    zero_stage: int | None = None
    placement: str | None = None
    schedule: str | None = None
    device_memory: int | None = None
    sequence_parallel: bool | None = None
    pp_cuts: tuple[int, ...] | None = None
    # Not a user's key: the time that the planner expects a weight of the head to take, beside one of a layer.
    head_cost: float | None = field(default=None, compare=False)
    tp_plan: Mapping[str, str] | None = None
    zero_shard_degree: int | None = None
    fused_kernels: bool | None = None
    cp_degree: int | None = None
    ep_degree: int | None = None
    offload_activations: bool | None = None
    async_save: bool | None = None

    @property
    def leaves_layout_open(self) -> bool:
        return self.tp_degree is None and self.pp_degree is None and self.zero_stage is None

    @property
    def tp(self) -> int:
        return self.tp_degree or 1

    @property
    def pp(self) -> int:
        return self.pp_degree or 1

    @property
    def cp(self) -> int:
        return self.cp_degree or 1

    @property
    def ep(self) -> int:
        return self.ep_degree or 1

    @property
    def zero(self) -> int:
        return self.zero_stage or 0

    @property
    def splits_model(self) -> bool:
        """Whether several ranks share one batch and one copy of the model."""
        return self.tp > 1 or self.pp > 1 or self.cp > 1

    @property
    def offloads(self) -> bool:
        return self.placement in ("cpu", "auto")

    @property
    def virtual_stages_per_rank(self) -> int:
        """How many runs of consecutive layers each pipeline rank holds."""
        return 2 if self.schedule == "interleaved" and self.pp > 1 else 1

    def fuses(self, on_gpus: bool) -> bool:
        return on_gpus if self.fused_kernels is None else self.fused_kernels

    def pick_schedule(self, recomputes: bool) -> str:
        if self.schedule:
            return self.schedule
        # A postponed weight gradient pins activations that recomputation frees, and buffers that ZeRO would release.
        return "1f1b" if recomputes or self.zero >= 2 or self.offloads else "zero-bubble"

    def as_section(self) -> dict[str, Any]:
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.name in _READERS}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in given.items() if v is not None}


def launch_section() -> dict[str, Any] | None:
    """The `colo:` section of the file that launched this process, if there was one."""
    text = os.environ.get(ENVIRONMENT_VARIABLE)
    return None if text is None else json.loads(text)


def read_settings(given: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """The valid settings among `given`, and a problem for each of the others."""
    valid, problems = {}, []
    for key, value in given.items():
        if key not in _READERS:
            problems.append(unknown_key_problem(key, _READERS))
        elif value is not None:
            try:
                valid[key] = _READERS[key](value)
            except ValueError as error:
                is_quoted = isinstance(value, str) and (value.isdecimal() or value.lower() in ("true", "false"))
                problems.append(f"{key}: {error}{' Leave out the quotes.' * is_quoted}")
    return Settings(**valid), problems


def unknown_key_problem(key: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(key), list(known), n=1)
    fix = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
    return f"{key!r} is not a known key. {fix}"


def _read_count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{value!r} is not valid. Give a whole number, 1 or more.")
    return value


def _read_choice(value: Any, choices: tuple[Any, ...]) -> Any:
    if type(value) is not type(choices[0]) or value not in choices:
        raise ValueError(f"{value!r} is not valid. Choose from {', '.join(map(repr, choices))}.")
    return value


def _read_cuts(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or [_read_count(cut) for cut in value] != sorted(set(value)):
        raise ValueError(f"{value!r} is not valid. Give a list of rising layer numbers, such as [8, 16].")
    return tuple(value)


def _read_plan(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError("give a mapping from module names to styles, such as {'layers.*.mlp.up': 'colwise'}.")
    return {str(pattern): _read_choice(style, TP_STYLES) for pattern, style in value.items()}


_READERS: dict[str, Any] = {
    "tp_degree": _read_count,
    "pp_degree": _read_count,
    "cp_degree": _read_count,
    "ep_degree": _read_count,
    "zero_stage": lambda value: _read_choice(value, (0, 1, 2, 3)),
    "zero_shard_degree": _read_count,
    "placement": lambda value: _read_choice(value, PLACEMENTS),
    "schedule": lambda value: _read_choice(value, SCHEDULES),
    "device_memory": parse_bytes,
    "sequence_parallel": lambda value: _read_choice(value, (True, False)),
    "pp_cuts": _read_cuts,
    "tp_plan": _read_plan,
    "offload_activations": lambda value: _read_choice(value, (True, False)),
    "fused_kernels": lambda value: _read_choice(value, (True, False)),
    "async_save": lambda value: _read_choice(value, (True, False)),
}
