"""What the report says, as plain text that the terminal and the page both show."""

from __future__ import annotations

from typing import NamedTuple

from colo_plugin.cli.report_file import ACTIVITIES, CATEGORIES, Record
from colo_plugin.config import format_bytes


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def fullest(ranks: list[Record], count: int) -> list[Record]:
    """The `count` ranks with the highest device peaks, in rank order."""
    return sorted(sorted(ranks, key=lambda rank: -rank["peak_device_bytes"])[:count], key=lambda rank: rank["rank"])


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def overview(report: Record) -> list[str]:
    layout, (top,) = report["layout"], fullest(report["ranks"], 1)
    parts = ["tp {tp_degree} x pp {pp_degree} x dp {dp_degree}, ZeRO stage {zero_stage}".format(**layout)]
    parts += [f"{key} {layout[key]}" for key in ("cp_degree", "ep_degree") if (layout[key] or 1) > 1]
    parts += [f"{key} {layout[key]}" for key in ("zero_shard_degree", "placement", "schedule") if layout[key]]
    parts += ["sequence parallel"] * layout["sequence_parallel"]
    parts += ["activations offloaded"] * bool(layout["offload_activations"])
    peak, capacity = top["peak_device_bytes"], top["capacity_bytes"]
    share = f", {peak / capacity:.0%} of its {format_bytes(capacity)}" if capacity else ""
    lines = [
        ", ".join(parts) + ".",
        f"Device peak: {format_bytes(peak)} on rank {top['rank']} ({top['device_kind']}){share}.",
    ]
    if top["device_kind"] == "cpu":
        lines.append("No GPU: device and host are one memory, and 'other' includes Python and its libraries.")
    elif top["device_kind"] == "emulated":
        lines.append(
            "No GPU: the device is emulated." + " Without device_memory it counts no activations." * (not capacity)
        )
    return lines


def memory(ranks: list[Record], place: str) -> Table:
    axes = ["tp", "pp", "dp", *(axis for axis in ("cp", "ep") if any(rank[f"{axis}_rank"] for rank in ranks))]
    rows = [
        [f"{rank['rank']} ({', '.join(str(rank[f'{axis}_rank']) for axis in axes)})"]
        + [format_bytes(size) for size in (*(rank[place][key] for key in CATEGORIES), rank[f"peak_{place}_bytes"])]
        for rank in ranks
    ]
    return Table(f"{place.capitalize()} memory", [f"rank ({', '.join(axes)})", *CATEGORIES, "peak"], rows)


def prediction(report: Record) -> Table:
    rows = []
    if predicted := report["predicted"]:
        (top,) = fullest(report["ranks"], 1)
        entries = [(key, predicted["device"][key], top["device"][key]) for key in CATEGORIES]
        entries.append(("device peak", predicted["peak_device_bytes"], top["peak_device_bytes"]))
        # The resident size would not compare: it includes Python, the libraries and the data.
        on_host = max(sum(rank["host"].values()) - rank["host"]["other"] for rank in report["ranks"])
        entries.append(("model data on the host", predicted["host_bytes"], on_host))
        rows = [
            [name, format_bytes(guess), format_bytes(real), f"{guess / real - 1:+.0%}" if real else "-"]
            for name, guess, real in entries
        ]
    return Table("Predicted against measured", ["fullest rank", "estimate", "measured", "error"], rows)


def time_spent(ranks: list[Record]) -> Table:
    rows = []
    for rank in ranks:
        if rank["last_step"] and (total := sum((seconds := rank["last_step"]["seconds"]).values())):
            shares = [f"{seconds[key] / total:.0%}" for key in ACTIVITIES]
            rows.append([str(rank["rank"]), *shares, format_seconds(total)])
    return Table("Time in the last step", ["rank", *ACTIVITIES, "step"], rows)


def used_experts(report: Record) -> list[Record]:
    return [layer for layer in report["experts"] or () if any(layer["rows"]) and any(layer["rows_by_rank"])]


def imbalance(rows: list[int]) -> float:
    return max(rows) * len(rows) / sum(rows)


def least_even(layers: list[Record], count: int) -> list[Record]:
    """The `count` layers whose busiest rank is the furthest above the mean, the worst first."""
    return sorted(layers, key=lambda layer: -imbalance(layer["rows_by_rank"]))[:count]


def expert_load(layers: list[Record]) -> Table:
    def busiest(rows: list[int]) -> str:
        return f"{rows.index(max(rows))}: {imbalance(rows):.2f}x"

    rows = [
        [
            layer["name"],
            f"{sum(layer['rows']):,}",
            busiest(layer["rows_by_rank"]),
            busiest(layer["rows"]),
            f"{layer['rows'].count(0)} of {len(layer['rows'])}",
        ]
        for layer in layers
    ]
    return Table("Expert load against the mean", ["layer", "rows", "busiest ep rank", "busiest expert", "unused"], rows)


def transfers(ranks: list[Record]) -> Table:
    keys = ("host_to_device_bytes", "device_to_host_bytes")
    rows = [
        [str(rank["rank"])]
        + [format_bytes(span[key]) if span else "-" for span in (rank["last_step"], rank) for key in keys]
        for rank in ranks
        if any(rank[key] for key in keys)
    ]
    header = ["rank", "step to device", "step to host", "run to device", "run to host"]
    return Table("Transfers in the last step and the whole run", header, rows)
