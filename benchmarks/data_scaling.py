"""Measure how the time and peak memory of `load_supervised` grow with the file, on model-written rows."""

import argparse
import csv
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from colo_plugin.data import DataArguments, load_supervised


def write(path: Path, num_rows: int) -> None:
    rows = ({"question": f"What is {n} plus 7?", "answer": f"It is {n + 7}."} for n in range(num_rows))
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path, name: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds, and the MiB of peak memory that loading adds."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    memory, wall, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
    load_supervised(DataArguments(data=str(path)), tokenizer).summary()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    return time.perf_counter() - wall, time.process_time() - cpu, (peak - memory) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--kinds", nargs="+", choices=["jsonl", "csv"], default=["jsonl", "csv"])
    args = parser.parse_args()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    print("| Kind | Rows | File (MiB) | Wall (s) | CPU (s) | Added peak memory (MiB) |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in args.kinds:
            for num_rows in args.rows:
                path = Path(folder, f"rows.{kind}")
                write(path, num_rows)
                # A process's peak never falls, so each size gets its own.
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    wall, cpu, memory = pool.submit(measure, path, args.tokenizer).result()
                size = path.stat().st_size / 2**20
                print(f"| {kind} | {num_rows:,} | {size:.1f} | {wall:.1f} | {cpu:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
