"""Placement of SmolLM2-135M in fp32 on one emulated device.

`traffic` plots the bytes moved in a step against the device's capacity. `fit` trains in 384 MiB and compares the losses
with the stock Trainer's. Each exits with 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments

from colo_plugin import ColoPlugin
from colo_plugin.memory import AutoTensorPlacementPolicy

MODEL = "HuggingFaceTB/SmolLM2-135M"
MIB = 2**20
NUM_MICROBATCHES = 4
CAPACITIES = (384, 512, 768, 1024, 1280, 1536, 1792, 2048, 2304)  # MiB
MOST_OVER_BOUND = 1.2


def train(plugin: dict | None, num_steps: int, num_microbatches: int, length: int, by_recency: bool = False) -> dict:
    """The losses on seeded random tokens, and the memory report."""
    if by_recency:  # the engine offers the least recently used tensor first
        AutoTensorPlacementPolicy.eviction_order = lambda self, held, *_: held
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    shape, generator = (num_steps * num_microbatches, length), torch.Generator().manual_seed(0)
    rows = [dict(input_ids=x, labels=x) for x in torch.randint(model.config.vocab_size, shape, generator=generator)]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder, use_cpu=True, max_steps=num_steps, per_device_train_batch_size=1, logging_steps=1,
            gradient_accumulation_steps=num_microbatches, gradient_checkpointing=True, save_strategy="no",
            disable_tqdm=True, report_to=[],
        )  # fmt: skip
        extra = {"plugins": [ColoPlugin(zero_stage=0, **plugin)]} if plugin else {}
        trainer = Trainer(model, args, train_dataset=rows, **extra)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        report = json.loads((Path(folder) / "colo_memory.json").read_text())["ranks"][0] if plugin else {}
    return report | {"losses": [float(row["loss"]) for row in trainer.state.log_history if "loss" in row]}


def train_all(runs: list[tuple], num_workers: int) -> list[dict]:
    """Each run in a fresh process."""
    with multiprocessing.get_context("fork").Pool(num_workers, maxtasksperchild=1) as pool:
        return pool.starmap(train, runs, chunksize=1)


def unit_sizes() -> list[int]:
    """The bytes of the tied embedding's matrix, then of each layer's matrices."""
    with torch.device("meta"):
        body = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).model
    return [sum(4 * p.numel() for p in unit.parameters() if p.dim() > 1) for unit in (body.embed_tokens, *body.layers)]


def step_trace(num_layers: int) -> list[set[tuple[str, int]]]:
    """What must be on the device together, in order. Unit 0 is both the embedding and the head."""
    layers = range(1, num_layers + 1)
    forward = [{("weight", unit)} for unit in (0, *layers, 0)]
    backward = [{("weight", unit), ("gradient", unit)} for unit in (0, *reversed(layers))]
    return [*forward, *backward, {("gradient", 0)}] * NUM_MICROBATCHES


def least_spilled(sizes: list[int], room: int) -> int:
    """The fewest bytes that must leave between two uses in a step. Each costs one more upload or download.

    Belady's rule is optimal here, since any fraction of a tensor may leave and all bytes cost the same.
    """
    trace, resident, next_use, spilled = step_trace(len(sizes) - 1), {}, {}, 0
    for now, needed in enumerate(trace):
        resident |= {tensor: sizes[tensor[1]] for tensor in needed}
        for tensor in sorted(resident.keys() - needed, key=next_use.get, reverse=True):
            leaving = min(resident[tensor], max(sum(resident.values()) - room, 0))
            resident[tensor] -= leaving
            spilled += leaving
        for tensor in needed:
            next_use[tensor] = next((at for at in range(now + 1, len(trace)) if tensor in trace[at]), None)
            if next_use[tensor] is None:
                del resident[tensor]
    return spilled


def lower_bound(sizes: list[int], capacity: int) -> int:
    """No policy moves less, if each unit is stepped on one side and is whole on the device while it computes.

    A unit stepped on the host sends its weights up and its gradient down once. One stepped on the device saves that,
    and keeps two moments there. Activations are free, and the future is known.
    """
    embedding, layer, num_layers = sizes[0], sizes[1], len(sizes) - 1
    choices = (has * embedding + count * layer for has in (0, 1) for count in range(num_layers + 1))
    return min(
        2 * (sum(sizes) - stepped) + least_spilled(sizes, capacity - 2 * stepped)
        for stepped in choices
        if capacity - 2 * stepped >= 2 * embedding
    )


def plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    styles = {"cpu": "C3s-", "least recently used": "C1^-", "auto": "C0o-", "lower bound": "k--"}
    for name, style in styles.items():
        axes.plot(CAPACITIES, curves[name], style, label=name, markersize=5, clip_on=False)
    axes.set(xlabel="Device capacity (MiB)", ylabel="Moved in one step, both ways (MiB)", xticks=CAPACITIES, ylim=0)
    axes.set_title(f"SmolLM2-135M, fp32, AdamW, {NUM_MICROBATCHES} microbatches, emulated device")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="center right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def traffic(num_workers: int, path: Path) -> dict[str, bool]:
    sizes = unit_sizes()
    # `cpu` does not look at the capacity, and no order of eviction matters once weights and gradients fit.
    tight = [capacity for capacity in CAPACITIES if capacity * MIB < 2.2 * sum(sizes)]
    keys = [("cpu", CAPACITIES[0]), *(("lru", size) for size in tight), *(("auto", size) for size in CAPACITIES)]
    # The second step follows the record. Bytes do not depend on values, so four tokens a microbatch will do.
    runs = [
        (dict(placement=name.replace("lru", "auto"), device_memory=size * MIB), 2, NUM_MICROBATCHES, 4, name == "lru")
        for name, size in keys
    ]
    steps = (report["last_step"] for report in train_all(runs, num_workers))
    totals = ((step["host_to_device_bytes"] + step["device_to_host_bytes"]) / MIB for step in steps)
    moved = dict(zip(keys, totals, strict=True))
    auto = {size: moved["auto", size] for size in CAPACITIES}
    bound = {size: lower_bound(sizes, size * MIB) / MIB for size in CAPACITIES}
    curves = {
        "cpu": [moved[keys[0]]] * len(CAPACITIES),
        "least recently used": [moved.get(("lru", size), auto[size]) for size in CAPACITIES],
        "auto": list(auto.values()),
        "lower bound": list(bound.values()),
    }
    plot(curves, path)
    print("| Capacity, MiB |", " | ".join(curves), "| auto / bound |")
    for size, *row in zip(CAPACITIES, *curves.values(), strict=True):
        ratio = f"{auto[size] / bound[size]:.2f}" if bound[size] else ""
        print(f"| {size:,} |", " | ".join(f"{value:,.0f}" for value in row), f"| {ratio} |")
    return {
        "auto moves nothing when all fits": auto[CAPACITIES[-1]] == 0,
        "auto moves at most half of what cpu moves at 1 GiB": auto[1024] <= moved[keys[0]] / 2,
        f"auto is nowhere above {MOST_OVER_BOUND} times the bound": all(
            bound[size] <= auto[size] <= MOST_OVER_BOUND * bound[size] for size in CAPACITIES
        ),
    }


def fit(num_workers: int) -> dict[str, bool]:
    plugin = dict(placement="auto", device_memory=384 * MIB)
    limited, stock = train_all([(plugin, 4, 2, 128), (None, 4, 2, 128)], num_workers)
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(limited["losses"], stock["losses"], strict=True))
    print(f"limited {limited['losses']}\nstock   {stock['losses']}")
    print(f"largest relative gap {gap:.1e}, peak {limited['peak_device_bytes'] / MIB:.1f} MiB")
    return {"it fits in 384 MiB": limited["peak_device_bytes"] <= 384 * MIB, "the losses are the same": gap < 1e-4}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["traffic", "fit"])
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each taking about 3 GiB")
    parser.add_argument("--plot", type=Path, default=Path("out/placement.png"))
    options = parser.parse_args()
    targets = traffic(options.workers, options.plot) if options.what == "traffic" else fit(options.workers)
    for target, holds in targets.items():
        print("ok  " if holds else "MISS", target)
    sys.exit(not all(targets.values()))
