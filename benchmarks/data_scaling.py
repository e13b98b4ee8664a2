"""How long a two-rank job takes to reach its first step, and each rank's private memory there, as the data grows.

    python -m benchmarks.data_scaling --baseline PATH

The rows are model-written and short, and the model is tiny, so that the data's share shows. Time runs from the start of
`accelerate launch`. `--baseline` is another checkout of this project, which runs once on the same files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
LAUNCH_FILE = "num_processes: 2\nuse_cpu: true\ncolo:\n  zero_stage: 1\n"
CHECKOUT = Path(__file__).resolve().parents[1]


def write_rows(path: Path, num_rows: int, num_sums: int) -> None:
    with path.open("w") as file:
        for number in range(num_rows):
            question = " ".join(f"What is {number + offset} plus 7?" for offset in range(num_sums))
            answer = " ".join(f"It is {number + offset + 7}." for offset in range(num_sums))
            print(json.dumps({"question": question, "answer": answer}), file=file)


def train_one_step(data: Path, is_streamed: bool) -> None:
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        LlamaConfig,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    from colo_plugin.data import Collator, DataArguments, load_packed, load_supervised

    class Measure(TrainerCallback):
        def on_step_begin(self, *_, **__):
            figures = {"time": time.time(), "loading": loading, "private": psutil.Process().memory_full_info().uss}
            data.with_name(f"{os.environ['RANK']}.result").write_text(json.dumps(figures))

    args = TrainingArguments(str(data.with_name("out")), max_steps=1, save_strategy="no", use_cpu=True, max_grad_norm=0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    start = time.time()
    if is_streamed:
        splits = load_packed(DataArguments(data=str(data), streaming=True, max_length=32), tokenizer)
    else:
        splits = load_supervised(DataArguments(data=str(data)), tokenizer)
    splits.summary()
    loading = time.time() - start
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    Trainer(model, args, Collator(tokenizer), splits.train, callbacks=[Measure()]).train()


def measure(data: Path, checkout: Path, *flags: str) -> str:
    folder = data.parent
    (folder / "colo.yaml").write_text(LAUNCH_FILE)
    launcher = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file", "colo.yaml"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "HF_DATASETS_CACHE": str(folder / "cache")}
    start = time.time()
    command = [*launcher, __file__, "--train_on", data, *flags]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    ranks = [json.loads(file.read_text()) for file in folder.glob("*.result")]
    worst = {key: max(rank[key] for rank in ranks) for key in ranks[0]}
    return f"{worst['time'] - start:.1f} | {worst['loading']:.1f} | {worst['private'] / 2**20:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--sums", type=int, default=1, help="questions in a row, of about 24 tokens each")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--train_on", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--streaming", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train_on:
        return train_one_step(args.train_on, args.streaming)
    runs = {"Baseline": [args.baseline.resolve()]} if args.baseline else {}
    runs |= {"First run": [CHECKOUT], "Second run": [CHECKOUT], "Streaming": [CHECKOUT, "--streaming"]}
    print("| Rows | Run | To the first step (s) | Loading data (s) | Private memory (MiB) |\n|--:|---|--:|--:|--:|")
    for num_rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "rows.jsonl")
            write_rows(data, num_rows, args.sums)
            for name, run in runs.items():
                print(f"| {num_rows:,} | {name} | {measure(data, *run)} |", flush=True)


if __name__ == "__main__":
    main()
