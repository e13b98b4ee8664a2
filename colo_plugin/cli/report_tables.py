"""What the report says, as plain text that the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from colo_plugin.cli.report_file import ACTIVITIES, CATEGORIES, Record
from colo_plugin.config import format_bytes
from colo_plugin.planner.naming import name_layout

AXES = ("tp", "pp", "dp", "cp", "ep")
MODEL_STATES = CATEGORIES[:-1]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def fullest(ranks: list[Record], count: int) -> list[Record]:
    """The `count` ranks with the highest device peaks, in rank order."""
    return sorted(sorted(ranks, key=lambda rank: -rank["peak_device_bytes"])[:count], key=lambda rank: rank["rank"])


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def counts_activations(rank: Record) -> bool:
    """Whether the device's `other` is the activations: not the whole process, and not left uncounted."""
    kind = rank["device_kind"]
    return kind != "cpu" and (kind != "emulated" or bool(rank["capacity_bytes"]))


def labels(rank: Record, place: str) -> dict[str, str]:
    """What to call each category."""
    is_activations = place == "device" and counts_activations(rank)
    return {key: key for key in MODEL_STATES} | {"other": "activations" if is_activations else "other"}


def overview(report: Record) -> list[str]:
    (top,) = fullest(report["ranks"], 1)
    peak, capacity = top["peak_device_bytes"], top["capacity_bytes"]
    share = f", {peak / capacity:.0%} of its {format_bytes(capacity)}" if capacity else ""
    lines = [
        f"{name_layout(report['layout'])}.",
        f"Device peak: {format_bytes(peak)} on rank {top['rank']} ({top['device_kind']}){share}.",
    ]
    if offloaded := max(rank["offloaded_activation_bytes"] or 0 for rank in report["ranks"]):
        lines.append(f"Offloaded activations take up to {format_bytes(offloaded)} of host memory a rank.")
    if top["device_kind"] == "cpu":
        lines.append("No GPU: device and host are one memory, and 'other' includes Python and its libraries.")
    elif top["device_kind"] == "emulated":
        lines.append(
            "No GPU: the device is emulated." + " Without device_memory it counts no activations." * (not capacity)
        )
    return lines


def memory(ranks: list[Record], place: str) -> Table:
    rows = [
        [f"{rank['rank']} ({','.join(str(rank[f'{axis}_rank'] or 0) for axis in AXES)})"]
        + [format_bytes(size) for size in (*rank[place].values(), rank[f"peak_{place}_bytes"])]
        for rank in ranks
    ]
    header = [f"rank ({','.join(AXES)})", *labels(ranks[0], place).values(), "peak"]
    return Table(f"{place.capitalize()} memory", header, rows)


def _comparable(report: Record) -> Iterator[tuple[str, float, float]]:
    """Only what the planner estimates and the run measured alike. A resident size includes Python and the data."""
    predicted, (top,) = report["predicted"], fullest(report["ranks"], 1)
    for key in MODEL_STATES:
        yield key, predicted["device"][key], top["device"][key]
    if counts_activations(top):
        yield "activations", predicted["device"]["other"], top["device"]["other"]
        yield "device peak", predicted["peak_device_bytes"], top["peak_device_bytes"]
    activations = predicted["offloaded_activation_bytes"]
    if activations is None and report["layout"]["offload_activations"]:
        return  # an older report does not say how much of `host_bytes` they are
    estimate = predicted["host_bytes"] - (activations or 0)
    measured = max(sum(rank["host"][key] for key in MODEL_STATES) for rank in report["ranks"])
    if estimate or measured:
        yield "offloaded model states", estimate, measured


def prediction(report: Record) -> Table:
    def error(estimate: float, measured: float) -> str:
        percent = round(100 * (estimate / measured - 1)) if measured else None
        return "-" if percent is None else f"{percent:+}%" if percent else "0%"

    rows = [
        [name, format_bytes(estimate), format_bytes(measured), error(estimate, measured)]
        for name, estimate, measured in (_comparable(report) if report["predicted"] else ())
    ]
    return Table("The planner's estimate", ["fullest rank", "estimate", "measured", "error"], rows)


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
    return Table(
        "Expert load against the mean", ["layer", "tokens", "busiest ep rank", "busiest expert", "unused"], rows
    )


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
