"""The report as one HTML page, with inline SVG and no scripts."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from itertools import groupby

from colo_plugin.cli import report_tables as tables
from colo_plugin.cli.report_file import ACTIVITIES, CATEGORIES, Record
from colo_plugin.config import format_bytes

MOST_BARS, MOST_TIMELINES = 16, 8
MOST_LAYERS = 4
PHASES = {"forward": "forward", "backward": "backward", "optimizer": "update"}  # and the class of each
WIDTH, LEFT, RIGHT, BAR_PITCH = 860, 76, 840, 26
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5b6577; --rule: #dde1e8; --paper: #fff }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --faint: #a0a9b8; --rule: #343b47; --paper: #15181e } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 860px;
  margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem }
h3 { font-size: .95rem; margin: .8rem 0 0 } p { margin: .2rem 0 } .note, summary { color: var(--faint) }
.wide { overflow-x: auto } svg { display: block; min-width: 600px } text { font-size: 12px; fill: var(--faint) }
line { stroke: var(--rule) } line.peak { stroke: var(--ink); stroke-width: 2 }
line.capacity { stroke: #d22f27; stroke-width: 2; stroke-dasharray: 6 4 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; margin-top: .5rem }
th, td { text-align: right; padding: .25rem .6rem; border-bottom: 1px solid var(--rule) } td { white-space: nowrap }
tr > :first-child { text-align: left; padding-left: 0 }
.legend span { margin-right: 1.1rem; display: inline-block }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .35em; background: var(--color) }
.legend .peak { width: 2px; --color: var(--ink) }
.legend .capacity { height: 2px; --color: #d22f27; vertical-align: middle }
rect, polygon { fill: var(--color) }
.parameters, .compute, .load { --color: #0072b2 } .gradients, .communication { --color: #e69f00 }
.optimizer { --color: #009e73 } .other, .idle { --color: #a9b1bf } .phase { --color: var(--rule) }
.forward { --color: #56b4e955 } .backward { --color: #cc79a766 } .update { --color: #009e7366 }
"""


def render_page(report: Record) -> str:
    everyone, name = report["ranks"], escape(report["model"])
    ranks = tables.fullest(everyone, MOST_BARS)
    parts = [f"<h1>{name}</h1>", *(f"<p>{escape(line)}</p>" for line in tables.overview(report))]
    if len(ranks) < len(everyone):
        parts.append(_note(f"Charts show the {len(ranks)} fullest of {len(everyone)} ranks. Tables list all."))
    separate = (
        "Each category is shown at its own peak. These come at different times, so the sum can exceed the rank's."
    )
    parts += _section(tables.memory(everyone, "device"), _note(separate) + _memory_chart(ranks, "device"))
    parts += ["<h2>Device memory through the last step</h2>", *_timelines(everyone)]
    if ranks[0]["device_kind"] != "cpu":
        resident = _note("The peak is the process's resident size, so 'other' includes Python, libraries and data.")
        parts += _section(tables.memory(everyone, "host"), resident + _memory_chart(ranks, "host"))
    parts += _section(tables.prediction(report), if_empty="The run recorded no estimate.")
    waits = _note("Idle is waiting for another pipeline stage. Communication is waiting for any other rank.")
    parts += _section(tables.time_spent(everyone), waits + _time_chart(ranks), "No step was finished.")
    parts += _section(tables.transfers(everyone), if_empty="No model data moved between the host and the device.")
    if layers := tables.used_experts(report):
        parts += _section(tables.expert_load(layers), _expert_charts(layers), what="layers")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f"<title>Memory report: {name}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _section(table: tables.Table, chart: str = "", if_empty: str = "", what: str = "ranks") -> list[str]:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = line("th", table.header) + "".join(line("td", row) for row in table.rows)
    body = f'<div class="wide"><table>{lines}</table></div>'
    if len(table.rows) > MOST_BARS:
        body = f"<details><summary>All {len(table.rows)} {what}</summary>{body}</details>"
    return [f"<h2>{escape(table.title)}</h2>", chart + body if table.rows else _note(if_empty)]


