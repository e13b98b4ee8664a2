"""Measures how long a checkpoint holds up training on two ranks, without async_save and with it.

    python -m benchmarks.save_stall

"Blocked" is the time between the two steps around a save. "Slowed" is what the steps during the background write take
beyond the median of the other steps, since the writer shares cores and memory with them. The command fails if their
sum, averaged over all saves, is more than a third of that without async_save.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from colo_plugin import ColoPlugin, lazy_loading
from colo_plugin.checkpoint import background
from tests.ranks import on_ranks

NUM_RANKS = 2
WARMUP_STEPS = 2
QUIET_STEPS = 3  # before each save and after the last, with no write in flight
TARGET = 1 / 3


@dataclass
class Step:
    start: float
    end: float = 0.0
    overlaps_write: bool = False
    saves: bool = False


class Schedule(TrainerCallback):
    """Saves once the last write has ended and a few steps have run undisturbed, and times every step."""

    def __init__(self, num_saves):
        self.saves_left = num_saves
        self.num_quiet = -WARMUP_STEPS
        self.steps = []

    def on_step_begin(self, args, state, control, **_):
        is_writing = torch.tensor(int(background.is_running()))
        torch.distributed.all_reduce(is_writing)  # a step begins when the slower rank is back from its save
        self.steps.append(Step(time.perf_counter(), overlaps_write=bool(is_writing)))

    def on_step_end(self, args, state, control, **_):
        torch.distributed.barrier()
        step = self.steps[-1]
        step.end = time.perf_counter()
        self.num_quiet += not step.overlaps_write
        if self.num_quiet == QUIET_STEPS:
            step.saves = control.should_save = self.saves_left > 0
            control.should_training_stop = not step.saves
            self.saves_left -= 1
            self.num_quiet = 0


def train(options, source, folder, async_save):
    with lazy_loading():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (64, options.length), generator=torch.Generator().manual_seed(0))
    args = TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=1, max_steps=10_000, save_strategy="no", save_total_limit=1,
        logging_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    schedule = Schedule(options.saves)
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        callbacks=[schedule],
        plugins=[ColoPlugin(zero_stage=options.zero_stage, async_save=async_save)],
    )
    trainer.remove_callback(PrinterCallback)
    snapshot = trainer.colo.snapshot
    trainer.train()
    return schedule.steps[WARMUP_STEPS:], snapshot.nbytes


def hold_ups(steps):
    """The median undisturbed step, and for each save: seconds blocked, seconds slowed, and steps overlapped."""
    usual = statistics.median(step.end - step.start for step in steps if not step.overlaps_write)
    saves = []
    for number in (number for number, step in enumerate(steps) if step.saves):
        last = number
        while steps[last + 1].overlaps_write:
            last += 1
        blocked = steps[number + 1].start - steps[number].end
        slowed = steps[last + 1].start - steps[number + 1].start - (last - number) * usual
        saves.append((blocked, max(slowed, 0.0), last - number))
    return usual, saves


def measure(options, source, async_save):
    """Prints a row for each save. Returns the mean seconds blocked, and the mean of blocked and slowed together."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        ranks = on_ranks(NUM_RANKS, train, options, source, folder, async_save, seconds=1800)
        size = sum(path.stat().st_size for path in Path(folder).glob("checkpoint-*/*"))
    usual, saves = hold_ups(ranks[0][0])
    snapshots = " + ".join(f"{nbytes / 2**30:.2f}" for _, nbytes in ranks)
    print(f"async_save={async_save}: step {usual:.2f} s, checkpoint {size / 2**30:.2f} GiB, snapshot {snapshots} GiB")
    for number, (blocked, slowed, num_steps) in enumerate(saves, 1):
        print(f"  save {number}: blocked {blocked:.2f} s, slowed {slowed:.2f} s over {num_steps} steps", flush=True)
    return statistics.mean(save[0] for save in saves), statistics.mean(save[0] + save[1] for save in saves)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--zero-stage", type=int, default=3)
    parser.add_argument("--length", type=int, default=32, help="tokens in each rank's batch")
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--folder", help="on the disk to measure; the temporary folder by default")
    options = parser.parse_args()
    source = options.model
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["config.json", "model*.safetensors*"])
    without = measure(options, source, False)
    with_async = measure(options, source, True)
    blocked, total = (ours / theirs for ours, theirs in zip(with_async, without, strict=True))
    print(
        f"With async_save, a save blocks {blocked:.2f} times as long, and holds training up {total:.2f} times as long."
    )
    if total > TARGET:
        raise SystemExit("That is more than a third.")


if __name__ == "__main__":
    main()
