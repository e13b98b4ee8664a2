"""The longest row on which Llama 3 8B trains, on 1 and on 8 H100s. Dry runs on the virtual GPU.

python -m benchmarks.longest_rows [--gpus 1 8]
"""

from benchmarks.dry_run import GIB, Job, Result, dry_run  # isort: skip

import argparse
import sys
from dataclasses import replace

from colo_plugin.check.forking import RankFailed

STEP = 2**16  # tokens a GPU
MOST_STEPS = 24
SMALL = dict(num_hidden_layers=2, vocab_size=2048)
_SHORTAGES = ("out of device memory", "out of host memory", "OutOfMemoryError")


def try_length(job: Job, num_steps: int) -> Result | None:
    """`None` if the GPU or the host is too small."""
    job = replace(job, length=num_steps * STEP * job.num_gpus)
    try:
        result: Result | None = dry_run(job)
    except RankFailed as failure:
        if not any(words in str(failure) for words in _SHORTAGES):
            raise
        result = None
    if result and result.host_bytes * job.num_gpus > job.machine.host_memory:
        result = None
    outcome = "fits" if result else "does not fit"
    print(f"{job.num_gpus} GPUs, {job.model['num_hidden_layers']} layers: {job.length:,} {outcome}", file=sys.stderr)
    return result


def longest_row(job: Job) -> tuple[int, Result]:
    """With everything else on the host, depth and vocabulary add little on the GPU. So a small model searches first."""
    shallow = replace(job, model=job.model | SMALL)
    fitting, too_long = 0, MOST_STEPS
    while too_long - fitting > 1:
        middle = (fitting + too_long) // 2
        fitting, too_long = (middle, too_long) if try_length(shallow, middle) else (fitting, middle)
    for num_steps in range(fitting, 0, -1):
        if result := try_length(job, num_steps):
            return num_steps * STEP * job.num_gpus, result
    raise RuntimeError(f"No row fits on {job.num_gpus} GPUs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 8])
    print("| H100s | Longest row | GPU, GiB | Host, GiB in all | Tokens/s a GPU |\n|--:|--:|--:|--:|--:|")
    for num_gpus in parser.parse_args().gpus:
        settings = dict(cp_degree=num_gpus, zero_stage=3, offload_activations=True, placement="auto")
        length, result = longest_row(Job(settings, num_gpus=num_gpus, num_steps=2))
        device, host = result.device_bytes / GIB, result.host_bytes * num_gpus / GIB
        print(f"| {num_gpus} | {length:,} | {device:.1f} | {host:,.0f} | {result.speed:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
