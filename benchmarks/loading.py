"""How much each rank's private memory grows while a model loads and while a checkpoint is saved. Linux only.

    python -m benchmarks.loading [--model NAME] [--layouts tp pp zero3] [--dtype float32]

Private memory is `RssAnon`: mapped files are shared between ranks, and the system can drop their pages. A separate
process samples it, since a thread would wait for the interpreter's lock.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments

from colo_plugin import ColoPlugin, lazy_loading
from tests.ranks import on_ranks

MIB = 2**20
NUM_RANKS = 4
LAYOUTS = {"tp": dict(tp_degree=NUM_RANKS), "pp": dict(pp_degree=NUM_RANKS), "zero3": dict(zero_stage=3)}


def private_bytes(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@contextmanager
def measuring(results, key):
    """Stores the block's peak growth."""
    fork, pid = multiprocessing.get_context("fork"), os.getpid()
    peak, is_done = fork.RawValue("q", 0), fork.RawValue("b", False)

    def sample():
        while not is_done.value:
            peak.value = max(peak.value, private_bytes(pid))
            time.sleep(0.002)

    before, sampler = private_bytes(pid), fork.Process(target=sample)
    sampler.start()
    try:
        yield
    finally:
        is_done.value = True
        sampler.join()
    results[key] = max(peak.value, private_bytes(pid)) - before


def measure(name, dtype, layout, folder):
    results = {}

    class Measured(Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            with measuring(results, "save"):
                super()._save_checkpoint(*args, **kwargs)

    args = TrainingArguments(
        folder, use_cpu=True, max_steps=1, save_steps=1, per_device_train_batch_size=1, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * NUM_RANKS
    with measuring(results, "load"):
        with lazy_loading():
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        results["largest"] = max(parameter.nbytes for parameter in model.parameters())
        trainer = Measured(model, args, train_dataset=rows, plugins=[ColoPlugin(**layout)])
        trainer.accelerator.prepare_model(model)
    params = trainer.colo.models[model].params
    results["kept"] = sum(param.storage.stored(param)[2].nbytes for param in params if param.storage)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    options, holds = parser.parse_args(), True
    with torch.device("meta"):  # imports the model's code before the ranks fork
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    print("| Layout | Rank | Weights kept | Loading | Its bound | Saving | Its bound |\n" + "|---" * 7 + "|")
    for layout in options.layouts:
        with tempfile.TemporaryDirectory() as folder:
            ranks = on_ranks(NUM_RANKS, measure, options.model, options.dtype, LAYOUTS[layout], folder, seconds=600)
        for rank, got in enumerate(ranks):
            spare = 2 * got["largest"] + 100 * MIB
            holds &= got["load"] <= got["kept"] + spare and got["save"] <= spare
            sizes = (got["kept"], got["load"], got["kept"] + spare, got["save"], spare)
            print(f"| {layout} | {rank} | " + " | ".join(f"{size / MIB:.0f}" for size in sizes) + " |", flush=True)
    raise SystemExit(None if holds else "A rank grew by more than its bound.")


if __name__ == "__main__":
    main()