def _legend(labels: Mapping[str, str]) -> str:
    entries = (f'<span><i class="{kind}"></i>{label}</span>' for kind, label in labels.items())
    return f'<p class="legend">{"".join(entries)}</p>'


def _svg(shapes: list[str], height: float, label: str) -> str:
    opening = f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{label}">'
    return f'<div class="wide">{opening}{"".join(shapes)}</svg></div>'


def _text(x: float, y: float, text: str, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, kind: str = "grid") -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _box(x: float, y: float, width: float, height: float, kind: str, tip: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {place}><title>{escape(tip)}</title></rect>'


def _ticks(largest: float, in_bytes: bool) -> list[tuple[float, str]]:
    """Up to six round values from 0 to `largest`, with their labels."""
    steps = (2.0**n for n in range(70)) if in_bytes else (m * 10.0**n for n in range(-4, 20) for m in (1, 2, 5))
    step = next(step for step in steps if largest < 6 * step)
    show = format_bytes if in_bytes else tables.format_seconds
    return [(n * step, show(n * step) if n else "0") for n in range(int(largest / step) + 1)]


def _bars(rows: list[tuple[int, Record, Record]], names: Mapping[str, str], in_bytes: bool, label: str) -> str:
    """Each row is a rank, the lengths to stack, and marks to draw across the bar."""
    largest = max(max([sum(lengths.values()), *marks.values()]) for _, lengths, marks in rows) or 1
    scale, bottom = (RIGHT - LEFT) / largest / 1.02, BAR_PITCH * len(rows) + 4
    shapes, show = [], format_bytes if in_bytes else tables.format_seconds
    for value, text in _ticks(largest, in_bytes):
        x = LEFT + value * scale
        shapes += [_line(x, 0, x, bottom), _text(x, bottom + 15, text, "middle")]
    for index, (rank, lengths, marks) in enumerate(rows):
        x, y = LEFT, BAR_PITCH * index + 6
        shapes.append(_text(LEFT - 8, y + 13, f"rank {rank}"))
        for name, length in lengths.items():
            shapes.append(_box(x, y, length * scale, 18, name, f"{names[name]}: {show(length)}"))
            x += length * scale
        shapes += [_line(LEFT + at * scale, y - 3, LEFT + at * scale, y + 21, name) for name, at in marks.items()]
    return _legend({**names, **{mark: mark for _, _, marks in rows for mark in marks}}) + _svg(
        shapes, bottom + 22, label
    )


def _marks(rank: Record, place: str) -> Record:
    """A capacity far above the peak would flatten the chart."""
    peak = rank[f"peak_{place}_bytes"]
    capacity = rank["capacity_bytes"] if place == "device" else None
    return {"peak": peak} | ({"capacity": capacity} if capacity and capacity <= 3 * peak else {})


def _memory_chart(ranks: list[Record], place: str) -> str:
    rows = [(rank["rank"], rank[place], _marks(rank, place)) for rank in ranks]
    return _bars(rows, tables.labels(ranks[0], place), True, f"{place} memory by rank")


def _time_chart(ranks: list[Record]) -> str:
    stepped = [rank for rank in ranks if rank["last_step"]]
    rows = [(rank["rank"], {key: rank["last_step"]["seconds"][key] for key in ACTIVITIES}) for rank in stepped]
    names = {key: key for key in ACTIVITIES}
    return _bars([(*row, {}) for row in rows], names, False, "time by rank") if rows else ""


def _expert_charts(layers: list[Record]) -> str:
    parts = [
        _note("Tokens routed to each expert over the run, in the least even layers. Shading changes with the ep rank.")
    ]
    for layer in tables.least_even(layers, MOST_LAYERS):
        parts += [f"<h3>{escape(layer['name'])}</h3>", _expert_chart(layer["rows"], len(layer["rows_by_rank"]))]
    return "".join(parts)


def _expert_chart(rows: list[int], ep: int) -> str:
    bottom, pitch = 90, (RIGHT - LEFT) / len(rows)
    scale = (bottom - 10) / max(rows)
    shapes = []
    share, num_larger = divmod(len(rows), ep)  # the first ranks hold one more
    for rank in range(1, ep, 2):
        first = rank * share + min(rank, num_larger)
        width = (share + (rank < num_larger)) * pitch
        shapes.append(_box(LEFT + first * pitch, 0, width, bottom, "phase", f"ep rank {rank}"))
    for index, count in enumerate(rows):
        x, height = LEFT + (index + 0.1) * pitch, count * scale
        shapes.append(_box(x, bottom - height, 0.8 * pitch, height, "load", f"expert {index}: {count:,}"))
    mean = bottom - sum(rows) / len(rows) * scale
    shapes += [_line(LEFT, mean, RIGHT, mean, "peak"), _text(LEFT - 8, mean + 4, "mean")]
    shapes += [_text(LEFT, bottom + 15, "expert 0", "start"), _text(RIGHT, bottom + 15, f"expert {len(rows) - 1}")]
    return _svg(shapes, bottom + 22, "tokens by expert")


def _timelines(ranks: list[Record]) -> list[str]:
    """The ranks of one pipeline stage do the same work, so the fullest stands for them."""
    sampled = sorted((r for r in ranks if r["last_step"] and r["last_step"]["timeline"]), key=lambda r: r["pp_rank"])
    stages = [tables.fullest(list(stage), 1)[0] for _, stage in groupby(sampled, lambda rank: rank["pp_rank"])]
    if not (shown := tables.fullest(stages, MOST_TIMELINES)):
        return [_note("No step was finished.")]
    marks = {mark: mark for rank in shown for mark in _marks(rank, "device")}
    parts = [
        _note("The peak is the whole run's, and can fall between two samples."),
        _legend(tables.labels(shown[0], "device") | marks),
        _legend({kind: "optimizer step" if kind == "update" else kind for kind in PHASES.values()}),
    ]
    for rank in shown:
        stage = f", pipeline stage {rank['pp_rank']}" if len(stages) > 1 else ""
        parts += [f"<h3>Rank {rank['rank']}{stage}</h3>", _timeline(rank)]
    return parts


def _timeline(rank: Record) -> str:
    points, marks = sorted(rank["last_step"]["timeline"], key=lambda p: p["seconds"]), _marks(rank, "device")
    points.insert(0, points[0] | {"seconds": 0})  # an older report has no sample at the step's start
    largest = max(*marks.values(), *(sum(point[key] for key in CATEGORIES) for point in points), 1)
    duration, top, bottom = points[-1]["seconds"] or 1, 26, 206

    def x(seconds: float) -> float:
        return LEFT + seconds / duration * (RIGHT - LEFT)

    def y(size: float) -> float:
        return bottom - size / largest * (bottom - top)

    shapes = [_text(x(at), bottom + 16, text, "middle") for at, text in _ticks(duration, False)]
    for size, text in _ticks(largest, True):
        shapes += [_line(LEFT, y(size), RIGHT, y(size)), _text(LEFT - 8, y(size) + 4, text)]
    for count in range(len(CATEGORIES), 0, -1):  # the tallest first, so that each lower area covers it
        edge = " ".join(f"{x(p['seconds']):.1f},{y(sum(p[key] for key in CATEGORIES[:count])):.1f}" for p in points)
        base = f"{x(points[-1]['seconds']):.1f},{bottom} {x(points[0]['seconds']):.1f},{bottom}"
        shapes.append(f'<polygon class="{CATEGORIES[count - 1]}" points="{edge} {base}"/>')
    start = x(0)
    for phase, run in groupby(points, lambda point: point["phase"]):
        end = x(list(run)[-1]["seconds"])
        shapes.append(_box(start, 2, max(end - start - 2, 0.5), 17, PHASES.get(phase, "phase"), phase))
        if end - start > 7 * len(phase) + 4:
            shapes.append(_text((start + end) / 2, 15, phase, "middle"))
        start = end
    shapes += [_line(LEFT, y(size), RIGHT, y(size), name) for name, size in marks.items()]
    return _svg(shapes, bottom + 24, f"device memory of rank {rank['rank']} through the last step")
