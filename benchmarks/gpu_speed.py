"""Simulated speeds of full-size jobs on GPUs, as ratios to FSDP2's in the same run.

python -m benchmarks.gpu_speed [--profile] [--no-peers] [--layers N] [CASE ...]

Each case runs the plugin, and then FSDP2, eager and with compiled layers, on the same GPUs and as many tokens a step.
`published` is the control: plain torch beside what others measured on real GPUs. See dry_run.py for the method.
"""

import argparse
from dataclasses import replace

from benchmarks.dry_run import GIB, MODELS, Job, Result, dry_run, virtual_gpu  # isort: skip

import torch

from benchmarks.config_sizes import MIXTURES
from benchmarks.gpu_peers import FSDP2, OneGpu
from colo_plugin.check.forking import RankFailed

ZERO_3 = Job(dict(zero_stage=3))
ON_A_SMALL_GPU = Job(dict(placement="auto"), machine=virtual_gpu.RTX_4090, num_gpus=1, length=1024)
CASES = {
    "zero3": ZERO_3,
    "zero3-fp32": replace(ZERO_3, dtype=torch.float32),
    "zero3-256": replace(ZERO_3, num_gpus=256),
    # A tenth of the layers, so that it fits one machine.
    "tp8": Job(
        dict(tp_degree=8, sequence_parallel=True),
        MODELS["Llama 3 70B"] | dict(num_hidden_layers=8),
        length=4096,
        num_microbatches=8,
    ),
    "pp4": Job(dict(pp_degree=4), num_gpus=4, length=2048, num_microbatches=16, recomputes=False),
    "offload": replace(ON_A_SMALL_GPU, microbatch=2, num_microbatches=8),
    "offload-zero3": replace(
        ON_A_SMALL_GPU,
        settings=dict(zero_stage=3, placement="auto"),
        machine=virtual_gpu.RTX_4090_X4,
        num_gpus=4,
        microbatch=8,
        num_steps=6,
    ),
    "long": Job(dict(cp_degree=8, zero_stage=3, offload_activations=True, placement="auto"), length=2**20),
    "moe-zero3": replace(ZERO_3, model=MIXTURES["Qwen3-30B-A3B"], length=4096),
    "moe": Job(dict(ep_degree=8, zero_stage=3), MIXTURES["Qwen3-30B-A3B"], length=4096),
}
WITHOUT_PEERS = ("long", "moe-zero3", "moe")  # FSDP2 alone splits neither rows nor experts
# Llama 3 8B, with the tokens a second for each GPU that its authors give.
TORCHTITAN = Job(machine=virtual_gpu.H100_500W, microbatch=2)
NEMO = Job(num_gpus=1, lora_rank=8, length=4096, recomputes=False)
PUBLISHED = [
    ("torchtitan, FSDP2 on 8 H100 at 500 W", TORCHTITAN, FSDP2(is_compiled=False, is_selective=True), 5762),
    ("The same, compiled", TORCHTITAN, FSDP2(is_compiled=True, is_selective=True), 6667),
    ("NeMo, LoRA on one H100", NEMO, OneGpu(is_compiled=True), 12473),  # compiled layers stand for its fused kernels
]


def with_layers(job: Job, num_layers: int | None) -> Job:
    return replace(job, model=job.model | dict(num_hidden_layers=num_layers)) if num_layers else job


def cells_of_peer(job: Job, ours: Result, is_compiled: bool) -> list[str]:
    try:
        peer = dry_run(job, FSDP2(is_compiled))
    except RankFailed as error:
        if "out of memory" not in error.message:
            raise
        return ["out of memory", ""]
    return [f"{peer.speed:,.0f} ({ours.speed / peer.speed:.2f}x)", f"{peer.device_bytes / GIB:.1f}"]


def compare(name: str, job: Job, args: argparse.Namespace) -> None:
    ours = dry_run(job)
    cells = [f"{ours.speed:,.0f}", f"{ours.device_bytes / GIB:.1f}"]
    for is_compiled in (False, True):
        cells += ["", ""] if args.no_peers or name in WITHOUT_PEERS else cells_of_peer(job, ours, is_compiled)
    print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    if args.profile:
        kinds = ", ".join(f"{kind} {seconds * 1e3:,.0f}" for kind, seconds in ours.profile.most_common(12))
        print(f"    {ours.step_seconds * 1e3:,.0f} ms a step: {kinds}", flush=True)


def check_against_published(num_layers: int | None) -> None:
    print("\n| Llama 3 8B, tokens/s a GPU | Published | Simulated | Error |\n|---|--:|--:|--:|")
    for title, job, peer, published in PUBLISHED:
        speed = dry_run(with_layers(job, num_layers), peer).speed
        error = "" if num_layers else f"{speed / published - 1:+.1%}"
        print(f"| {title} | {published:,} | {speed:,.0f} | {error} |", flush=True)


def main() -> None:
    names = [*CASES, "published"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--profile", action="store_true", help="show where the plugin's time goes")
    parser.add_argument("--no-peers", action="store_true", help="run only the plugin")
    parser.add_argument("--layers", type=int, help="in place of each model's own number, for a quick look")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(names):
        parser.error(f"there is no case {min(unknown)!r}. Choose from {', '.join(names)}.")
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be 1 or more.")
    if chosen := [name for name in CASES if name in args.cases]:
        print("Simulated tokens a second and GiB for each GPU. In brackets, the plugin's speed to FSDP2's.\n")
        print("| Case | Plugin | GiB | FSDP2, eager | GiB | FSDP2, compiled | GiB |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in chosen:
        compare(name, with_layers(CASES[name], args.layers), args)
    if "published" in args.cases:
        check_against_published(args.layers)


if __name__ == "__main__":
    main()
