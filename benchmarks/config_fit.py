"""Dry-runs each file in configs/ at the size that its comments give, and checks the planner's peaks.

python -m benchmarks.config_fit [FILE ...]

It exits with 1 if a job does not fit, or if an estimate is more than 10% off. See dry_run.py for the method.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.dry_run import GIB, MODELS, Job, dry_run, virtual_gpu  # isort: skip


from benchmarks.config_sizes import CONFIGS, MIXTURES, Size, read_sizes
from colo_plugin.check.forking import RankFailed

NUM_STEPS = 6
TOLERANCE = 0.1
NEGLIGIBLE_HOST_BYTES = GIB // 4  # batches and the like, which the planner leaves out


def job_of(size: Size) -> Job:
    machine = virtual_gpu.H100
    if size.gpu != machine.name:
        machine = virtual_gpu.RTX_4090 if size.num_gpus == 1 else virtual_gpu.RTX_4090_X4
    return Job(
        size.settings,
        (MODELS | MIXTURES)[size.model],
        lora_rank=size.lora_rank,
        machine=machine,
        num_gpus=size.num_gpus,
        length=size.length,
        microbatch=size.microbatch,
        num_microbatches=size.num_microbatches,
        recomputes=size.recomputes,
    )


def compare(estimated: int, simulated: int, negligible: int = 0) -> tuple[str, bool]:
    """A cell of the table, and whether the estimate is close enough."""
    if max(estimated, simulated) < negligible:
        return "", True
    error = estimated / max(simulated, 1) - 1
    return f"{simulated / GIB:.1f} ({error:+.1%})", abs(error) <= TOLERANCE


def check(name: str, size: Size, num_steps: int) -> bool:
    job = replace(job_of(size), num_steps=num_steps)
    title = f"| `{name}` | {size.model}{', LoRA' * bool(size.lora_rank)} | {size.num_gpus} x {size.gpu} |"
    try:
        result = dry_run(job)
    except RankFailed as error:
        print(f"{title} failed: {error.message.strip().splitlines()[-1]} |", flush=True)
        return False
    estimate = result.estimate
    device, is_device_close = compare(estimate.device_bytes, result.device_bytes)
    host, is_host_close = compare(estimate.host_bytes, result.host_bytes, NEGLIGIBLE_HOST_BYTES)
    speed = f"{result.speed:,.0f} ({result.step_seconds / estimate.seconds - 1:+.0%})"
    print(f"{title} {device} | {host} | {speed} |", flush=True)
    has_host_room = result.host_bytes * min(job.num_gpus, job.machine.gpus) <= job.machine.host_memory
    if not has_host_room:
        print(f"{name} needs more than the machine's {job.machine.host_memory // GIB} GiB.", file=sys.stderr)
    return is_device_close and is_host_close and has_host_room


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(CONFIGS.glob("*.yaml")))
    parser.add_argument("--steps", type=int, default=NUM_STEPS, choices=range(3, 101), metavar="3..100")
    args = parser.parse_args()
    sizes = [(path.name, size) for path in args.files for size in read_sizes(path)]
    print("Simulated for the worst rank, with the planner's error in brackets.\n")
    print("| File | Model | GPUs | Device GiB | Host GiB | Tokens/s a GPU |\n|---|---|---|--:|--:|--:|")
    missed = [name for name, size in sizes if not check(name, size, args.steps)]
    print(f"\n{len(sizes) - len(missed)} of {len(sizes)} fit as planned. {' '.join(missed)}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
