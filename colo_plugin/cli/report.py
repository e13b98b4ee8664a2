"""`colo report DIR`: show where a run's memory and time went."""

from __future__ import annotations

import argparse
from pathlib import Path

import rich.box
import rich.console
import rich.table

from colo_plugin.cli import report_tables as tables
from colo_plugin.cli.report_file import REPORT_NAME, Record, read_report
from colo_plugin.cli.report_page import render_page

PAGE_NAME = "colo_report.html"
MOST_RANKS = 8
MOST_LAYERS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help=f"A run's output folder, or its {REPORT_NAME}.")
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"Where the page goes. Default: DIR/{PAGE_NAME}.")


def run(args: argparse.Namespace) -> int:
    source = args.folder / REPORT_NAME if args.folder.is_dir() else args.folder
    report, page = read_report(source), args.output or source.with_name(PAGE_NAME)
    if page.exists() and page.samefile(source):
        raise ValueError(f"The page would overwrite {source}. Give --output another name.")
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    _summarize(report, console)
    try:
        page.write_text(render_page(report), encoding="utf-8")
    except OSError as error:
        raise ValueError(f"{page} cannot be written: {error.strerror}. Name another file with --output.") from None
    console.print(f"\nCharts: {page}", soft_wrap=True)
    return 0


def _summarize(report: Record, console: rich.console.Console) -> None:
    name = report["model"].encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(name, style="bold", soft_wrap=True)
    console.print("\n".join(tables.overview(report)), soft_wrap=True)
    ranks = tables.fullest(report["ranks"], MOST_RANKS)
    if len(ranks) < len(report["ranks"]):
        console.print(f"These are the {len(ranks)} fullest of {len(report['ranks'])} ranks. The page lists all.")
    places = ["device", "host"] if ranks[0]["device_kind"] != "cpu" else ["device"]
    shown = [tables.memory(ranks, place) for place in places]
    shown += [tables.prediction(report), tables.time_spent(ranks), tables.transfers(ranks)]
    shown.append(tables.expert_load(tables.least_even(tables.used_experts(report), MOST_LAYERS)))
    for title, header, rows in shown:
        if rows:
            table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for index, label in enumerate(header):
                table.add_column(label, justify="right" if index else "left", overflow="fold")
            for row in rows:
                table.add_row(*row)
            console.print(f"\n{title}", style="bold")
            console.print(table)
