"""The host's own time for one layer and microbatch, forward and backward, beside FSDP2's. Run it as a module.

On a GPU this is the time that Python needs to launch a layer's kernels, so it caps the speed of small layers. Here the
model is so narrow that its arithmetic takes no time, and collectives send nothing: one process is the first of 8 ranks
in torch's fake process group. A pipeline's stages need each other's messages, so they are 8 processes, whose times add
up.

Each figure is the slope between a shallow and a deep model, so what a pass or a step costs once drops out. Times are
the thread's CPU time, the least of many steps, and FSDP2's steps alternate with the plugin's in the same process.
It exits with 1 if a layout takes longer than FSDP2.
"""

import argparse
import cProfile
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the backend)
from transformers import LlamaConfig, LlamaForCausalLM

from colo_plugin import ColoPlugin
from colo_plugin.check.forking import run_forked
from colo_plugin.comm import window
from colo_plugin.tensor_parallel.region import Mode

NUM_RANKS = 8
DEPTHS = (8, 24)
NUM_MICROBATCHES = 4
NUM_WARMUP_STEPS = 3
MOST_SECONDS = 1800
NARROW = dict(vocab_size=64, hidden_size=16, intermediate_size=16, num_attention_heads=8, head_dim=2, use_cache=False)
LAYOUTS: dict[str, dict[str, Any]] = {
    "tp": dict(tp_degree=8),
    "tp-sequence": dict(tp_degree=8, sequence_parallel=True),
    "pp": dict(pp_degree=8),
    "zero1": dict(zero_stage=1),
    "zero2": dict(zero_stage=2),
    "zero3": dict(zero_stage=3),
    "zero3-auto": dict(zero_stage=3, placement="auto"),
    "tp2-sequence-zero3": dict(tp_degree=2, sequence_parallel=True, zero_stage=3),
}
Step = Callable[[], float]  # trains one step, and gives the seconds that its microbatches took


def make_model(depth: int, recomputes: bool) -> LlamaForCausalLM:
    model = LlamaForCausalLM(LlamaConfig(**NARROW, num_hidden_layers=depth)).train()
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)  # so the probes' sums are right though nothing is added
    if recomputes:
        model.gradient_checkpointing_enable()
    return model


def loss_of(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids).loss


def step_of(run: Callable[[list[torch.Tensor]], Any], optimizer: torch.optim.Optimizer) -> Step:
    microbatches = [torch.arange(NUM_RANKS).view(1, -1)] * NUM_MICROBATCHES

    def step() -> float:
        start = time.thread_time()
        run(microbatches)
        seconds = time.thread_time() - start
        optimizer.step()
        optimizer.zero_grad()
        return seconds

    return step


def plugin_step(model: LlamaForCausalLM, settings: dict[str, Any]) -> Step:
    plugin = ColoPlugin(**settings, fused_kernels=True)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", plugins=[plugin])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    if any(region.mode == Mode.GATHERED for region in accelerator.colo.models[model].regions):
        raise RuntimeError("A probe failed on the fake process group, so this is not the code that real ranks run.")
    return step_of(partial(accelerator.pipeline_step, partial(loss_of, model)), optimizer)


def fsdp2_step(model: LlamaForCausalLM, group: dist.ProcessGroup) -> Step:
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))

    def run(microbatches: list[torch.Tensor]) -> None:
        for ids in microbatches:
            loss_of(model, ids).backward()

    return step_of(run, torch.optim.SGD(model.parameters(), lr=0))


def receive_zeros(operations: list[dist.P2POp]) -> list[Any]:
    for operation in operations:
        if operation.op is dist.irecv:
            operation.tensor.zero_()
    return []


def stand_for_all_ranks() -> None:
    place = dict(RANK=0, LOCAL_RANK=0, WORLD_SIZE=NUM_RANKS, LOCAL_WORLD_SIZE=NUM_RANKS)
    os.environ.update({name: str(value) for name, value in place.items()})
    dist.init_process_group("fake", rank=0, world_size=NUM_RANKS, store=dist.HashStore())
    new_group = dist.new_group
    dist.new_group = lambda ranks, timeout=None, backend=None: new_group(ranks, timeout)
    dist.batch_isend_irecv = receive_zeros


def run_rank(settings: dict[str, Any], options: argparse.Namespace, folder: Path) -> list[float]:
    """Seconds for a layer and microbatch: the plugin's on this rank, and on the first rank also FSDP2's."""
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its set-up takes longer than a small product
    window.SHARED_MEMORY = str(folder / "none")  # waiting there spins
    if "pp_degree" in settings:
        dist.init_process_group("gloo")
    else:
        stand_for_all_ranks()
    steps = [plugin_step(make_model(depth, options.recompute), settings) for depth in DEPTHS]
    group = dist.new_group(range(NUM_RANKS), backend="fake")
    if dist.get_rank() == 0:
        steps += [fsdp2_step(make_model(depth, options.recompute), group) for depth in DEPTHS]
    for step in steps * NUM_WARMUP_STEPS:
        step()
    gc.freeze()
    rounds = [[step() for step in steps] for _ in range(options.steps)]
    if options.profile:
        with cProfile.Profile() as profile:
            steps[1]()
        profile.dump_stats(f"{options.profile}.{dist.get_rank()}")
    least = [min(seconds) / NUM_MICROBATCHES for seconds in zip(*rounds, strict=True)]
    return [(deep - shallow) / (DEPTHS[1] - DEPTHS[0]) for shallow, deep in zip(least[::2], least[1::2], strict=True)]


def with_traceback(job: Callable[[Path], list[float]], folder: Path) -> list[float]:
    try:
        return job(folder)
    except Exception as error:
        raise RuntimeError(traceback.format_exc()) from error  # a rank's own output is discarded


def measure(settings: dict[str, Any], options: argparse.Namespace) -> tuple[float, float]:
    job = partial(with_traceback, partial(run_rank, settings, options))
    ranks = run_forked(settings.get("pp_degree", 1), job, MOST_SECONDS)
    return sum(rank[0] for rank in ranks), ranks[0][1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS), help=f"any of {', '.join(LAYOUTS)}")
    parser.add_argument("--recompute", action="store_true", help="with gradient checkpointing")
    parser.add_argument("--steps", type=int, default=30, help="how many to take the least of")
    parser.add_argument("--profile", metavar="FILE", help="save cProfile's view of one deep step as FILE.RANK")
    options = parser.parse_args()
    if unknown := set(options.layouts) - set(LAYOUTS):
        parser.error(f"no such layout: {', '.join(sorted(unknown))}")
    # FSDP2 runs alone. Stages that ran side by side on cores that share hardware would each take more CPU time.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Layout | Plugin, ms | FSDP2, ms | Ratio |\n|---|--:|--:|--:|", flush=True)
    ratios = []
    for name in options.layouts:
        ours, theirs = measure(LAYOUTS[name], options)
        ratios.append(ours / theirs)
        print(f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ratios[-1]:.2f} |", flush=True)
    return int(max(ratios) > 1)


if __name__ == "__main__":
    sys.exit(main())
