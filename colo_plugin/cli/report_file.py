"""Reads and checks `colo_memory.json`. The format is in docs/report.md."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

# Not imported from the engine, which would cost seconds of importing torch. A test keeps them equal.
REPORT_NAME = "colo_memory.json"
NEWEST_VERSION = 1
CATEGORIES = ("parameters", "gradients", "optimizer", "other")
ACTIVITIES = ("compute", "communication", "idle")

Record = dict[str, Any]
# A list stands for any number of its element. A tuple is its last entry, or an earlier value that means "absent".
_SIZES = dict.fromkeys(CATEGORIES, float)
_TRANSFERS = {"host_to_device_bytes": float, "device_to_host_bytes": float}
_STEP = {
    "seconds": dict.fromkeys(ACTIVITIES, float),
    **_TRANSFERS,
    "timeline": [{"seconds": float, "phase": str, **_SIZES}],
}
_RANK = {
    **dict.fromkeys(("rank", "tp_rank", "pp_rank", "dp_rank"), int),
    **dict.fromkeys(("cp_rank", "ep_rank"), (None, int)),
    "device_kind": str,
    "capacity_bytes": (None, float),
    "peak_device_bytes": float,
    "peak_host_bytes": float,
    "device": _SIZES,
    "host": _SIZES,
    **_TRANSFERS,
    "offloaded_activation_bytes": (None, float),
    "last_step": (None, {}, _STEP),
}
_LAYOUT = {
    **dict.fromkeys(("tp_degree", "pp_degree", "dp_degree", "zero_stage"), int),
    **dict.fromkeys(("zero_shard_degree", "cp_degree", "ep_degree"), (None, int)),
    "placement": (None, str),
    "schedule": (None, str),
    "sequence_parallel": bool,
    "offload_activations": (None, bool),
}
_PREDICTED = {
    "peak_device_bytes": float,
    "device": _SIZES,
    "host_bytes": float,
    "offloaded_activation_bytes": (None, float),
}
_EXPERTS = {"name": str, "rows": [int], "rows_by_rank": [int]}
_REPORT = {
    "model": str,
    "layout": _LAYOUT,
    "predicted": (None, _PREDICTED),
    "ranks": [_RANK],
    "experts": (None, [_EXPERTS]),
}
_NOUNS = {str: "text", bool: "true or false", int: "a whole number, 0 or more", float: "a number, 0 or more"}


def read_report(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes(), parse_float=_number)
    except FileNotFoundError:
        raise ValueError(
            f"{path} does not exist. A Trainer with ColoPlugin writes {REPORT_NAME} into its output_dir when training "
            "ends: pass that folder."
        ) from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None
    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(path, "it has no valid version")
    if version > NEWEST_VERSION:
        raise ValueError(
            f"{path} has version {version}, and this release reads up to {NEWEST_VERSION}. Upgrade colo-plugin."
        )
    try:
        report = _checked(content, _REPORT, "")
    except ValueError as error:
        raise _damaged(path, str(error)) from None
    layout = report["layout"]
    count = layout["tp_degree"] * layout["pp_degree"] * layout["dp_degree"] * (layout["cp_degree"] or 1)
    report["ranks"].sort(key=lambda rank: rank["rank"])
    numbers = [rank["rank"] for rank in report["ranks"]]
    if not numbers or len(numbers) != count or numbers != list(range(count)):
        raise _damaged(path, f"its layout has {count} ranks, and `ranks` does not list each of them once")
    return report


def _number(text: str) -> float:
    """Some tools write 2 as 2.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged or is not a memory report: {cause}. Copy it again from the run, or rerun.")


def _checked(value: Any, form: Any, where: str) -> Any:
    """The parts of `value` that `form` names. Text loses control characters, which a terminal would obey."""
    if isinstance(form, tuple):
        return None if value in form[:-1] else _checked(value, form[-1], where)
    if isinstance(form, dict) and isinstance(value, dict):
        return {key: _checked(value.get(key), part, f"{where}.{key}".lstrip(".")) for key, part in form.items()}
    if isinstance(form, list) and isinstance(value, list):
        return [_checked(item, form[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if form is str and isinstance(value, str):
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in value)
    if form is bool and isinstance(value, bool):
        return value
    if form in (int, float) and type(value) in (int, form) and 0 <= value < 2**63:
        return value
    wanted = "an object" if isinstance(form, dict) else "a list" if isinstance(form, list) else _NOUNS[form]
    raise ValueError(f"{where} should be {wanted}, but is {'missing' if value is None else ascii(value)[:40]}")
